"""One episode in progress, fed tokens as they are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np

from mtrl.envs.chat_env import ChatEnv, Info
from mtrl.errors import EnvFailure
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.sampler import Context, Draw
from mtrl.rollouts.speech import Speech
from mtrl.types import Ending, Episode, Message, Transcript, Turn

Reply = tuple[list[Message], SupportsFloat, bool, bool, Info] | EnvFailure


@dataclass(frozen=True)
class Boundary:
    """An episode between two turns: all that another needs to go on from there."""

    snapshot: Any
    messages: list[Message]
    turns: tuple[Turn, ...]
    context_ids: tuple[int, ...]
    next_turn: Turn


@dataclass(frozen=True)
class Start:
    task: int
    group: int
    env_seed: int
    rng: np.random.Generator
    boundary: Boundary | None = None
    """Where it branches off; None for the task's beginning."""
    keeps_boundaries: bool = False


class Player:
    def __init__(self, env: gym.Env[Any, Any], chat: ChatEncoder, limits: Limits, start: Start):
        self._env, self._chat, self._start = env, chat, start
        self._limits = limits.for_group(start.env_seed)
        self._core = cast(ChatEnv, env.unwrapped)
        task = self._core.tasks[start.task]
        self.episode = Episode(task.id, start.group, task.kind)
        self.context = Context([], start.rng)
        self.boundaries: list[Boundary] = []
        self.done = False
        self.transcript = Transcript(task)
        """Of the whole episode, once it is done."""
        try:
            self.episode.messages, _ = env.reset(seed=start.env_seed, options={"task": start.task})
            if start.boundary is None:
                self._begin_turn(Turn(chat.prompt(self.episode.messages), new_context=True))
            else:
                self._branch_from(start.boundary)
        except EnvFailure as failure:
            self._fail(failure)

    def accept(self, draws: Sequence[Draw] | EnvFailure) -> bool:
        """Take tokens up to the end of the turn. If that came, it must `act` and `hear` next."""
        if isinstance(draws, EnvFailure):
            self._fail(draws)
            return False
        return self._speech.take(draws)

    def act(self) -> Reply:
        """Step the environment. It touches nothing else, and so may run in another thread."""
        try:
            return self._env.step(self.episode.turns[-1].text)
        except EnvFailure as failure:
            return failure

    def hear(self, reply: Reply) -> None:
        try:
            if isinstance(reply, EnvFailure):
                raise reply
            after, _, terminated, truncated, info = reply
            self._end_turn(after, terminated, truncated, info)
        except EnvFailure as failure:
            self._fail(failure)

    def draw_a_lot(self) -> float:
        """For a seeded shuffle."""
        return float(self._start.rng.random())

    def _branch_from(self, boundary: Boundary) -> None:
        self._core.restore(boundary.snapshot)
        self.episode.messages = boundary.messages
        self.episode.turns = [
            replace(turn, copied=True, rewards=dict(turn.rewards), verdicts={})
            for turn in boundary.turns
        ]
        self.context.ids += boundary.context_ids
        self._begin_turn(_unplayed(boundary.next_turn))

    def _begin_turn(self, turn: Turn) -> None:
        episode = self.episode
        if turn.new_context:
            self.context.in_use = False
            self.context = Context([], self.context.rng.spawn(1)[0])
        past = len(self.context.ids)
        self.context.ids += turn.prompt_ids
        self._speech = Speech(turn, episode.turns, self.context, self._chat, self._limits)
        if not self._speech.has_room:
            episode.next_turn = turn
            self._finish(self._speech.tightest, self._core.conclude())
            return
        if self._start.keeps_boundaries and episode.turns:
            past_ids = tuple(self.context.ids[:past])
            state = self._core.snapshot(), episode.messages, tuple(episode.turns), past_ids
            self.boundaries.append(Boundary(*state, _unplayed(turn)))
        episode.turns.append(turn)

    def _end_turn(
        self, after: list[Message], terminated: bool, truncated: bool, info: Info
    ) -> None:
        turn, before = self.episode.turns[-1], self.episode.messages
        self.episode.messages = after
        turn.rewards = self._rewards(info, outcome=False)
        turn.invalid = info["invalid"]
        turn.got_reply = after[-1]["role"] != "assistant"
        cut_short = turn.stop == "token_limit" and turn.invalid
        if terminated:
            self._finish("terminated", info)
            return
        if (replies := _appended_replies(before, after)) is not None:
            next_turn = Turn(self._chat.seam(turn.ids, replies))
        else:
            next_turn = Turn(self._chat.prompt(after), new_context=True)
        if truncated or cut_short:
            self.episode.next_turn = next_turn
            ending = info if "success" in info else self._core.conclude()
            self._finish(self._speech.tightest if cut_short else "turn_limit", ending)
        else:
            self._begin_turn(next_turn)

    def _rewards(self, info: Info, outcome: bool) -> dict[str, float]:
        parts = self._core.rubric.parts
        return {
            name: value
            for name, value in info["rewards"].items()
            if (name in parts and parts[name].per != "turn") == outcome
        }

    def _finish(self, ending: Ending, info: Info) -> None:
        episode, self.done, self.transcript = self.episode, True, self._core.transcript
        self.context.in_use = self._start.keeps_boundaries  # its branches will want its past
        episode.ending, episode.outcome = ending, self._rewards(info, outcome=True)
        episode.success, episode.metrics = bool(info["success"]), dict(info["metrics"])
        if cost := self._limits.length_cost:
            episode.outcome["length_cost"] = -cost * sum(len(turn.ids) for turn in episode.turns)
        if self._limits.budgeted:
            episode.metrics["thinking_tokens"] = sum(t.thinking_tokens for t in episode.turns)
            episode.metrics["cut_off_rate"] = float(any(turn.forced for turn in episode.turns))

    def _fail(self, failure: EnvFailure) -> None:
        self.episode.ending, self.episode.failure, self.done = "failed", str(failure), True
        self.context.in_use = False


def _unplayed(turn: Turn) -> Turn:
    return Turn(turn.prompt_ids, new_context=turn.new_context)


def _appended_replies(before: list[Message], after: list[Message]) -> list[Message] | None:
    """The messages after the new turn; None if the environment rewrote the chat."""
    added = after[len(before) :]
    extends = after[: len(before)] == before and added and added[0]["role"] == "assistant"
    return added[1:] if extends else None
