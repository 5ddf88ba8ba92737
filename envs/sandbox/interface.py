"""What every back end provides, and the options that choose and limit it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import Field

from mtrl.config.base import Settings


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

    def episodes_at_once(self, each: int, kinds: int = 1) -> int | None:
        """If an episode holds `each` sandboxes, and every one of so many kinds keeps its spares."""
        free = self.max_sandboxes - kinds * self.spares
        return max(1, free // each) if self.sandbox == "e2b" else None

    @property
    def spares(self) -> int:
        """Those that are kept started ahead. A local one starts in milliseconds."""
        return min(4, self.max_sandboxes // 10) if self.sandbox == "e2b" else 0

    def of_the_sandbox(self) -> "SandboxOptions":
        """Without the options that a subclass adds."""
        return SandboxOptions(**self.model_dump(include=set(SandboxOptions.model_fields)))


@dataclass(frozen=True)
class Run:
    output: str
    error: str | None = None
    fatal: bool = False
    """The sandbox is of no more use, and must be closed."""

    @classmethod
    def timed_out(cls, output: str, options: SandboxOptions) -> "Run":
        return cls(output, f"the code ran for more than {options.max_seconds:g} s", fatal=True)

    @classmethod
    def flooded(cls, output: str, options: SandboxOptions) -> "Run":
        problem = f"the code printed more than {options.max_output_bytes:,} bytes"
        return cls(output[:200], problem, fatal=True)

    @classmethod
    def too_large(cls, output: str, options: SandboxOptions) -> "Run":
        problem = f"the code's processes took more than {options.max_memory_mb:,} MB of memory"
        return cls(output, problem, fatal=True)

    @classmethod
    def crashed(cls, output: str) -> "Run":
        return cls(output, "the code ended its interpreter", fatal=True)


class Sandbox(Protocol):
    def run(self, code: str) -> Run:
        """What the code does wrong is in the result. A broken back end raises `EnvFailure`."""

    def close(self) -> None:
        """Closing twice is harmless."""
