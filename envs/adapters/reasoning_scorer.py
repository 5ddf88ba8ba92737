"""Scoring an answer as reasoning-gym does, though some of its scorers evaluate it as Python."""

import inspect
import re
from threading import Lock
from typing import Any

from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.envs.sandbox.pool import Session
from mtrl.errors import EnvFailure

_EVALUATES = re.compile(r"\b(eval|exec|parse_expr|sympify)\(\s*answer")
_ARITHMETIC = re.compile(r"(?!.*\.\s*[A-Za-z_])[\w\s+*/^%!.,()\[\]-]*", re.ASCII | re.DOTALL)
_LIST_OF_TEXTS = re.compile(r"""(?:[\s,\[\]]|'[\w ]*'|"[\w ]*")*""", re.ASCII)
_LONG_NAME = re.compile(r"\b[A-Za-z_]\w+")
_MATH_NAME = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[Aa]bs|pi|Rational")
_NONSENSE = "?"
_SETUP = "import reasoning_gym; dataset = reasoning_gym.create_dataset({!r}, **{!r})"


class Scorer:
    """Those that evaluate get only plain formulas and lists, and run in a sandbox.

    Such an answer can waste time and memory, and nothing else. So one sandbox serves them all,
    which spares each the seconds that importing reasoning-gym takes.
    """

    def __init__(self, dataset: Any, name: str, config: dict[str, Any], options: SandboxOptions):
        self._dataset, self._setup = dataset, _SETUP.format(name, config)
        self._session, self._lock, self._ready = Session(options), Lock(), False
        self.evaluates = bool(_EVALUATES.search(inspect.getsource(dataset.score_answer)))

    def score(self, answer: str, index: int) -> float:
        entry = self._dataset[index]
        if self.evaluates and answer != entry["answer"]:
            if _is_plain(answer):
                return self._in_the_sandbox(answer, index)
            answer = _NONSENSE
        try:
            return float(self._dataset.score_answer(answer, entry))
        except Exception:  # not every scorer expects whatever a model may write
            return 0.0

    def close(self) -> None:
        """It may still be used, and then starts another sandbox."""
        with self._lock:
            self._session.close()
            self._ready = False

    def _in_the_sandbox(self, answer: str, index: int) -> float:
        with self._lock:
            if not self._ready and (problem := self._session.run(self._setup).error):
                raise EnvFailure(f"reasoning-gym does not load in the sandbox: {problem}")
            self._ready = False
            run = self._session.run(f"float(dataset.score_answer({answer!r}, dataset[{index}]))")
            self._ready = not run.fatal
        return 0.0 if run.error else float(run.output.split()[-1])


def _is_plain(answer: str) -> bool:
    """Text and calls may not go together, since sympy's functions evaluate the text they get."""
    is_math = all(map(_MATH_NAME.fullmatch, _LONG_NAME.findall(answer)))
    return bool((is_math and _ARITHMETIC.fullmatch(answer)) or _LIST_OF_TEXTS.fullmatch(answer))
