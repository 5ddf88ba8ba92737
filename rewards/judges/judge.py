"""Judges, which score a turn or an outcome by questions, and rankers, which compare episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from math import prod
from statistics import fmean
from typing import Self

from pydantic import Field, model_validator

from mtrl.config.base import PathText
from mtrl.errors import SetupError, UsageError
from mtrl.rewards.judges.backend import Answer, BackendSettings, Prompt
from mtrl.rewards.judges.client import client_for
from mtrl.rewards.judges.questions import MAY_BE_EMPTY, Case, Question, case_of, question_set
from mtrl.types import Transcript, Usage

_COMBINE: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "product": prod, "min": min}
_Plan = dict[Question, list[Prompt]]
_OPPONENTS = 2


class JudgeSettings(BackendSettings):
    questions: PathText | tuple[Question, ...] | None = None
    """A shipped set's name, a YAML file, or a list."""
    constitution: PathText | tuple[Question, ...] | None = None
    """A shipped set's name, a YAML file, or a list of principles."""
    rank: str | None = None
    """For ranking a group, a sentence that says what makes one episode better."""
    show_thinking: bool = False
    """Show the judge the policy's thinking too."""
    max_chars: int = Field(4000, ge=100)
    """The most characters of each field shown. The middle of a longer one is left out."""

    @model_validator(mode="after")
    def _asks_in_one_way(self) -> Self:
        if sum(bool(way) for way in (self.questions, self.constitution, self.rank)) != 1:
            raise ValueError("a judge takes exactly one of questions, constitution and rank")
        return self


@dataclass(frozen=True)
class Judgement:
    score: float | None
    """From 0 to 1. None if it is missing, and then `problem` says why."""
    verdicts: dict[str, float] = field(default_factory=dict)
    problem: str = ""
    usage: Usage = field(default_factory=Usage)
    """The cost of the calls that this case was the first to need."""
    characters: int = 0
    """How many characters the model was shown."""


class BaseJudge:
    """What judges and rankers share: a model, and putting a batch of cases to it."""

    def __init__(self, settings: JudgeSettings, default_model: str | None = None):
        self._settings, self.model, self.usage = settings, settings.model or default_model, Usage()
        if not self.model:
            raise UsageError("this judge has no default model: give it one, as in model: NAME")
        backend = settings.model_dump(include=set(BackendSettings.model_fields))
        self.client = client_for(BackendSettings(**backend | {"model": self.model}))
        self.is_capped = settings.is_capped

    def case(self, transcript: Transcript) -> Case:
        return case_of(transcript, self._settings.show_thinking)

    def _ask(self, asked: list[list[Prompt]]) -> tuple[dict[Prompt, Answer], list[Usage]]:
        """Given each case's prompts, it returns the answers and each case's share of the cost."""
        answers = self.client.answer([prompt for prompts in asked for prompt in prompts])
        uncounted = {prompt: answer.usage for prompt, answer in answers.items()}
        usages = [sum((uncounted.pop(p, Usage()) for p in prompts), Usage()) for prompts in asked]
        self.usage = sum(usages, self.usage)
        return answers, usages

    def _clipped(self, text: str) -> str:
        half = self._settings.max_chars // 2
        return text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"


class Judge(BaseJudge):
    def __init__(self, settings: JudgeSettings):
        source = settings.questions or settings.constitution or ()
        self._set = question_set(source, as_principles=bool(settings.constitution))
        super().__init__(settings, self._set.model)

    def score(self, cases: Sequence[Case]) -> list[Judgement]:
        plans = [self._plan(case) for case in cases]
        answers, usages = self._ask([list(chain(*plan.values())) for plan in plans])
        return [self._judgement(*case, answers) for case in zip(plans, usages, strict=True)]

    @property
    def needed_fields(self) -> set[str]:
        return {name for q in self._asked for name in self._fields_of(q)} - set(MAY_BE_EMPTY)

    def _judgement(self, plan: _Plan, usage: Usage, answers: dict[Prompt, Answer]) -> Judgement:
        """A question about several passages gets its best answer, and one about nothing gets 0."""
        prompts = list(chain(*plan.values()))
        if failed := [answers[p].problem for p in prompts if answers[p].yes is None]:
            return Judgement(None, problem=failed[0], usage=usage)
        yes = {q: max((answers[p].yes or 0 for p in plan[q]), default=0.0) for q in plan}
        met = {question: _met(question, yes) for question in self._questions if question in plan}
        verdicts = {q.name or q.ask: value for q, value in met.items() if plan[q]}
        score = _COMBINE[self._set.combine](list(met.values()))
        return Judgement(score, verdicts, "", usage, sum(p.characters for p in prompts))

    @property
    def _questions(self) -> list[Question]:
        pairs_only = self.client.backend.takes_pairs
        usable = [q for q in self._set.questions if not pairs_only or _has_pairs(q)]
        if not usable:
            raise SetupError(f"{self.model} is a classifier, so a question needs text and claim")
        return usable

    @property
    def _asked(self) -> list[Question]:
        return [asked for q in self._questions for asked in (q, q.when, q.unless) if asked]

    def _plan(self, case: Case) -> _Plan:
        """Where one question's 0 settles the score, none is asked."""
        plan = {question: self._prompts(question, case) for question in self._asked}
        empty = [q for q in self._questions if not (plan[q] or q.when or q.unless)]
        return {empty[0]: []} if empty and self._set.combine != "mean" else plan

    def _fields_of(self, question: Question) -> list[str]:
        as_pair = self.client.backend.takes_pairs
        return list(dict.fromkeys(question.fields_of_pair if as_pair else question.show))

    def _prompts(self, question: Question, case: Case) -> list[Prompt]:
        names = self._fields_of(question)
        values = (case.get(name) or ("",) * (name in MAY_BE_EMPTY) for name in names)
        prompts = []
        for chosen in product(*values):
            data = dict(zip(names, map(self._clipped, chosen), strict=True))
            if self.client.backend.takes_pairs:
                text, claim = ((t or "").format(**data) for t in (question.text, question.claim))
                prompts.append(Prompt("", (), (text.strip(), claim.strip())))
            else:
                prompts.append(Prompt(question.ask, tuple(data.items())))
        return prompts


def _has_pairs(question: Question) -> bool:
    return all(q.claim is not None for q in (question, question.when, question.unless) if q)


def _met(question: Question, yes: dict[Question, float]) -> float:
    applies = yes[question.when] if question.when else 1.0
    applies = 1 - yes[question.unless] if question.unless else applies
    return 1 - applies * (1 - yes[question]) if applies < 1 else yes[question]


class Ranker(BaseJudge):
    def rank(self, groups: Sequence[Sequence[Case]]) -> list[Judgement]:
        """A case's mean chance of beating its neighbours in a ring, so shuffle each group first.

        It stands first as often as second, which cancels a judge's liking for either place.
        """
        if self.client.backend.takes_pairs:
            raise SetupError(f"ranking needs a language model, and {self.model} is a classifier")
        comparisons = [self._comparisons(group, n) for group in groups for n in range(len(group))]
        answers, usages = self._ask([[prompt for prompt, _ in case] for case in comparisons])
        judgements = []
        for case, usage in zip(comparisons, usages, strict=True):
            chances = [(answers[prompt].yes, is_first) for prompt, is_first in case]
            wins = [yes if is_first else 1 - yes for yes, is_first in chances if yes is not None]
            problem = "" if wins else answers[case[0][0]].problem
            judgements.append(Judgement(fmean(wins) if wins else None, {}, problem, usage))
        return judgements

    def _comparisons(self, group: Sequence[Case], index: int) -> list[tuple[Prompt, bool]]:
        """The prompts about the case at `index`, each with whether that case stands first in it."""
        size = len(group)
        return [
            (self._comparison(group[a], group[b]), a == index)
            for gap in range(1, min(_OPPONENTS, size - 1) + 1)
            for a, b in ((index, (index + gap) % size), ((index - gap) % size, index))
        ]

    def _comparison(self, a: Case, b: Case) -> Prompt:
        shown = {"question": a["question"], "A": a["conversation"], "B": b["conversation"]}
        data = tuple((name, self._clipped("".join(text))) for name, text in shown.items())
        return Prompt(f"{self._settings.rank} By that measure, is A better than B?", data)
