"""What a run tells whoever is watching. This base is silent; mtrl/runs/watch.py draws it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtrl.types import Episode


class Progress:
    def started(self, run: Path) -> None:
        """The run's folder is written, and can be resumed from now on."""

    @contextmanager
    def bar(
        self, title: str, total: int, done: int = 0, at_once: int = 1
    ) -> Iterator[Callable[..., None]]:
        """Yield a function to call as units of work end; `at_once` of them run together."""
        yield lambda units=1: None

    def tell(self, text: str) -> None:
        """A line for the user, such as what to expect of the run."""

    def step(self, metrics: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        """A training step has ended."""
