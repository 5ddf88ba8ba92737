"""Scoring a turn or an outcome by questions about it."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from statistics import fmean

from mtrl.errors import SetupError
from mtrl.rewards.judges.asking import Asking, Judgement
from mtrl.rewards.judges.cases import MAY_BE_EMPTY, Case
from mtrl.rewards.judges.prompts import Answer, Prompt
from mtrl.rewards.judges.questions import Question, question_set
from mtrl.rewards.judges.settings import JudgeSettings
from mtrl.types import Usage

_COMBINE: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "product": prod, "min": min}
_Plan = dict[Question, list[Prompt]]


class Judge(Asking):
    def __init__(self, settings: JudgeSettings):
        source = settings.questions or settings.constitution or ()
        self._set = question_set(source, as_principles=bool(settings.constitution))
        super().__init__(settings, self._set.model)

    def score(self, cases: Sequence[Case]) -> list[Judgement]:
        plans = [self._plan(case) for case in cases]
        answers, shares = self._ask([[p for own in plan.values() for p in own] for plan in plans])
        return [self._judgement(*own, answers) for own in zip(plans, shares, strict=True)]

    @property
    def needed_fields(self) -> set[str]:
        return {name for q in self._asked for name in self._fields_of(q)} - set(MAY_BE_EMPTY)

    def _judgement(self, plan: _Plan, usage: Usage, answers: dict[Prompt, Answer]) -> Judgement:
        """A question about several passages gets its best answer, and one about nothing gets 0."""
        prompts = [prompt for own in plan.values() for prompt in own]
        if failed := [answers[p].problem for p in prompts if answers[p].yes is None]:
            return Judgement(None, problem=failed[0], usage=usage)
        yes = {q: max((answers[p].yes or 0 for p in own), default=0.0) for q, own in plan.items()}
        met = {question: _met(question, yes) for question in self._questions if question in plan}
        verdicts = {q.name or q.ask: value for q, value in met.items() if plan[q]}
        score = _COMBINE[self._set.combine](list(met.values()))
        return Judgement(score, verdicts, "", usage, sum(p.characters for p in prompts))

    @property
    def _questions(self) -> list[Question]:
        pairs_only = self.bench.backend.takes_pairs
        usable = [q for q in self._set.questions if not pairs_only or _has_pairs(q)]
        if not usable:
            raise SetupError(f"{self.model} is a classifier, so a question needs text and claim")
        return usable

    @property
    def _asked(self) -> list[Question]:
        return [own for q in self._questions for own in (q, q.when, q.unless) if own]

    def _plan(self, case: Case) -> _Plan:
        """Where one question's 0 settles the score, none is asked."""
        plan = {question: self._prompts(question, case) for question in self._asked}
        empty = [q for q in self._questions if not (plan[q] or q.when or q.unless)]
        return {empty[0]: []} if empty and self._set.combine != "mean" else plan

    def _fields_of(self, question: Question) -> list[str]:
        as_pair = self.bench.backend.takes_pairs
        return list(dict.fromkeys(question.fields_of_pair if as_pair else question.show))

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


def _has_pairs(question: Question) -> bool:
    return all(own.claim is not None for own in (question, question.when, question.unless) if own)


def _met(question: Question, yes: dict[Question, float]) -> float:
    applies = yes[question.when] if question.when else 1.0
    applies = 1 - yes[question.unless] if question.unless else applies
    return 1 - applies * (1 - yes[question]) if applies < 1 else yes[question]
