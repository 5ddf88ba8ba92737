"""`mtrl/reasoning-gym`: a dataset of reasoning-gym, scored as it scores."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic import Field

from mtrl.actions import answer_text
from mtrl.envs.adapters.reasoning_scorer import Scorer
from mtrl.envs.chat_env import ChatEnv, ChatOptions
from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.errors import UsageError, unknown
from mtrl.settings import require_extra
from mtrl.types import Task

_MAX_ANSWER_CHARS = 20_000


class ReasoningOptions(SandboxOptions, ChatOptions):
    dataset: str = "chain_sum"
    config: dict[str, Any] = Field(default_factory=dict)
    """The dataset's own settings, with its size and seed."""
    max_seconds: float = Field(30, gt=0, le=3600)
    """Importing reasoning-gym in the sandbox takes a few."""


@lru_cache(maxsize=4)
def _dataset(name: str, config: str, sandbox: SandboxOptions) -> tuple[Scorer, tuple[Task, ...]]:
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
    return Scorer(dataset, name, json.loads(config), sandbox), tasks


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
            self._after_thinking("I can answer.", answer_text(golds[0]))
            if golds
            else super().demonstrate()
        )

    def close(self) -> None:
        self._scorer.close()
