"""Playing episodes with a model behind an OpenAI-compatible server, by its own tool calls."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any, cast

import gymnasium as gym

from mtrl.actions import message_text
from mtrl.background import in_background
from mtrl.config import EvalConfig
from mtrl.envs.chat_env import ChatEnv, Info
from mtrl.errors import EnvFailure, SetupError
from mtrl.files.journal import Journal
from mtrl.rollouts.batch import Rollouts, starts_of_group
from mtrl.rollouts.limits import Limits, Spent
from mtrl.rollouts.player import Start
from mtrl.servers import MISCONFIGURED, Refusal, Server, chat_address
from mtrl.types import Ending, Episode, Message, Turn

_PATIENCE_SECONDS = 600
_FAILURES_IN_A_ROW = 16


class ChatAPI:
    """Such episodes have no token ids, and so are for scoring only."""

    def __init__(self, config: EvalConfig, rollouts: Rollouts, limits: Limits):
        key = os.environ.get(config.key_variable)
        self._server = Server(
            "the server", chat_address(config.base_url or "", "base_url"), _PATIENCE_SECONDS, key
        )
        self._config, self._rollouts, self._limits = config, rollouts, limits
        self._envs: list[gym.Env[Any, Any]] = []
        self._lock, self._failures = Lock(), list[str]()
        self._limit_key = "max_tokens"
        self.cost = 0.0
        """Of every reply so far, those from journals included."""

    def play(
        self,
        tasks: Sequence[int],
        samples: int,
        seed: Sequence[int],
        journals: Path | None,
        on_finished: Callable[[], None],
    ) -> list[Episode]:
        starts = [
            s
            for n, task in enumerate(tasks)
            for s in starts_of_group(task, n, samples, seed, journals)
        ]
        self._envs += [
            self._rollouts.new_env(defers_judges=False)
            for _ in range(len(self._envs), min(len(starts), self._config.parallel_episodes))
        ]
        waiting, episodes = deque(enumerate(starts)), dict[int, Episode]()

        def play_in(env: gym.Env[Any, Any]) -> None:
            while True:
                try:
                    number, start = waiting.popleft()
                except IndexError:
                    return
                episodes[number] = self._episode(env, start)
                on_finished()

        try:
            for seat in as_completed([in_background(play_in, env) for env in self._envs]):
                seat.result()
        finally:
            waiting.clear()
        return [episodes[number] for number in range(len(starts))]

    def close(self) -> None:
        self._server.close()

    def _episode(self, env: gym.Env[Any, Any], start: Start) -> Episode:
        core = cast(ChatEnv, env.unwrapped)
        task, judged = core.tasks[start.task], core.rubric.usage()
        episode = Episode(task.id, start.group, task.kind)
        core.journal = Journal(start.journal) if start.journal else None
        try:
            episode.ending, info = self._converse(env, start, episode)
            info = info if "success" in info else core.conclude()
            episode.outcome = core.rubric.of_the(info["rewards"], outcome=True)
            episode.success, episode.metrics = (
                bool(info["success"]),
                info["metrics"] | episode.metrics,
            )
        except EnvFailure as failure:
            episode.ending, episode.failure = "failed", str(failure)
        episode.judging = core.rubric.usage() - judged
        return episode

    def _converse(
        self, env: gym.Env[Any, Any], start: Start, episode: Episode
    ) -> tuple[Ending, Info]:
        core, spent, began = cast(ChatEnv, env.unwrapped), Spent(), monotonic()
        chat, info = env.reset(seed=start.env_seed, options={"task": start.task})
        tools, episode.messages = info["tools"], chat
        while not (ending := self._limits.exceeded(spent)):
            if (room := self._limits.room(spent)) <= 0:
                return "episode_tokens", info
            seed = int(start.rng.integers(2**31))
            if (reply := self._reply(chat, tools, room, seed, core.journal)) is None:
                return "context_tokens", info
            chat, _, terminated, truncated, info = env.step(reply["message"])
            turn = Turn([], text=message_text(reply["message"]), invalid=info["invalid"])
            turn.rewards, turn.got_reply = (
                core.rubric.of_the(info["rewards"], outcome=False),
                not terminated,
            )
            episode.turns.append(turn)
            episode.messages = (
                episode.messages + info["new_messages"] if "new_messages" in info else chat
            )
            calls = sum(len(step.results) for step in core.transcript.steps[spent.steps :])
            spent = Spent(
                steps=len(core.transcript.steps),
                sampled=spent.sampled + reply["written"],
                read=spent.read + reply["read"],
                calls=spent.calls + calls,
                seconds=monotonic() - began,
            )
            episode.metrics = {"tokens": spent.sampled, "tokens_read": spent.read}
            if terminated or truncated:
                return "terminated" if terminated else "turn_limit", info
            if reply["cut_short"] and turn.invalid:
                return "turn_tokens", info
        return ending, info

    def _reply(
        self, chat: list[Message], tools: list[Any], room: int, seed: int, journal: Journal | None
    ) -> dict[str, Any] | None:
        """None if the chat is too long for the server."""
        if (reply := journal and journal.recall("reply")) is None:
            request = {"model": self._config.model, "messages": chat, "seed": seed}
            reply = self._ask(request | ({"tools": tools} if tools else {}), room)
            if journal:
                journal.write("reply", reply)
        if reply:
            with self._lock:
                self.cost += self._limits.cost_of(
                    Spent(sampled=reply["written"], read=reply["read"])
                )
        return reply or None

    def _ask(self, request: dict[str, Any], room: int) -> dict[str, Any]:
        cap, key = self._config.max_cost, self._limit_key
        if cap is not None and self.cost >= cap:
            raise EnvFailure(f"the evaluation has spent its max_cost of {cap:g}")
        if len(self._failures) >= _FAILURES_IN_A_ROW:
            raise EnvFailure(self._failures[-1])
        # A server that refuses max_tokens has a reasoning model, which takes no temperature either.
        sampling = {key: room} | (
            {"temperature": self._config.temperature} if key == "max_tokens" else {}
        )
        try:
            reply = self._server.chat(_read, **request, **sampling)
        except Refusal as refusal:
            if refusal.status in MISCONFIGURED:
                raise SetupError(str(refusal)) from None
            if "context" in str(refusal).rpartition("/chat/completions")[2]:
                return {}
            if key == "max_tokens" and "max_completion_tokens" in str(refusal):
                self._limit_key = "max_completion_tokens"
                return self._ask(request, room)
            raise EnvFailure(str(refusal)) from None
        except EnvFailure as failure:
            self._failures.append(str(failure))
            raise
        self._failures.clear()
        if cap is not None and not reply["read"]:
            raise SetupError(f"{self._server.name} reports no usage, so max_cost cannot be kept")
        return reply


def _read(reply: Any) -> dict[str, Any]:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    return {
        "message": {**choice["message"], "role": "assistant"},
        "cut_short": choice.get("finish_reason") == "length",
        "read": int(usage.get("prompt_tokens") or 0),
        "written": int(usage.get("completion_tokens") or 0),
    }
