"""Rubric parts and the checkers behind them. A part maps a `Transcript` to a float."""

from mtrl.rewards.answers import exact_match, f1, gives_answer, squad_exact_match, squad_f1
from mtrl.rewards.math.checker import math_equal
from mtrl.types import Transcript

__all__ = [
    "Transcript",
    "exact_match",
    "f1",
    "gives_answer",
    "math_equal",
    "squad_exact_match",
    "squad_f1",
]
