"""`mtrl/reasoning-gym`: a dataset of reasoning-gym, scored as it scores."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic import Field

from mtrl.actions import answer_text
from mtrl.envs.chat_env import ChatEnv, ChatOptions
from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.envs.sandbox.pool import Session
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.settings import require_extra
from mtrl.types import Task

_MAX_ANSWER_CHARS = 20_000
_SETUP = """
import reasoning_gym
dataset = reasoning_gym.create_dataset({name!r}, **{config!r})
entry = dataset[{index}]
"""
# Some scorers evaluate the answer, which could then print a score of its own.
_INERT = re.compile(r"(?!.*\d[eE][+-]?\d{3})[A-Za-z\d\s.,:;?+=/-]*", re.S)  # it can call nothing
_REACHES_OUT = re.compile(
    r"__|\b(import|exec|eval|print|open|globals|locals|vars|getattr|entry)\s*[(\[]"
)


class ReasoningOptions(SandboxOptions, ChatOptions):
    dataset: str = "chain_sum"
    config: dict[str, Any] = Field(default_factory=dict)
    """The dataset's own settings, with its size and seed."""
    max_seconds: float = Field(30, gt=0, le=3600)
    """Importing reasoning-gym in the sandbox takes a few."""


@lru_cache(maxsize=4)
def _dataset(name: str, config: str) -> tuple[Any, tuple[Task, ...]]:
    require_extra("reasoning_gym", "mtrl/reasoning-gym")
    from reasoning_gym.factory import DATASETS, create_dataset

    if name not in DATASETS:
        raise UsageError(unknown("dataset", name, DATASETS))
    try:
        dataset = create_dataset(name, **json.loads(config))
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"config: {error}") from None
    answers = ((e["question"], () if e["answer"] is None else (str(e["answer"]),)) for e in dataset)
    return dataset, tuple(Task(str(n), *entry) for n, entry in enumerate(answers))


class ReasoningGym(ChatEnv):
    Options = ReasoningOptions
    options: ReasoningOptions
    stateless = True

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._session = Session(self.options)
        self.slow_tools = not self._compares_text

    def load_tasks(self) -> Sequence[Task]:
        self._config = {"size": 500, "seed": 0, **self.options.config}
        self._dataset, tasks = _dataset(self.options.dataset, json.dumps(self._config))
        return tasks

    def own_score(self) -> float:
        """Where the scorer might evaluate the answer, and that could do harm, it is sandboxed."""
        answer, index = self.transcript.answer, int(self.transcript.task.id)
        if not answer or len(answer) > _MAX_ANSWER_CHARS:
            return 0.0
        if (
            self._compares_text
            or _INERT.fullmatch(answer)
            or answer in self.transcript.task.answers
        ):
            return float(self._dataset.score_answer(answer, self._dataset[index]))
        return 0.0 if _REACHES_OUT.search(answer) else self._score_in_the_sandbox(answer, index)

    def solved(self) -> bool:
        return self.transcript.score == 1

    def demonstrate(self) -> str:
        golds = self.transcript.task.answers
        return (
            self._after_thinking("I can answer.", answer_text(golds[0]))
            if golds
            else super().demonstrate()
        )

    def close(self) -> None:
        self._session.close()

    @property
    def _compares_text(self) -> bool:
        return bool(type(self._dataset).score_answer.__module__ == "reasoning_gym.dataset")

    def _score_in_the_sandbox(self, answer: str, index: int) -> float:
        try:
            setup = _SETUP.format(name=self.options.dataset, config=self._config, index=index)
            if problem := self._session.run(setup).error:
                raise EnvFailure(f"reasoning-gym does not load in the sandbox: {problem}")
            run = self._session.run(f"print(); float(dataset.score_answer({answer!r}, entry))")
        finally:
            self._session.clear()
        score = re.fullmatch(r"[01]\.\d+", run.output.strip().rpartition("\n")[2])
        return min(1.0, float(score[0])) if score and not run.error else 0.0
