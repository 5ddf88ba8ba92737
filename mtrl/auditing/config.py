"""The keys of `audit` and `judge`."""

from typing import Self

from pydantic import Field, model_validator

from mtrl.config import EnvConfig
from mtrl.settings import PathText


class AuditConfig(EnvConfig):
    tasks: int = Field(10, ge=1)
    """Tasks on which each cheat is played."""
    tolerance: float = Field(0.02, ge=0)
    """A cheat may gain this share of what an honest success gains over an honest failure."""


class JudgeConfig(EnvConfig):
    part: str | None = None
    """The judged part to measure; by default the rubric's first."""
    against: str | None = None
    """A rubric part that is positive where the judge should say yes, or success."""
    labels: PathText | None = None
    """A file with a label column, and one for each field that the judge is shown."""
    run: PathText | None = None
    """Judge this run's training episodes, in place of scripted ones."""
    episodes: int = Field(200, ge=1)
    """At most so many, and without a run one for each task."""

    @model_validator(mode="after")
    def _has_one_truth(self) -> Self:
        if self.labels and (self.against or self.run):
            raise ValueError("labels bring their own cases, and go with neither against nor run")
        return self
