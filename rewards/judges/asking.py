"""What judges and rankers share: a model, and putting a batch of cases to it."""

from dataclasses import dataclass, field

from mtrl.errors import UsageError
from mtrl.rewards.judges.bench import bench_for
from mtrl.rewards.judges.cases import Case, case_of
from mtrl.rewards.judges.prompts import Answer, Prompt
from mtrl.rewards.judges.settings import BackendSettings, JudgeSettings
from mtrl.types import Transcript, Usage


@dataclass(frozen=True)
class Judgement:
    score: float | None
    """From 0 to 1. None if it is missing, and then `problem` says why."""
    verdicts: dict[str, float] = field(default_factory=dict)
    problem: str = ""
    usage: Usage = field(default_factory=Usage)
    """Of the calls that this case was the first to need."""
    characters: int = 0
    """That the model was shown."""


class Asking:
    def __init__(self, settings: JudgeSettings, usual_model: str | None = None):
        self._settings, self.model, self.usage = settings, settings.model or usual_model, Usage()
        if not self.model:
            raise UsageError("this judge has no default model: give it one, as in model: NAME")
        own = settings.model_dump(include=set(BackendSettings.model_fields))
        self.bench = bench_for(BackendSettings(**own | {"model": self.model}))

    def case(self, transcript: Transcript) -> Case:
        return case_of(transcript, self._settings.show_thinking)

    def _ask(self, asked: list[list[Prompt]]) -> tuple[dict[Prompt, Answer], list[Usage]]:
        """Each case's prompts. With the answers comes each case's share of their cost."""
        answers = self.bench.answer([prompt for prompts in asked for prompt in prompts])
        unpaid = {prompt: answer.usage for prompt, answer in answers.items()}
        shares = [sum((unpaid.pop(p) for p in own if p in unpaid), Usage()) for own in asked]
        self.usage = sum(shares, self.usage)
        return answers, shares

    def _clipped(self, text: str) -> str:
        half = self._settings.max_chars // 2
        return text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"
