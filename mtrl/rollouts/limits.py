"""What an episode may spend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtrl.config.commands import ModelConfig
from mtrl.types import Ending

_FIELDS = {
    "max_turn_tokens": "turn",
    "max_episode_tokens": "episode",
    "max_episode_seconds": "seconds",
    "max_episode_cost": "cost",
    "length_cost": "length_cost",
}


@dataclass
class EpisodeUsage:
    """By an episode so far, over all its segments and roles."""

    steps: int = 0
    sampled: int = 0
    thinking: int = 0
    read: int = 0
    calls: int = 0
    seconds: float = 0.0


@dataclass
class TokenBudget:
    """What one turn may sample."""

    tokens: dict[Ending, int]
    """Under each limit, which is named by the ending that it would cause."""
    thinking: int | None
    stop: Sequence[str] = ()
    """Texts that end the turn."""

    @property
    def left(self) -> int:
        return min(self.tokens.values())

    @property
    def tightest(self) -> Ending:
        return min(self.tokens, key=self.tokens.__getitem__)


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
    def of(cls, config: ModelConfig, *contexts: int | None) -> "Limits":
        """`contexts` are the most tokens that the models, or their server, take."""
        return cls(
            turn=config.max_turn_tokens,
            episode=config.max_episode_tokens,
            context=min(filter(None, (config.max_context_tokens, *contexts)), default=None),
            turn_thinking=config.thinking_budget,
            episode_thinking=config.episode_thinking_budget,
            length_cost=config.length_cost,
            seconds=config.max_episode_seconds,
            cost=config.max_episode_cost,
            input_price=config.input_price,
            output_price=config.output_price,
            call_price=config.call_price,
        )

    def with_own(self, keys: Mapping[str, Any]) -> "Limits":
        """With the settings of one environment of a mixture. The context can only shrink."""
        limits = {name: keys[key] for key, name in _FIELDS.items() if key in keys}
        contexts = filter(None, (self.context, keys.get("max_context_tokens")))
        return replace(self, **limits, context=min(contexts, default=None)) if keys else self

    @property
    def budgeted(self) -> bool:
        return self.turn_thinking is not None or self.episode_thinking is not None

    def room(self, spent: EpisodeUsage, context_tokens: int) -> TokenBudget:
        tokens: dict[Ending, int] = {"turn_tokens": self.turn}
        if self.episode is not None:
            tokens["episode_tokens"] = self.episode - spent.sampled
        if self.context is not None:
            tokens["context_tokens"] = self.context - context_tokens
        return TokenBudget(tokens, self._thinking_left(spent.thinking))

    def cost_of(self, spent: EpisodeUsage) -> float:
        tokens = spent.read * self.input_price + spent.sampled * self.output_price
        return tokens / 1e6 + spent.calls * self.call_price

    def exceeded(self, spent: EpisodeUsage, room: TokenBudget) -> Ending | None:
        """The limit that forbids another turn, if any."""
        if self.cost is not None and self.cost_of(spent) >= self.cost:
            return "cost"
        if self.seconds is not None and spent.seconds >= self.seconds:
            return "seconds"
        return room.tightest if room.left <= 0 else None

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

    def longest_episode(self, turns: int) -> int:
        thinking = min(turns * (self._thinking_left(0) or 0), self.episode_thinking or np.inf)
        return int(min(turns * self.turn + thinking, self.episode or np.inf))

    def _thinking_left(self, spent: int) -> int | None:
        in_episode = None if self.episode_thinking is None else self.episode_thinking - spent
        return min((n for n in (self.turn_thinking, in_episode) if n is not None), default=None)
