"""A Gymnasium environment over chats that meets the contract, and is no `ChatEnv`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import gymnasium as gym

from mtrl.chat.actions import message_text
from mtrl.envs.core.chat_env import ChatEnv, GymStep, Info
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.core.spaces import ChatSpace
from mtrl.errors import UsageError
from mtrl.types import Action, Message, Step, Task, ToolResult, copied

_SEEDS = 1000


class ForeignOptions(GeneratedOptions):
    max_turns: int = 1000


class Foreign(ChatEnv):
    """The last step's reward is the outcome, and each earlier one is its turn's."""

    Options = ForeignOptions
    runs_its_own_calls = True
    own_parts: ClassVar[Mapping[str, Any]] = {
        "step": {"score": "mtrl.rewards.answers:step_reward", "per": "turn"},
        "outcome": {"score": "mtrl.rewards.answers:own_score", "per": "outcome"},
    }

    def __init__(self, env: gym.Env[Any, Any], rubric: Any = None, **options: Any):
        self._env, self._tools = env, list[dict[str, Any]]()
        self._its_tasks = getattr(env.unwrapped, "tasks", None)
        super().__init__(rubric, **options)

    def load_tasks(self) -> Sequence[Task]:
        """Without `tasks`, a seed is a task."""
        given = enumerate(range(_SEEDS) if self._its_tasks is None else self._its_tasks)
        tasks = ((n, t if isinstance(t, Task) else Task(str(n), str(t))) for n, t in given)
        return [replace(task, info=task.info | {"index": n}) for n, task in tasks]

    def on_reset(self) -> None:
        index, self._outcome, self._info = self.transcript.task.info["index"], 0.0, Info()
        if self._its_tasks is None:
            self._chat, info = self._env.reset(seed=index)
        else:
            seed = int(self.np_random.integers(2**31))
            self._chat, info = self._env.reset(seed=seed, options={"task": index})
        if not (self._chat in ChatSpace() and self._chat):
            raise UsageError(
                f"{self._env} must observe a list of chat messages, not {self._chat!r:.60}"
            )
        self._tools = list(info.get("tools") or ())

    def tool_schemas(self) -> list[dict[str, Any]]:
        return copied(self._tools)  # type: ignore[no-any-return]

    def opening_messages(self) -> list[Message]:
        return list(self._chat)

    def step(self, action: str | Message) -> GymStep:
        _, reward, terminated, truncated, info = super().step(action)
        terminated, truncated = terminated and not self._is_cut, truncated or self._is_cut
        return copied(self._chat), reward, terminated, truncated, info

    def on_action(self, action: Action) -> Step:
        heard = len(self._chat) + 1
        self._chat, reward, terminated, truncated, self._info = self._env.step(action.text)
        self._is_cut = bool(truncated and not terminated)
        if terminated or truncated:
            self._outcome, reward = float(reward), 0.0
            self.end_episode(action.text if action.answer is None else action.answer)
        said = [message_text(message) for message in self._chat[heard:]]
        is_valid = not self._info.get("invalid")
        pairs = zip(action.calls, said, strict=False)
        results = tuple(
            ToolResult(call, text, is_valid, malformed=not is_valid) for call, text in pairs
        )
        reply = "\n\n".join(said[len(results) :]) if is_valid and not results else None
        plain = Action(action.text, action.preamble, action.calls, tidy=is_valid)
        return Step(plain, results, reward=float(reward), reply=reply)

    def own_score(self) -> float:
        return self._outcome

    def solved(self) -> bool:
        if self.transcript.answer is not None and "success" not in self._info:
            raise UsageError(f"the last info of {self._env} must say whether it was a success")
        return bool(self._info.get("success"))

    def metrics(self) -> dict[str, float]:
        return super().metrics() | dict(self._info.get("metrics", {}))

    def demonstrate(self) -> str:
        if not self._env.has_wrapper_attr("demonstrate"):
            return super().demonstrate()
        return str(self._env.get_wrapper_attr("demonstrate")())

    def close(self) -> None:
        super().close()
        self._env.close()
