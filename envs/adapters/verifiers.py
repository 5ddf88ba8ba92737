"""`mtrl/verifiers`: an environment of verifiers, with its own tools, user and rewards."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from mtrl import actions
from mtrl.envs.chat_env import ChatEnv
from mtrl.envs.options import GeneratedOptions
from mtrl.envs.tool_prompts import with_usage
from mtrl.errors import EnvFailure, UsageError
from mtrl.settings import require_extra
from mtrl.types import Action, Message, Step, Task, ToolResult, copied


class VerifiersOptions(GeneratedOptions):
    taskset: str | None = None
    """The name of its installed package."""
    config: dict[str, Any] = Field(default_factory=dict)
    """verifiers' own `env` block."""
    size: int = Field(10_000, ge=1)
    """The most tasks to load, since a taskset may be endless."""
    success_at: float = 1.0
    """The reward that counts as a success."""


class Verifiers(ChatEnv):
    Options = VerifiersOptions
    options: VerifiersOptions
    slow_tools = True
    _exchange: Any = None
    _first_request: Mapping[str, Any] = {}

    def load_tasks(self) -> Sequence[Task]:
        require_extra("verifiers", "mtrl/verifiers")
        from mtrl.envs.adapters.verifiers_host import host_for

        options = self.options
        if options.taskset is None:
            raise UsageError("name the verifiers environment, as in --options.taskset my-package")
        self._host = host_for(
            options.taskset, json.dumps(options.config), options.max_turns, options.size
        )
        data = [task.data for task in self._host.tasks]
        alike = len({own.prompt_text for own in data}) < 2  # then its seeds differ, not its prompts
        return [
            Task(str(n), own.prompt_text + f" {n}" * alike, _answers(own))
            for n, own in enumerate(data)
        ]

    def on_reset(self) -> None:
        from mtrl.envs.adapters.verifiers_host import Exchange

        self.on_end()  # the last one may have failed to start
        self._exchange = Exchange(self._host, self._host.tasks[int(self.transcript.task.id)])
        self._traces: list[Any] = []
        if (request := self._next_request()) is None:
            raise EnvFailure("the episode ended before it asked the model anything")
        self._first_request, self._heard = request, len(request["messages"])

    def tool_schemas(self) -> list[dict[str, Any]]:
        return copied(self._first_request.get("tools") or [])  # type: ignore[no-any-return]

    def opening_messages(self) -> list[Message]:
        chat = list(map(_plain, self._first_request["messages"]))
        return with_usage(chat, self.tool_schemas(), self.options.prompt_version > 1)

    def own_score(self) -> float:
        """An episode that was cut short gets empty replies, until verifiers ends and scores it."""
        while not self._traces:
            self._exchange.reply({"role": "assistant", "content": ""})
            self._next_request()
        return float(sum(trace.reward for trace in self._traces))

    def solved(self) -> bool:
        return (self.transcript.score or 0) >= self.options.success_at

    def metrics(self) -> dict[str, float]:
        last = self._traces[-1]
        named = {name: reward.value for name, reward in last.rewards.items() if reward is not None}
        named |= {name: value for name, value in last.metrics.items() if value is not None}
        used_a_tool = any(step.action.calls and step.tool_ran for step in self.transcript.steps)
        return {"tool_use": float(used_a_tool)} | {f"verifiers/{n}": v for n, v in named.items()}

    def demonstrate(self) -> str:
        golds = self.transcript.task.answers
        return golds[0] if golds else super().demonstrate()

    def take_turn(self, action: Action) -> Step:
        """Whatever is no tool call is a reply, for verifiers to judge."""
        action = action if action.calls else Action(action.text, tidy=True)
        ids = actions.call_ids(action, len(self.transcript.steps))
        self._exchange.reply(actions.as_message(action, ids))
        if (request := self._next_request()) is None:
            answer = actions.without_thinking(action.text).strip()
            return Step(replace(action, calls=(), answer=answer))
        new = [_plain(message)["content"] for message in request["messages"][self._heard + 1 :]]
        self._heard, said = len(request["messages"]), new[len(action.calls) :]
        pairs = zip(action.calls, new, strict=False)
        results = tuple(ToolResult(c, text, not text.startswith("Error")) for c, text in pairs)
        return Step(action, results, reply="\n\n".join(said) if said else None)

    def on_end(self) -> None:
        if exchange := self._exchange:
            self._exchange = None
            exchange.close()

    def close(self) -> None:
        self.on_end()

    def _next_request(self) -> dict[str, Any] | None:
        """None once the episode is over."""
        event = self._exchange.events.get()
        if isinstance(event, dict):
            return event
        if isinstance(event, EnvFailure):
            raise event
        if not event.ok:
            errors = [*event.errors, *(error for trace in event.traces for error in trace.errors)]
            raise EnvFailure(
                f"verifiers failed: {errors[-1].message if errors else 'no cause given'}"
            )
        self._traces = event.traces
        return None


def _answers(data: Any) -> tuple[str, ...]:
    return () if (answer := getattr(data, "answer", None)) is None else (str(answer),)


def _plain(message: Message) -> Message:
    return message | {"content": actions.content_text(message.get("content"))}
