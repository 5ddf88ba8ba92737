"""The options that every environment takes."""

import inspect
from typing import Any, Literal

from pydantic import Field

from mtrl.settings import DataSource, Settings, Weight


class ChatOptions(Settings):
    data: DataSource | None = None
    """The tasks: a file, a hub dataset, a list of dicts or a Dataset."""
    test_data: DataSource | None = None
    """Held-out tasks, which are used whole. All of `data` is then trained on."""
    split: Literal["all", "train", "test"] = "all"
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The share of tasks that is held out."""
    split_by: str | None = None
    """A key of the tasks' `info`. Tasks that share its value stay on one side of the split."""
    max_turns: int = Field(4, ge=1)
    think: bool = False
    """Ask for thinking before each action. It is allowed either way."""
    max_result_chars: int = Field(20_000, ge=1)
    max_tool_seconds: float | None = Field(None, gt=0, le=1e6)
    """A call that takes longer is abandoned, and the policy is shown an error."""
    max_reward_seconds: float | None = Field(None, gt=0, le=1e6)
    """A reward function that takes longer is abandoned, and its episode is left unscored."""
    chance_decides: bool = False
    """Even the expert sometimes loses, and so `mtrl check` does not ask that it always win."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for rubric parts, by name."""
    judge: dict[str, Any] = Field(default_factory=dict)
    """New settings for the back ends of the rubric's judges, such as model and base_url."""
    prompt_version: int = Field(2, ge=1, le=2)
    """Runs of release 510e928 keep version 1: no schemas in the prompt, and results by `str`."""

    @classmethod
    def redefines(cls, name: str) -> bool:
        """Whether a subclass declares that option itself, for a default or a meaning of its own."""
        own = (base for base in cls.__mro__ if base is not ChatOptions)
        return any(name in inspect.get_annotations(base) for base in own)


class GeneratedOptions(ChatOptions):
    """For an environment that can only make its own tasks."""

    def model_post_init(self, context: Any) -> None:
        for name in ("data", "test_data"):
            if getattr(self, name) is not None and not self.redefines(name):
                raise ValueError(f"{name}: this environment makes its own tasks, and reads none")
