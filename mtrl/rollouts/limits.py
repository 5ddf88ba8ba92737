"""What an episode may spend."""

from dataclasses import dataclass, replace

import numpy as np

from mtrl.config import ModelConfig
from mtrl.types import Ending, Turn


@dataclass(frozen=True)
class Spent:
    """By an episode so far, over all its segments and roles."""

    steps: int = 0
    sampled: int = 0
    thinking: int = 0
    read: int = 0
    calls: int = 0
    seconds: float = 0.0
    was_cut_off: bool = False

    def after(self, turn: Turn, calls: int, steps: int, seconds: float) -> "Spent":
        return Spent(
            steps,
            self.sampled + len(turn.ids),
            self.thinking + turn.thinking_tokens,
            self.read + len(turn.prompt_ids),
            self.calls + calls,
            self.seconds + seconds,
            self.was_cut_off or bool(turn.forced),
        )


@dataclass(frozen=True)
class Limits:
    """In tokens: sampled in a turn, sampled in an episode, and held in the context.

    Thinking that has a budget does not count towards `turn`, so that a turn can always act.
    """

    turn: int
    episode: int | None = None
    context: int | None = None
    turn_thinking: int | None = None
    episode_thinking: int | None = None
    random_budgets: bool = False
    length_cost: float = 0.0
    seconds: float | None = None
    cost: float | None = None
    input_price: float = 0.0
    output_price: float = 0.0
    call_price: float = 0.0
    segment: int | None = None
    """Turns, after which the episode pauses."""

    @classmethod
    def of(cls, config: ModelConfig, model_context: int | None = None) -> "Limits":
        return cls(
            turn=config.max_turn_tokens,
            episode=config.max_episode_tokens,
            context=min(filter(None, (config.max_context_tokens, model_context)), default=None),
            turn_thinking=config.thinking_budget,
            episode_thinking=config.episode_thinking_budget,
            length_cost=config.length_cost,
            seconds=config.max_episode_seconds,
            cost=config.max_episode_cost,
            input_price=config.input_price,
            output_price=config.output_price,
            call_price=config.call_price,
        )

    @property
    def budgeted(self) -> bool:
        return self.turn_thinking is not None or self.episode_thinking is not None

    def room(self, spent: Spent) -> int:
        """For the next turn, where its thinking is not counted apart."""
        return self.turn if self.episode is None else min(self.turn, self.episode - spent.sampled)

    def cost_of(self, spent: Spent) -> float:
        tokens = spent.read * self.input_price + spent.sampled * self.output_price
        return tokens / 1e6 + spent.calls * self.call_price

    def exceeded(self, spent: Spent) -> Ending | None:
        """These two are checked between turns."""
        if self.cost is not None and self.cost_of(spent) >= self.cost:
            return "cost"
        return "seconds" if self.seconds is not None and spent.seconds >= self.seconds else None

    def for_group(self, seed: int) -> "Limits":
        """A group's episodes are compared with each other, and so share their random budgets."""
        if not self.random_budgets:
            return self
        rng = np.random.default_rng(seed)
        turn, episode = (
            None if most is None else int(rng.integers(most + 1))
            for most in (self.turn_thinking, self.episode_thinking)
        )
        return replace(self, turn_thinking=turn, episode_thinking=episode, random_budgets=False)

    def thinking_left(self, spent: int) -> int | None:
        """For the next turn, after an episode's earlier turns have `spent` so much."""
        in_episode = None if self.episode_thinking is None else self.episode_thinking - spent
        return min((n for n in (self.turn_thinking, in_episode) if n is not None), default=None)

    def longest_episode(self, turns: int) -> int:
        thinking = min(turns * (self.thinking_left(0) or 0), self.episode_thinking or np.inf)
        return int(min(turns * self.turn + thinking, self.episode or np.inf))
