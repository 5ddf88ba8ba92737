"""From cases to scores: by questions about each, or by comparing those of a group."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from statistics import fmean

from mtrl.errors import SetupError, UsageError
from mtrl.rewards.judges.bench import bench_for
from mtrl.rewards.judges.cases import MAY_BE_EMPTY, Case, case_of
from mtrl.rewards.judges.prompts import Answer, Prompt
from mtrl.rewards.judges.questions import Question, question_set
from mtrl.rewards.judges.settings import BackendSettings, JudgeSettings
from mtrl.types import Transcript, Usage

_COMBINE = {"mean": fmean, "product": prod, "min": min}
_RIVALS = 2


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


class Judge:
    def __init__(self, settings: JudgeSettings):
        self._settings, self.usage = settings, Usage()
        source = settings.questions or settings.constitution
        self._set = question_set(source, bool(settings.constitution)) if source else None
        self.model = settings.model or (self._set.model if self._set else None)
        if not self.model:
            raise UsageError("this judge has no default model: give it one, as in model: NAME")
        own = settings.model_dump(include=set(BackendSettings.model_fields))
        self.bench = bench_for(BackendSettings(**own | {"model": self.model}))

    def case(self, transcript: Transcript) -> Case:
        return case_of(transcript, self._settings.show_thinking)

    def score(self, cases: Sequence[Case]) -> list[Judgement]:
        """A question about several passages gets its best answer, and one about nothing gets 0."""
        plans = [self._plan(case) for case in cases]
        asked = [[p for prompts in plan.values() for p in prompts] for plan in plans]
        answers = self._answers(asked)
        judgements = []
        for plan, prompts, usage in zip(plans, asked, _shares(asked, answers), strict=True):
            if failed := [answers[p].problem for p in prompts if answers[p].yes is None]:
                judgements.append(Judgement(None, problem=failed[0], usage=usage))
                continue
            yes = {
                q: max((answers[p].yes or 0 for p in own), default=0.0) for q, own in plan.items()
            }
            met = {
                question: _met(question, yes) for question in self._questions if question in plan
            }
            verdicts = {q.name or q.ask: value for q, value in met.items() if plan[q]}
            assert self._set is not None
            score = _COMBINE[self._set.combine](list(met.values()))  # type: ignore[operator]
            judgements.append(
                Judgement(score, verdicts, "", usage, sum(p.characters for p in prompts))
            )
        return judgements

    def rank(self, groups: Sequence[Sequence[Case]]) -> list[Judgement]:
        """A case's mean chance of beating its neighbours in a ring, so shuffle each group first.

        It stands first as often as second, which cancels a judge's liking for either place.
        """
        if self.bench.backend.takes_pairs:
            raise SetupError(f"ranking needs a language model, and {self.model} is a classifier")
        duels = [
            [
                (self._duel(group[a], group[b]), a == own)
                for gap in range(1, min(_RIVALS, len(group) - 1) + 1)
                for a, b in ((own, (own + gap) % len(group)), ((own - gap) % len(group), own))
            ]
            for group in groups
            for own in range(len(group))
        ]
        asked = [[prompt for prompt, _ in own] for own in duels]
        answers = self._answers(asked)
        judgements = []
        for own, usage in zip(duels, _shares(asked, answers), strict=True):
            chances = [(answers[prompt].yes, is_first) for prompt, is_first in own]
            wins = [yes if is_first else 1 - yes for yes, is_first in chances if yes is not None]
            problem = "" if wins else answers[own[0][0]].problem
            judgements.append(Judgement(fmean(wins) if wins else None, {}, problem, usage))
        return judgements

    @property
    def needed_fields(self) -> set[str]:
        return {name for q in self._asked for name in self._fields_of(q)} - set(MAY_BE_EMPTY)

    def _answers(self, asked: list[list[Prompt]]) -> dict[Prompt, Answer]:
        answers = self.bench.answer([prompt for prompts in asked for prompt in prompts])
        self.usage = sum((answer.usage for answer in answers.values()), self.usage)
        return answers

    def _fields_of(self, question: Question) -> list[str]:
        as_pair = self.bench.backend.takes_pairs
        return list(dict.fromkeys(question.fields_of_pair if as_pair else question.show))

    @property
    def _asked(self) -> list[Question]:
        return [own for q in self._questions for own in (q, q.when, q.unless) if own]

    @property
    def _questions(self) -> list[Question]:
        assert self._set is not None
        pairs_only = self.bench.backend.takes_pairs
        usable = [q for q in self._set.questions if not pairs_only or _has_pairs(q)]
        if not usable:
            raise SetupError(f"{self.model} is a classifier, so a question needs text and claim")
        return usable

    def _plan(self, case: Case) -> dict[Question, list[Prompt]]:
        plan = {question: self._prompts(question, case) for question in self._asked}
        assert self._set is not None
        empty = [q for q in self._questions if not (plan[q] or q.when or q.unless)]
        return {empty[0]: []} if empty and self._set.combine != "mean" else plan

    def _prompts(self, question: Question, case: Case) -> list[Prompt]:
        names = self._fields_of(question)
        values = (case.get(name) or ("",) * (name in MAY_BE_EMPTY) for name in names)
        prompts = []
        for chosen in product(*values):
            data = dict(zip(names, map(self._clipped, chosen), strict=True))
            if self.bench.backend.takes_pairs:
                text, claim = ((t or "").format(**data) for t in (question.text, question.claim))
                prompts.append(Prompt("", (), (text.strip(), claim.strip())))
            else:
                prompts.append(Prompt(question.ask, tuple(data.items())))
        return prompts

    def _duel(self, first: Case, second: Case) -> Prompt:
        shown = {
            "question": first["question"],
            "A": first["conversation"],
            "B": second["conversation"],
        }
        data = tuple((name, self._clipped("".join(text))) for name, text in shown.items())
        return Prompt(f"{self._settings.rank} By that measure, is A better than B?", data)

    def _clipped(self, text: str) -> str:
        half = self._settings.max_chars // 2
        return text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"


def _has_pairs(question: Question) -> bool:
    return all(own.claim is not None for own in (question, question.when, question.unless) if own)


def _met(question: Question, yes: dict[Question, float]) -> float:
    applies = yes[question.when] if question.when else 1.0
    applies = 1 - yes[question.unless] if question.unless else applies
    return 1 - applies * (1 - yes[question]) if applies < 1 else yes[question]


def _shares(asked: Iterable[list[Prompt]], answers: dict[Prompt, Answer]) -> list[Usage]:
    unpaid = {prompt: answer.usage for prompt, answer in answers.items()}
    return [sum((unpaid.pop(p) for p in prompts if p in unpaid), Usage()) for prompts in asked]
