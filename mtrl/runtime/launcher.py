"""The processes that `torchrun` or `accelerate launch` started, known before torch is imported."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. This class is for a single one."""

    number: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def share(self) -> slice:
        return slice(self.number, None, self.count)

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def once(self, action: Callable[[], _T]) -> _T:
        """Only the first rank acts. All get its result, or its error."""
        return action()


ALONE = Ranks()


def rank_count() -> int:
    """Some clusters set WORLD_SIZE for every process, and so it does not count alone."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    return int(os.environ["WORLD_SIZE"]) if launched else 1


def is_first_rank() -> bool:
    return rank_count() == 1 or int(os.environ["RANK"]) == 0


def asks_for_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
