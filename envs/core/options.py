"""The options that every environment takes."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from mtrl.config.base import DataSource, PathText, Settings, Weight
from mtrl.files.records import is_url
from mtrl.redaction import redacted


def from_flag(given: Any) -> Any:
    """A flag gives a list as JSON."""
    with suppress(TypeError, ValueError):
        if isinstance(parsed := json.loads(given), list):
            return parsed
    return given


class McpServer(Settings):
    """A list of words stands for its `command`, and a text for its `url`."""

    command: tuple[PathText, ...] = ()
    """A command as a list of words. It runs in the working folder."""
    url: str | None = None
    """In place of a command, the URL of a streamable HTTP server."""
    per_episode: bool | None = None
    """Each episode gets its own process or HTTP session, unless the tools are marked read-only."""
    tools: tuple[str, ...] = ()
    """The names of the tools to offer. By default all are offered."""
    variables: tuple[str, ...] = ()
    """The environment variables that the command gets, beside basic ones such as PATH."""
    key_variable: str | None = None
    """The environment variable that holds the URL's bearer token."""

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return {"command": given}
        return {"url": given} if isinstance(given, str) else given

    def model_post_init(self, context: Any) -> None:
        if bool(self.command) == bool(self.url) or not (self.command or is_url(self.url)):
            raise ValueError(
                'a server is a command as a list of words, as in [["python", "server.py"]], '
                "or an http(s) URL"
            )
        if (self.url and self.variables) or (self.command and self.key_variable):
            raise ValueError("variables is only for a command, and key_variable only for a URL")

    def __str__(self) -> str:
        return repr(" ".join(redacted(self.command or [self.url])))


class ChatOptions(Settings):
    data: DataSource | None = None
    """The tasks: a file, a hub dataset, a list of dicts or a Dataset."""
    test_data: DataSource | None = None
    """Held-out tasks, which are used whole. All of `data` is then trained on."""
    split: Literal["all", "train", "test"] = "all"
    """Which tasks to load. `mtrl train` and `mtrl eval` set it themselves."""
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The share of tasks that is held out."""
    split_by: str | None = None
    """A field of the tasks' `info`. Tasks that share its value are never split up."""
    max_turns: int = Field(4, ge=1)
    """The most turns in an episode, the answer included."""
    think: bool = False
    """Ask for thinking before each action, where mtrl writes the prompt. It is always allowed."""
    max_result_chars: int = Field(20_000, ge=1)
    """A longer tool result is shortened, and says so."""
    max_tool_seconds: float | None = Field(None, gt=0, le=1e6)
    """A call that takes longer is abandoned, and the policy is shown an error."""
    max_reward_seconds: float | None = Field(None, gt=0, le=1e6)
    """A reward function that takes longer is abandoned, and counts as having raised."""
    replayable: bool = False
    """Set it if nothing acts on the outside world. Branching and resuming may then repeat calls."""
    mcp: Annotated[tuple[McpServer, ...], BeforeValidator(from_flag)] = ()
    """MCP servers whose tools are added: each a command as a list of words, or a URL."""
    chance_decides: bool = False
    """Set it if even the expert sometimes loses. `mtrl check` then allows that."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for the rubric's reward functions, by name."""
    judge: dict[str, Any] = Field(default_factory=dict)
    """New settings for all of the rubric's judges, such as model and base_url."""
    tool_docs: Literal["full", "brief"] = "full"
    """With brief, a model gets a docstring's first paragraph, and in tags no schema."""
    strict_tools: bool = False
    """Mark every tool as strict, so that a model can only write calls that fit their schemas."""
    result_format: Literal["json", "str"] = "json"
    """How a tool's dicts, lists and dataclasses are shown: as JSON, or through `str`."""
    plain_questions: bool = False
    """Take only a row's question as its task, and not its `messages` or its `kind`."""

    def mcp_servers(self) -> list[McpServer]:
        """A subclass may give its default in the short form, and pydantic checks no default."""
        return [McpServer.parse(server, "mcp") for server in self.mcp]


class GeneratedOptions(ChatOptions):
    """For an environment that can only make its own tasks."""

    def model_post_init(self, context: Any) -> None:
        for name in ("data", "test_data"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name}: this environment makes its own tasks, and reads none")
