"""`mtrl/openenv`: the environment of an OpenEnv server."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from mtrl.chat.actions import content_text
from mtrl.config.base import Commas, require_extra
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tools.functions import Tool, ToolError
from mtrl.envs.tools.schemas import with_types_in_place
from mtrl.errors import EnvFailure, UsageError
from mtrl.files.records import Record, read_records, usable
from mtrl.rewards.rubric import Parts
from mtrl.text import encodable
from mtrl.types import Action, Message, Step, Task


class OpenEnvOptions(ChatOptions):
    url: str | None = None
    """The server's URL. It may hold no secret."""
    key_variable: str | None = None
    """The environment variable that holds a bearer token for the server."""
    size: int = Field(500, ge=2, le=1_000_000)
    """Without `data`, the number of tasks, each of which is one seed."""
    instructions: str | None = None
    """The system prompt. By default it is the server's description of itself."""
    plain_reply: bool = True
    """If an action is one text field, take the reply as that text, with no tool call."""
    hide: Annotated[list[str], Commas] = Field(default_factory=list)
    """Fields of an observation that the policy is not shown."""
    success_at: float = 1.0
    """The outcome that counts as a success."""
    max_sessions: int = Field(1, ge=1)
    """How many sessions the server allows at once."""
    timeout: float = Field(60, gt=0, le=1e6)
    """Seconds to wait for each reply."""


class OpenEnv(ChatEnv):
    """The reward of the step that is `done` is the outcome, and each other one is its turn's."""

    Options = OpenEnvOptions
    options: OpenEnvOptions
    slow_tools = True

    def __init__(self, rubric: Parts | None = None, render_mode: str | None = None, **options: Any):
        require_extra("openenv", "mtrl/openenv", package="websockets")
        from mtrl.envs.adapters.openenv_client import Client

        super().__init__(rubric, render_mode, **options)
        url, variable = self.options.url, self.options.key_variable
        if not url:
            raise UsageError(
                "mtrl/openenv needs a server, as in --options.url http://localhost:8000"
            )
        key = variable and os.environ.get(variable, "").strip()
        if variable and not key:
            raise UsageError(f"key_variable: the variable {variable} is not set")
        self._client = Client(url, self.options.timeout, key)
        self._server, self.max_parallel = self._client.describe(), self.options.max_sessions
        self._action = with_types_in_place(self._server.action)
        fields = self._action["properties"] = dict(self._action.get("properties", {}))
        fields.pop("metadata", None)  # every action inherits it
        # A server of MCP tools declares one of their two actions, or the bare base class.
        kind = fields.get("type", {}).get("const")
        self._is_mcp = not fields or kind in ("call_tool", "list_tools")
        self._text_field = _only_text_field(fields) if self.options.plain_reply else None

    def load_tasks(self) -> Sequence[Task]:
        """A task's `info` holds the arguments of the server's `reset`."""
        if (data := self.options.data) is None:
            return [Task(str(n), f"seed {n}", info={"seed": n}) for n in range(self.options.size)]
        return list(usable(data, read_records(data, bool, "arguments of reset"), _task_of))

    def on_reset(self) -> None:
        self._outcome: float | None = None
        self._opening = self._client.reset(self.transcript.task.info).observation

    def episode_tools(self) -> Sequence[Any]:
        if self._is_mcp:
            return list(map(self._mcp_tool, self._client.list_tools()))
        if self._text_field:
            return []
        schema = {key: value for key, value in self._action.items() if key != "description"}
        description = self._action.get("description") or "Take an action."
        return [Tool(self._act, {"name": "act", "description": description, "parameters": schema})]

    def opening_messages(self) -> list[Message]:
        lines = [self.options.instructions or self._server.text]
        if self._is_mcp:
            lines.append("When you have finished, reply without a tool call.")
        elif field := self._text_field:
            about = self._action["properties"][field].get("description", "")
            lines.append(f"Your whole reply is sent as the {field}. {about}".strip())
        return [
            {"role": "system", "content": self.write_system_prompt("\n".join(lines))},
            {"role": "user", "content": self._shown(self._opening)},
        ]

    def on_action(self, action: Action) -> Step:
        self._turn_reward = 0.0
        step = super().on_action(action)
        return replace(step, reward=self._turn_reward)

    def on_reply(self, text: str) -> str | None:
        if self._is_mcp:  # many never say that they are done
            return None
        if not self._text_field:
            raise ToolError("Reply with a call to the tool act.")
        return self._act(**{self._text_field: text})

    def own_score(self) -> float:
        return self._outcome or 0.0

    def solved(self) -> bool:
        return self._outcome is not None and self._outcome >= self.options.success_at

    def on_end(self) -> None:
        self._client.close()

    def _act(self, /, **action: Any) -> str:
        return self._shown(self._send(action))

    def _mcp_tool(self, listed: dict[str, Any]) -> Tool:
        parameters = with_types_in_place(
            listed.get("input_schema") or listed.get("inputSchema") or {}
        )
        description = listed.get("description") or f"The tool {listed['name']}."
        schema = {"name": listed["name"], "description": description, "parameters": parameters}
        return Tool(partial(self._call, listed["name"]), schema)

    def _call(self, name: str, /, **arguments: Any) -> str:
        seen = self._send({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if isinstance(error := seen.get("error"), dict):
            blame = EnvFailure if error.get("error_type") == "transport_error" else ToolError
            raise blame(str(error.get("message")))
        if isinstance(result := seen.get("result"), dict) and "structured_content" in result:
            texts = filter(None, (content_text([block]) for block in result.get("content", ())))
            seen["result"] = "\n".join(texts) or result["structured_content"]
        return self._shown({k: v for k, v in seen.items() if k not in ("tool_name", "error")})

    def _send(self, action: dict[str, Any]) -> dict[str, Any]:
        try:
            result = self._client.step(action)
        except ToolError:
            if not self._client.is_open:  # the server hung up over this action
                self.end_episode()
            raise
        if result.done:
            self._outcome = result.reward or 0.0
            self.end_episode()
        else:
            self._turn_reward += result.reward or 0.0
        return result.observation

    def _shown(self, observation: dict[str, Any]) -> str:
        """`metadata` may hold answers, and so is shown only if the observation has nothing else."""
        declared = {key: value for key, value in observation.items() if key != "metadata"}
        fields = {} if "metadata" in self.options.hide else observation.get("metadata") or {}
        fields = {k: v for k, v in (declared or fields).items() if k not in self.options.hide}
        lines = [
            f"{key}: " * (len(fields) > 1 or not isinstance(value, str)) + _as_text(value)
            for key, value in fields.items()
            if value not in (None, "")
        ]
        return encodable("\n".join(lines)) or "There is nothing to observe."


def _task_of(record: Record, number: int) -> Task:
    if not (seed := record.text("seed") or str(number)).isdecimal():
        raise record.error(f"seed must be a whole number, not {seed!r:.60}")
    given = {k: v for k, v in record.other_fields().items() if v not in (None, "")}
    question = json.dumps(given, ensure_ascii=False, sort_keys=True, default=str)
    return Task(str(number), question, info=json.loads(question) | {"seed": int(seed)})


def _only_text_field(fields: dict[str, Any]) -> str | None:
    name, spec = next(iter(fields.items())) if len(fields) == 1 else (None, {})
    return name if spec.get("type") == "string" and not spec.keys() & {"enum", "const"} else None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
