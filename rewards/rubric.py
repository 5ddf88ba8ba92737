"""A rubric: named, weighted parts, each scored per turn or on the outcome."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.settings import Settings, import_callable
from mtrl.types import Transcript

ImportPath = Annotated[str, Field(pattern=r"^\w[\w.]*:\w+$")]
Per = Literal["turn", "outcome"]


class Part(Settings):
    score: ImportPath
    per: Per
    weight: float = 1.0


class Rubric:
    def __init__(self, parts: Mapping[str, Mapping[str, Any]], weights: Mapping[str, float]):
        for name in weights:
            if name not in parts:
                raise UsageError(f"weights: {unknown('rubric part', name, parts)}")
        self.parts = {
            name: Part.parse(
                {**part, "weight": weights[name]} if name in weights else part,
                f"rubric part {name!r}",
            )
            for name, part in parts.items()
        }
        self._scorers = {name: import_callable(part.score) for name, part in self.parts.items()}

    def score(self, transcript: Transcript, per: Per) -> dict[str, float]:
        """The weighted value of each part of one kind."""
        return {
            name: self._weighted(name, transcript)
            for name, part in self.parts.items()
            if part.per == per
        }

    def _weighted(self, name: str, transcript: Transcript) -> float:
        try:
            value = float(self._scorers[name](transcript))
        except Exception as error:
            raise EnvFailure(f"rubric part {name!r} failed: {error!r}") from error
        if not math.isfinite(value):
            raise EnvFailure(f"rubric part {name!r} returned {value}")
        return self.parts[name].weight * value + 0.0  # adding 0.0 turns -0.0 into 0.0
