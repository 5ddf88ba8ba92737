"""Trainers by name. They load on use, so that listing them imports no torch."""

from typing import Any, NamedTuple

from mtrl.errors import UsageError, unknown
from mtrl.settings import import_callable


class Entry(NamedTuple):
    path: str
    description: str


TRAINERS = {
    "mt-grpo": Entry(
        "mtrl.trainers.grpo:MTGRPO",
        "GRPO with an advantage for each turn, from its own reward and the outcome.",
    ),
    "sft": Entry(
        "mtrl.trainers.sft:SFT",
        "Imitate an environment's expert, a file of chats, or a run's best episodes.",
    ),
}


def trainer_class(name: str) -> Any:
    if name not in TRAINERS:
        raise UsageError(unknown("trainer", name, TRAINERS))
    return import_callable(TRAINERS[name].path)
