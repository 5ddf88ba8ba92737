"""The options that choose and limit a sandbox, and what running code in one gives."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from mtrl.config.base import Settings

TIMED_OUT = "the code ran for more than {max_seconds:g} s"
FLOODED = "the code printed more than {max_output_bytes:,} bytes"
TOO_LARGE = "the code's processes took more than {max_memory_mb:,} MB of memory"
CRASHED = "the code ended its interpreter"


class SandboxOptions(Settings):
    sandbox: Literal["local", "e2b", "unconfined"] = "local"
    """Where code runs. Unconfined, it can do whatever you can."""
    max_seconds: float = Field(5, gt=0, le=3600)
    """The time limit of one call, in seconds."""
    max_memory_mb: int = Field(1024, ge=64)
    """The memory that a sandbox's processes may use together."""
    max_processes: int = Field(16, ge=1)
    """The most processes and threads in a sandbox."""
    max_disk_mb: int = Field(64, ge=1)
    """The total size of a sandbox's files, which are held in memory."""
    max_output_bytes: int = Field(100_000, ge=100)
    """A call that prints more is stopped."""
    max_sandboxes: int = Field(20, ge=1)
    """How many sandboxes your E2B plan allows at once. The free plan allows 20."""
    starts_per_second: float = Field(1, gt=0)
    """How many sandboxes your E2B plan lets you start in a second."""

    def of_the_sandbox(self) -> Any:
        """Without the options that an environment adds."""
        kind = ShellOptions if isinstance(self, ShellOptions) else SandboxOptions
        return kind(**self.model_dump(include=set(kind.model_fields)))

    def episodes_at_once(self, each: int, kinds: int = 1) -> int | None:
        """An episode holds `each` sandboxes, and `kinds` sets of limits each keep their spares."""
        free = self.max_sandboxes - kinds * self.spares
        return max(1, free // each) if self.sandbox == "e2b" else None

    @property
    def spares(self) -> int:
        """How many E2B sandboxes are started ahead of their use."""
        return min(4, self.max_sandboxes // 10)


class ShellOptions(SandboxOptions):
    sandbox: Literal["local", "e2b"] = "local"
    """Where commands run: on this machine, or on one of E2B's, whose programs they then get."""
    max_seconds: float = Field(30, gt=0, le=3600)
    """The time limit of one command, in seconds."""
    max_processes: int = Field(64, ge=2)
    """The most processes and threads in a sandbox."""
    max_disk_mb: int = Field(64, ge=1)
    """How much an episode may add to a task's files, which are held in memory."""
    images: Literal["host", "docker"] = "host"
    """Whether this machine's programs stand in for an image, or Docker or Podman builds it."""
    network: bool = False
    """Share this machine's network, and so also the services that listen on it."""

    @model_validator(mode="after")
    def _has_the_image_at_hand(self) -> Self:
        if (self.sandbox, self.images) == ("e2b", "docker"):
            raise ValueError("images=docker needs sandbox=local: an image stays on this machine")
        return self


@dataclass(frozen=True)
class Execution:
    """It holds whatever the code did wrong. A broken back end raises `EnvFailure` instead."""

    output: str
    error: str | None = None
    fatal: bool = False
    """The sandbox is of no more use, and must be closed."""
    status: int = 0
    """A shell command's exit status."""

    @property
    def last_words(self) -> str:
        """For a message about why it failed."""
        return self.error or self.output.strip().rpartition("\n")[2][-200:]

    @classmethod
    def stopped(cls, output: str, reason: str, options: SandboxOptions) -> Self:
        """`reason` is one of the messages above."""
        shown = output[:200] if reason == FLOODED else output
        return cls(shown, reason.format(**dict(options)), fatal=True)
