"""One episode in progress, fed tokens as they are drawn."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import numpy as np

from mtrl.actions import has_overrun
from mtrl.envs.chat_env import ChatEnv, Info
from mtrl.errors import EnvFailure
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.sampler import Context, Draw
from mtrl.types import Ending, Episode, Message, Turn, TurnStop


@dataclass(frozen=True)
class Limits:
    """In tokens: sampled in a turn, sampled in an episode, and held in the context."""

    turn: int
    episode: int | None = None
    context: int | None = None


class Player:
    def __init__(
        self,
        env: gym.Env[Any, Any],
        chat: ChatEncoder,
        limits: Limits,
        task: int,
        group: int,
        env_seed: int,
        rng: np.random.Generator,
    ):
        self._env, self._chat, self._limits = env, chat, limits
        self._core = cast(ChatEnv, env.unwrapped)
        self.episode = Episode(self._core.tasks[task].id, group, self._core.tasks[task].kind)
        self.context = Context([], rng)
        self.done = False
        try:
            self.episode.messages, _ = env.reset(seed=env_seed, options={"task": task})
            self._begin_turn(chat.prompt(self.episode.messages), new_context=True)
        except EnvFailure as failure:
            self._fail(failure)

    def accept(self, draws: Iterable[Draw]) -> None:
        """Take tokens up to the end of the turn, and then step the environment."""
        turn = self.episode.turns[-1]
        for token, logprob in draws:
            turn.ids.append(token)
            turn.logprobs.append(logprob)
            self.context.ids.append(token)
            turn.text = self._chat.text(turn.ids)
            if stop := self._stop_reason(turn):
                turn.stop = stop
                try:
                    self._end_turn(turn)
                except EnvFailure as failure:
                    self._fail(failure)
                return

    def _stop_reason(self, turn: Turn) -> TurnStop | None:
        if turn.ids[-1] in self._chat.end_ids:
            return "end_of_turn"
        if has_overrun(turn.text):
            return "action_closed"
        return "token_limit" if len(turn.ids) >= self._budget else None

    def _begin_turn(self, prompt_ids: list[int], new_context: bool) -> None:
        if new_context:
            self.context = Context([], self.context.rng.spawn(1)[0])
        self.context.ids += prompt_ids
        limits = self._limits
        room: dict[Ending, int] = {"turn_tokens": limits.turn}
        if limits.episode is not None:
            room["episode_tokens"] = limits.episode - self.episode.sampled_tokens
        if limits.context is not None:
            room["context_tokens"] = limits.context - len(self.context.ids)
        self._tightest, self._budget = min(room.items(), key=lambda item: item[1])
        if self._budget > 0:
            self.episode.turns.append(Turn(prompt_ids, new_context=new_context))
        else:
            self._finish(self._tightest, self._core.conclude())

    def _end_turn(self, turn: Turn) -> None:
        before = self.episode.messages
        after, _, terminated, truncated, info = self._env.step(turn.text)
        self.episode.messages = after
        turn.rewards = self._rewards(info, outcome=False)
        turn.invalid = info["invalid"]
        turn.got_reply = after[-1]["role"] != "assistant"
        cut_short = turn.stop == "token_limit" and turn.invalid
        if terminated:
            self._finish("terminated", info)
        elif truncated or cut_short:
            ending = info if "success" in info else self._core.conclude()
            self._finish(self._tightest if cut_short else "turn_limit", ending)
        elif (replies := _appended_replies(before, after)) is not None:
            self._begin_turn(self._chat.seam(turn.ids, replies), new_context=False)
        else:
            self._begin_turn(self._chat.prompt(after), new_context=True)

    def _rewards(self, info: Info, outcome: bool) -> dict[str, float]:
        parts = self._core.rubric.parts
        return {
            name: value
            for name, value in info["rewards"].items()
            if (name in parts and parts[name].per == "outcome") == outcome
        }

    def _finish(self, ending: Ending, info: Info) -> None:
        episode, self.done = self.episode, True
        episode.ending, episode.outcome = ending, self._rewards(info, outcome=True)
        episode.success, episode.metrics = bool(info["success"]), info["metrics"]

    def _fail(self, failure: EnvFailure) -> None:
        self.episode.ending, self.episode.failure, self.done = "failed", str(failure), True


def _appended_replies(before: list[Message], after: list[Message]) -> list[Message] | None:
    """The messages after the new turn; None if the environment rewrote the chat."""
    added = after[len(before) :]
    extends = after[: len(before)] == before and added and added[0]["role"] == "assistant"
    return added[1:] if extends else None
