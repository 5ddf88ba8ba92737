"""What draws tokens: the built-in sampler, or an inference server. Its parameters are data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mtrl.chat.actions import closes_an_action, has_overrun, is_thinking
from mtrl.chat.renderers.base import TAIL_TOKENS, Renderer
from mtrl.types import Ending, Turn, TurnStop

Draw = tuple[int, float]
"""A token and its log-prob."""


@dataclass(frozen=True)
class StopRules:
    """Where a turn ends, or pauses to have its thought closed. `TurnWriter` applies them."""

    budgets: dict[Ending, int]
    """The tokens that the turn may take under each limit."""
    thinking_budget: int | None = None
    texts: list[str] = field(default_factory=list)
    prompt_tail: list[int] = field(default_factory=list)
    """The prompt's last tokens, which may open a thought."""
    sampled: list[int] = field(default_factory=list)
    """After a pause, the turn's tokens so far."""


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token, and reports its log-prob at temperature 1."""
    stop_ids: frozenset[int] = frozenset()
    """Such a token ends the completion, and is its last."""
    stop_rules: StopRules | None = None
    """A sampler may follow them to save work. The caller drops whatever comes after the stop."""
    seed: int | list[int] = 0
    stream: tuple[int, ...] = ()
    """Which of the seed's random streams, as NumPy's `spawn_key`."""
    cache_key: str | None = None
    """Prompts with one key each extend the last. Their KV cache is kept until `release`."""
    grammar: str | None = None
    """Of the whole turn, in Lark. Log-probs are those among the tokens that it allows."""
    begun: int = 0
    """After a pause, how many of the prompt's last tokens belong to the turn."""

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=self.stream))


@dataclass
class Completion:
    version: int | None = None
    """The training steps that the sampling weights had had."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def extend(
        self,
        draws: Iterable[Draw],
        params: SamplingParams,
        stops_at: Callable[[int], bool] | None = None,
    ) -> bool:
        """Take the draws up to the one that ends it, and say whether one did."""
        for token, logprob in draws:
            self.ids.append(token)
            self.logprobs.append(logprob)
            is_last = token in params.stop_ids or len(self.ids) >= params.max_tokens
            if is_last or (stops_at and stops_at(token)):
                return True
        return False


class Sampler(Protocol):
    """Token ids in and out, a whole turn at a time. Calls that overlap are sampled as a batch."""

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion: ...

    def release(self, cache_key: str) -> None: ...


class TurnWriter:
    """Takes a turn's tokens as they come. It says when to stop, and closes a spent thought."""

    def __init__(self, rules: StopRules, renderer: Renderer, turn: Turn | None = None):
        self._rules, self._renderer = rules, renderer
        self._turn = turn or Turn(rules.prompt_tail)
        self.budgets, self.has_ended, self.max_tokens = dict(rules.budgets), False, 0
        self._spoken: list[int] = []
        self._counted = 0  # the tokens that have been taken off the budgets
        self._counts_thinking, self._has_acted = rules.thinking_budget is not None, False
        self._is_thinking = self._counts_thinking and renderer.opens_thinking(rules.prompt_tail)
        self._enforce_the_thinking_budget()
        for token in rules.sampled:
            self.take(token)

    @property
    def has_room(self) -> bool:
        return min(self.budgets.values()) > 0

    def take(self, token: int) -> bool:
        """Whether sampling must stop: at the turn's end, or to go on after forced tokens."""
        turn = self._turn
        turn.ids.append(token)
        self._spoken.append(token)
        is_plain = not (self._counts_thinking or self._has_acted or self._rules.texts)
        if is_plain and self.max_tokens > 1 and self._renderer.is_ordinary(token):
            self.max_tokens -= 1  # the usual case, for which a GPU waits at every step
            return False
        turn.thinking_tokens += self._is_thinking
        new, self._counted = len(turn.ids) - self._counted, len(turn.ids)
        for limit in self.budgets:
            self.budgets[limit] -= 0 if self._is_thinking and limit == "turn_tokens" else new
        stop = self._stop_reason()
        forced = not stop and self._enforce_the_thinking_budget()
        if stop or not self.has_room:
            turn.stop, self.has_ended = stop or "token_limit", True
        return self.has_ended or forced

    def _stop_reason(self) -> TurnStop | None:
        renderer, spoken, turn = self._renderer, self._spoken, self._turn
        if spoken[-1] in renderer.end_ids:
            return "end_of_turn"
        if stops := self._rules.texts:  # a token holds at least one byte
            tail = renderer.decode(spoken[-max(len(stop.encode()) for stop in stops) - 1 :])
            if any(stop in tail for stop in stops):
                said = renderer.thought.after_the_thought(renderer.text(turn))
                if any(stop in said for stop in stops):
                    return "action_closed"
        if not renderer.is_ordinary(spoken[-1]):
            # Reading the whole turn at every token would make a long thought quadratic.
            tail, thought = renderer.decode(spoken[-TAIL_TOKENS:]), renderer.thought
            in_tags = renderer.tool_format == "tags"  # a model's own format ends its turns itself
            if self._counts_thinking and (thought.open_tag in tail or thought.close_tag in tail):
                is_open_in = is_thinking if in_tags else thought.is_open_in
                self._is_thinking = is_open_in(renderer.text(turn))
            self._has_acted = self._has_acted or (in_tags and closes_an_action(tail))
        return "action_closed" if self._has_acted and has_overrun(renderer.text(turn)) else None

    def _enforce_the_thinking_budget(self) -> bool:
        """Whether tokens were forced. They are only if one more can be sampled after them."""
        budgets, closing = self.budgets, self._renderer.end_of_thinking
        thinking_left = (self._rules.thinking_budget or 0) - self._turn.thinking_tokens
        is_due = self._is_thinking and thinking_left <= 0
        if is_due and "context_tokens" in budgets:
            budgets["context_tokens"] -= len(closing)
        if forced := is_due and self.has_room:
            self._turn.forced.append((len(self._turn.ids), list(closing)))
            self._spoken += closing
            self._is_thinking = False
        self.max_tokens = min(
            left + thinking_left * (limit == "turn_tokens") for limit, left in budgets.items()
        )
        return forced
