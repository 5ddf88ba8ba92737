"""What an episode may spend."""

from dataclasses import dataclass, replace

import numpy as np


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

    @property
    def budgeted(self) -> bool:
        return self.turn_thinking is not None or self.episode_thinking is not None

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
