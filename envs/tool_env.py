"""The simplest environment: some questions and some functions, with no class of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from mtrl.config.base import DataSource, Function, import_callable
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.core.options import ChatOptions


class ToolOptions(ChatOptions):
    data: DataSource
    """Questions and answers: a file, a hub dataset, a list of dicts or a Dataset."""
    tools: tuple[Function, ...] = ()
    """The tools, each as a function or as `module:function`."""
    expert: Function | None = None
    """A function from the transcript so far to the next action, for the warm-up."""
    instructions: str = ChatEnv.instructions
    """The first line of the system prompt."""
    slow_tools: bool = False
    """Set it if the tools wait on a service. Episodes then call them in threads."""


class ToolEnv(ChatEnv):
    Options = ToolOptions
    options: ToolOptions

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self.instructions = self.options.instructions
        self.slow_tools = self.slow_tools or self.options.slow_tools
        self._expert = import_callable(self.options.expert) if self.options.expert else None

    def tools(self) -> Sequence[Callable[..., Any]]:
        return list(map(import_callable, self.options.tools))

    def demonstrate(self) -> str:
        return str(self._expert(self.transcript)) if self._expert else super().demonstrate()
