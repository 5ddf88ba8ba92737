"""Scoring the episodes of a group by comparing them."""

from collections.abc import Sequence
from statistics import fmean

from mtrl.errors import SetupError
from mtrl.rewards.judges.asking import Asking, Judgement
from mtrl.rewards.judges.cases import Case
from mtrl.rewards.judges.prompts import Prompt

_RIVALS = 2


class Ranker(Asking):
    def rank(self, groups: Sequence[Sequence[Case]]) -> list[Judgement]:
        """A case's mean chance of beating its neighbours in a ring, so shuffle each group first.

        It stands first as often as second, which cancels a judge's liking for either place.
        """
        if self.bench.backend.takes_pairs:
            raise SetupError(f"ranking needs a language model, and {self.model} is a classifier")
        duels = [self._duels(group, own) for group in groups for own in range(len(group))]
        answers, shares = self._ask([[prompt for prompt, _ in own] for own in duels])
        judgements = []
        for own, usage in zip(duels, shares, strict=True):
            chances = [(answers[prompt].yes, is_first) for prompt, is_first in own]
            wins = [yes if is_first else 1 - yes for yes, is_first in chances if yes is not None]
            problem = "" if wins else answers[own[0][0]].problem
            judgements.append(Judgement(fmean(wins) if wins else None, {}, problem, usage))
        return judgements

    def _duels(self, group: Sequence[Case], own: int) -> list[tuple[Prompt, bool]]:
        """Each with whether that case stands first in it."""
        size = len(group)
        return [
            (self._duel(group[a], group[b]), a == own)
            for gap in range(1, min(_RIVALS, size - 1) + 1)
            for a, b in ((own, (own + gap) % size), ((own - gap) % size, own))
        ]

    def _duel(self, a: Case, b: Case) -> Prompt:
        shown = {"question": a["question"], "A": a["conversation"], "B": b["conversation"]}
        data = tuple((name, self._clipped("".join(text))) for name, text in shown.items())
        return Prompt(f"{self._settings.rank} By that measure, is A better than B?", data)
