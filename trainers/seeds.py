"""Names for the random streams of a run, which keep any two uses of its seed apart."""

from enum import IntEnum, auto


class Stream(IntEnum):
    DEMONSTRATIONS = auto()
    TASKS = auto()
    ROLLOUTS = auto()
    EVALUATION = auto()
    PARTNERS = auto()
