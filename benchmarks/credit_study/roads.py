"""Long episodes whose true gradient is known. Each turn is one choice, to act or not.

A task gives each turn its own chance of acting, and has one logit for each turn. In the worlds
with a twist, a rule that trusts the nearby rewards is wrong about the first turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Protocol

import numpy as np

from mtrl.types import Episode, Turn

_STRETCH = 4  # turns from one gate to the next


class State(NamedTuple):
    passed: int = 0
    is_ready: bool = True
    has_erred: bool = False


class World(Protocol):
    @property
    def turns(self) -> int: ...

    def step(self, k: int, state: State, acts: bool) -> tuple[State, dict[str, float]]: ...

    def outcome(self, state: State) -> float: ...

    def is_over(self, state: State) -> bool: ...


@dataclass(frozen=True)
class Gates:
    """Like `mtrl/long-quest`: note a word, walk, recall it unpaid, and say it to a gate.

    The outcome is the share of the gates that opened, and 1 more for all. With a `twist`, the
    first turn is instead an unpaid key that must be taken, or a paid bait that must be left. A
    disguised bait is paid under the name of a good reward. The wrong choice halves the outcome,
    or with `locks` shuts the gates of the road's second half.
    """

    turns: int
    twist: Literal["", "key", "bait", "disguised bait"] = ""
    locks: bool = False

    def step(self, k: int, state: State, acts: bool) -> tuple[State, dict[str, float]]:
        if k == 0 and self.twist:
            name = {"bait": "bait", "disguised bait": "noted"}.get(self.twist)
            return State(has_erred=acts != (self.twist == "key")), {
                name: 0.05 * acts
            } if name else {}
        match k % _STRETCH:
            case 0:
                return state._replace(is_ready=acts), {"noted": 0.05 * acts}
            case 1:
                return state, {"format": 0.02 * acts}
            case 2:
                return state._replace(is_ready=state.is_ready and acts), {}
        is_locked = self.locks and state.has_erred and k > self.turns / 2
        opens = acts and state.is_ready and not is_locked
        return state._replace(passed=state.passed + opens), {"gate": 0.1 * opens}

    def outcome(self, state: State) -> float:
        share = state.passed / (self.turns // _STRETCH)
        return (share + (share == 1)) * (0.5 if state.has_erred and not self.locks else 1)

    def is_over(self, state: State) -> bool:
        return False


@dataclass(frozen=True)
class Corridor:
    """Like a game: acting is a step on, and the goal must be reached in time.

    With `progress` each step is paid, as in TextWorld. Without it each turn costs, as in Taxi.
    """

    turns: int
    progress: bool

    def step(self, k: int, state: State, acts: bool) -> tuple[State, dict[str, float]]:
        rewards = {"progress": 0.1 * acts} if self.progress else {"step": -0.05}
        return State(state.passed + acts), rewards

    def outcome(self, state: State) -> float:
        return float(self.is_over(state))

    def is_over(self, state: State) -> bool:
        return state.passed == 3 * self.turns // 4


def worlds(turns: int) -> dict[str, World]:
    return {
        "gates": Gates(turns),
        "progress": Corridor(turns, progress=True),
        "costs": Corridor(turns, progress=False),
        "key": Gates(turns, "key"),
        "bait": Gates(turns, "bait"),
        "disguised bait": Gates(turns, "disguised bait"),
        "key, locks": Gates(turns, "key", locks=True),
        "bait, locks": Gates(turns, "bait", locks=True),
        "disguised bait, locks": Gates(turns, "disguised bait", locks=True),
    }


def play(world: World, chances: Sequence[float], rng: np.random.Generator) -> Episode:
    """A turn's prompt is its state, and its one token is 1 if it acted."""
    state, turns = State(), list[Turn]()
    for k, acts in enumerate((rng.random(world.turns) < chances).tolist()):
        prompt, (state, rewards) = [k, *state], world.step(k, state, acts)
        turns.append(Turn(prompt, [int(acts)], rewards=rewards, got_reply=True))
        if world.is_over(state):
            break
    return Episode("road", 0, turns=turns, outcome={"outcome": world.outcome(state)})


def true_gradient(world: World, chances: Sequence[float]) -> list[float]:
    """Of the expected sum of all rewards, by each turn's logit."""

    @cache
    def q(k: int, state: State, acts: bool) -> float:
        after, rewards = world.step(k, state, acts)
        if k + 1 == world.turns or world.is_over(after):
            return sum(rewards.values()) + world.outcome(after)
        p = chances[k + 1]
        return sum(rewards.values()) + p * q(k + 1, after, True) + (1 - p) * q(k + 1, after, False)

    gradient, reach = [], {State(): 1.0}
    for k, p in enumerate(chances):
        gain = sum(share * (q(k, s, True) - q(k, s, False)) for s, share in reach.items())
        gradient.append(p * (1 - p) * gain)
        following = defaultdict[State, float](float)
        for state, share in reach.items():
            following[world.step(k, state, True)[0]] += share * p
            following[world.step(k, state, False)[0]] += share * (1 - p)
        reach = {state: share for state, share in following.items() if not world.is_over(state)}
    return gradient
