"""What every back end provides, and the options that choose and limit it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import Field

from mtrl.settings import Settings


class SandboxOptions(Settings):
    sandbox: Literal["local", "e2b", "unconfined"] = "local"
    """Where code runs. Unconfined, it can do whatever you can."""
    max_seconds: float = Field(5, gt=0, le=3600)
    """Of one call."""
    max_memory_mb: int = Field(1024, ge=64)
    """Of each process."""
    max_processes: int = Field(16, ge=1)
    """Threads count too."""
    max_disk_mb: int = Field(64, ge=1)
    max_output_bytes: int = Field(100_000, ge=100)
    """A call that prints more is stopped."""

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
    def crashed(cls, output: str) -> "Run":
        return cls(output, "the code ended its interpreter", fatal=True)


class Sandbox(Protocol):
    def run(self, code: str) -> Run:
        """What the code does wrong is in the result. A broken back end raises `EnvFailure`."""

    def close(self) -> None:
        """Closing twice is harmless."""
