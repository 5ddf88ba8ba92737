"""One episode in progress, fed tokens as they are drawn."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np

from mtrl.envs.chat_env import ChatEnv, Info
from mtrl.errors import EnvFailure
from mtrl.files.journal import Journal
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.limits import Limits, Spent
from mtrl.rollouts.sampler import Context, Draw
from mtrl.rollouts.speech import Speech
from mtrl.rollouts.voice import Voice
from mtrl.types import Ending, Episode, Message, Transcript, Turn

Reply = tuple[list[Message], SupportsFloat, bool, bool, Info] | EnvFailure
Encoders = ChatEncoder | Mapping[str, ChatEncoder]
"""One for all, or one for each role."""


@dataclass(frozen=True)
class Boundary:
    """An episode between two turns: all that another needs to go on from there."""

    snapshot: Any
    episode: Episode
    seen: list[Message]
    steps: tuple[int | None, ...]
    context_ids: tuple[int, ...]
    spent: Spent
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
    journal: Path | None = None
    version: int | None = None
    """The training steps that the sampling weights have had."""


class Player:
    """Whatever its journal holds is played again from there, with no model and no outside call."""

    def __init__(self, env: gym.Env[Any, Any], chat: Encoders, limits: Limits, start: Start):
        self._env, self._chat, self._start, self.version = env, chat, start, start.version
        self._limits, self._spent = limits.for_group(start.env_seed), Spent()
        self._core = cast(ChatEnv, env.unwrapped)
        self._journal = self._core.journal = Journal(start.journal) if start.journal else None
        self.transcript = Transcript(self._core.tasks[start.task])
        """As far as it had come when it was last `done`."""
        self.voices: dict[str, Voice] = {}
        self.boundaries: list[Boundary] = []
        self.done, self._clock = False, monotonic()
        try:
            messages, info = env.reset(seed=start.env_seed, options={"task": start.task})
            if start.boundary is None:
                self._begin_turn(self._give_the_word(info, messages))
            else:
                self._branch_from(start.boundary, info)
            self._catch_up()
        except EnvFailure as failure:
            self._fail(failure)

    @property
    def episodes(self) -> list[Episode]:
        """One for each role that has had a turn."""
        return [voice.episode for voice in self.voices.values()]

    @property
    def episode(self) -> Episode:
        return self._voice.episode

    @property
    def context(self) -> Context:
        return self._voice.context

    @property
    def paused(self) -> bool:
        """It is `done` with a segment, and can `go_on`."""
        return self.episode.ending == "segment"

    def accept(self, draws: Sequence[Draw] | EnvFailure) -> bool:
        """Take tokens up to the end of the turn. If that came, it must `act` and `hear` next."""
        if isinstance(draws, EnvFailure):
            self._fail(draws)
            return False
        if not self._speech.take(draws):
            return False
        turn = self.episode.turns[-1]
        turn.version = self.version
        if self._journal:
            entry = {"ids": turn.ids, "logprobs": turn.logprobs, "policy": turn.version}
            self._journal.write("turn", entry | {"prompt": _checksum(turn.prompt_ids)})
        return True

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

    def go_on(self) -> None:
        self.done = False
        try:
            self._begin_turn(self._voice.next_segment())
            self._catch_up()
        except EnvFailure as failure:
            self._fail(failure)

    def draw_a_lot(self) -> float:
        """For a seeded shuffle."""
        return float(self._start.rng.random())

    def _catch_up(self) -> None:
        while self._journal and not self.done and (entry := self._journal.recall("turn")):
            turn, draws = (
                self.episode.turns[-1],
                list(zip(entry["ids"], entry["logprobs"], strict=True)),
            )
            ended = False
            while not ended and len(turn.ids) < len(draws):
                ended = self._speech.take(draws[len(turn.ids) :])
            if not ended or entry["prompt"] != _checksum(turn.prompt_ids):
                raise self._journal.mismatch()
            turn.version = entry["policy"]
            self.hear(self.act())

    def _give_the_word(self, info: Info, chat: list[Message]) -> Turn:
        self._voice = self._voice_of(info.get("role", ""))
        if not self.episode.messages:
            self.episode.messages = chat
        return self._voice.turn_for(chat)

    def _voice_of(self, role: str) -> Voice:
        if role not in self.voices:
            task, rng = self.transcript.task, self._start.rng
            chat = self._chat[role] if isinstance(self._chat, Mapping) else self._chat
            episode = Episode(task.id, self._start.group, task.kind, role=role)
            self.voices[role] = Voice(episode, chat, rng)
        return self.voices[role]

    def _branch_from(self, boundary: Boundary, info: Info) -> None:
        voice = self._voice = self._voice_of(info.get("role", ""))
        self._env.get_wrapper_attr("restore")(boundary.snapshot)
        voice.episode.messages = boundary.episode.messages
        voice.episode.turns = [
            replace(turn, copied=True, rewards=dict(turn.rewards), verdicts={})
            for turn in boundary.episode.turns
        ]
        voice.seen, voice.steps, self._spent = boundary.seen, list(boundary.steps), boundary.spent
        voice.context.ids += boundary.context_ids
        self._begin_turn(boundary.next_turn.unplayed())

    def _begin_turn(self, turn: Turn) -> None:
        voice, episode = self._voice, self.episode
        voice.enter(turn)
        past = len(voice.context.ids) - len(turn.prompt_ids)
        self._speech = Speech(turn, self._spent, voice.context, voice.chat, self._limits)
        if not self._speech.has_room:
            episode.next_turn = turn
            self._finish(self._speech.tightest, self._core.conclude())
            return
        if self._start.keeps_boundaries and episode.turns:
            snapshot, so_far = (
                self._env.get_wrapper_attr("snapshot")(),
                replace(episode, turns=[*episode.turns]),
            )
            state = voice.seen, tuple(voice.steps), tuple(voice.context.ids[:past]), self._spent
            self.boundaries.append(Boundary(snapshot, so_far, *state, turn.unplayed()))
        episode.turns.append(turn)

    def _end_turn(
        self, after: list[Message], terminated: bool, truncated: bool, info: Info
    ) -> None:
        turn = self._record_the_turn(after, info)
        if terminated:
            self._finish("terminated", info)
            return
        next_turn, ending = self._give_the_word(info, after), self._limits.exceeded(self._spent)
        if turn.stop == "token_limit" and turn.invalid:
            ending = self._speech.tightest
        elif truncated:
            ending = "turn_limit"
        if ending:
            self.episode.next_turn = next_turn
            self._finish(ending, info if "success" in info else self._core.conclude())
        elif len(self.episode.turns) == self._limits.segment:
            self.episode.ending, self.episode.next_turn = "segment", next_turn
            self.done, self.transcript = True, self._core.transcript
        else:
            self._begin_turn(next_turn)

    def _record_the_turn(self, after: list[Message], info: Info) -> Turn:
        voice, episode, steps = self._voice, self.episode, self._core.transcript.steps
        turn, took_a_step = episode.turns[-1], len(steps) > self._spent.steps
        new = info.get("new_messages")
        episode.messages = after if new is None else episode.messages + new
        turn.rewards, turn.invalid = (
            self._core.rubric.of_the(info["rewards"], outcome=False),
            info["invalid"],
        )
        turn.got_reply = after[-1]["role"] != "assistant"
        voice.steps.append(self._spent.steps + 1 if took_a_step else None)
        calls = len(steps[self._spent.steps].results) if took_a_step else 0
        self._spent = self._spent.after(turn, calls, len(steps), self._seconds_of_the_turn())
        return turn

    def _seconds_of_the_turn(self) -> float:
        """Where they count they are journalled, so that a resumed episode ends as it would have."""
        started, self._clock = self._clock, monotonic()
        if self._limits.seconds is None or self._journal is None:
            return self._clock - started
        if (seconds := self._journal.recall("seconds")) is None:
            self._journal.write("seconds", seconds := self._clock - started)
        return float(seconds)

    def _finish(self, ending: Ending, info: Info) -> None:
        self.done, self.transcript = True, self._core.transcript
        for role, voice in self.voices.items():
            episode = voice.episode
            voice.context.in_use = self._start.keeps_boundaries  # its branches will want its past
            rewards = info.get("outcomes", {}).get(role, info["rewards"])
            episode.messages = info.get("chats", {}).get(role, episode.messages)
            episode.ending, episode.outcome = (
                ending,
                self._core.rubric.of_the(rewards, outcome=True),
            )
            episode.success, episode.metrics = bool(info["success"]), dict(info["metrics"])
            if cost := self._limits.length_cost:
                alone = len(self.voices) == 1
                own_tokens = self._spent.sampled if alone else episode.sampled_tokens
                episode.outcome["length_cost"] = -cost * own_tokens
            if self._limits.budgeted:
                episode.metrics["thinking_tokens"] = self._spent.thinking
                episode.metrics["cut_off_rate"] = float(self._spent.was_cut_off)

    def _fail(self, failure: EnvFailure) -> None:
        self.done = True
        if not self.voices:
            roles = self._chat if isinstance(self._chat, Mapping) else [""]
            self._voice = self._voice_of(next(iter(roles)))
        for voice in self.voices.values():
            voice.episode.ending, voice.episode.failure = "failed", str(failure)
            voice.context.in_use = False


def _checksum(ids: Sequence[int]) -> int:
    return zlib.crc32(repr(ids).encode())
