"""`mtrl/reasoning-gym`: a dataset of reasoning-gym, scored as it scores."""

import inspect
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from threading import Lock
from typing import Any

from pydantic import Field

from mtrl.chat.actions import answer_text
from mtrl.config.base import require_extra
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.envs.sandbox.pool import Session
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.types import Task

_EVALUATES = re.compile(r"\b(eval|exec|parse_expr|sympify)\(\s*answer")
_ARITHMETIC = re.compile(r"(?!.*\.\s*[A-Za-z_])[\w\s+*/^%!.,()\[\]-]*", re.ASCII | re.DOTALL)
_LIST_OF_TEXTS = re.compile(r"""(?:[\s,\[\]]|'[\w ]*'|"[\w ]*")*""", re.ASCII)
_LONG_NAME = re.compile(r"\b[A-Za-z_]\w+")
_MATH_NAME = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[Aa]bs|pi|Rational")
_NONSENSE = "?"
_SETUP = "import reasoning_gym; dataset = reasoning_gym.create_dataset({!r}, **{!r})"
_MAX_ANSWER_CHARS = 20_000


class DatasetScorer:
    """Some of reasoning-gym's scorers evaluate the answer as Python, and so run in a sandbox.

    They get only plain formulas and lists, which can waste time and memory, and nothing else. So
    one sandbox serves them all, which spares each the seconds that importing reasoning-gym takes.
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


class ReasoningOptions(SandboxOptions, GeneratedOptions):
    dataset: str = "chain_sum"
    """The name of a reasoning-gym dataset."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The dataset's own settings, with its size and seed."""
    max_seconds: float = Field(30, gt=0, le=3600)
    """The time limit of one call, which includes importing reasoning-gym."""


@lru_cache(maxsize=4)
def _dataset(
    name: str, config: str, sandbox: SandboxOptions
) -> tuple[DatasetScorer, tuple[Task, ...]]:
    require_extra("reasoning_gym", "mtrl/reasoning-gym")
    from reasoning_gym.factory import DATASETS, create_dataset

    if name not in DATASETS:
        raise UsageError(unknown("dataset", name, DATASETS))
    try:
        dataset = create_dataset(name, **json.loads(config))
    except (TypeError, ValueError, AssertionError, AttributeError) as error:
        raise UsageError(f"config: {error}") from None
    answers = ((e["question"], () if e["answer"] is None else (str(e["answer"]),)) for e in dataset)
    tasks = tuple(Task(str(n), *entry) for n, entry in enumerate(answers))
    return DatasetScorer(dataset, name, json.loads(config), sandbox), tasks


class ReasoningGym(ChatEnv):
    Options = ReasoningOptions
    options: ReasoningOptions
    stateless = True

    def load_tasks(self) -> Sequence[Task]:
        config = json.dumps({"size": 500, "seed": 0, **self.options.config})
        self._scorer, tasks = _dataset(self.options.dataset, config, self.options.of_the_sandbox())
        self.slow_tools = self._scorer.evaluates
        return tasks

    def own_score(self) -> float:
        answer = self.transcript.answer
        if not answer or len(answer) > _MAX_ANSWER_CHARS:
            return 0.0
        return self._scorer.score(answer, int(self.transcript.task.id))

    def solved(self) -> bool:
        return self.transcript.score == 1

    def demonstrate(self) -> str:
        golds = self.transcript.task.answers
        return (
            self.with_thought("I can answer.", answer_text(golds[0]))
            if golds
            else super().demonstrate()
        )

    def close(self) -> None:
        super().close()
        self._scorer.close()
