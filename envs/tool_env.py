"""The simplest environment: a file of questions and some functions, named in a registry file."""

from collections.abc import Callable, Sequence
from typing import Any

from mtrl.envs.chat_env import ChatEnv, ChatOptions
from mtrl.envs.search import sources
from mtrl.rewards.rubric import ImportPath
from mtrl.settings import PathText, import_callable
from mtrl.types import Task


class ToolOptions(ChatOptions):
    data: PathText
    """A file of questions and answers, or a hub dataset."""
    tools: tuple[ImportPath, ...] = ()
    expert: ImportPath | None = None
    """A function from the transcript so far to the next action, for the warm-up."""
    instructions: str = ChatEnv.instructions


class ToolEnv(ChatEnv):
    Options = ToolOptions
    options: ToolOptions

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self.instructions = self.options.instructions
        self._expert = import_callable(self.options.expert) if self.options.expert else None

    def load_tasks(self) -> Sequence[Task]:
        return sources.tasks(self.options.data)

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [import_callable(path) for path in self.options.tools]

    def demonstrate(self) -> str:
        return str(self._expert(self.transcript)) if self._expert else super().demonstrate()
