"""A rubric's judges, asked about a whole batch once it is played.

So calls are as few and as batched as they can be, and no timing changes a score.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from mtrl.rewards.judges.judge import Judgement
from mtrl.rewards.rubric import Rubric
from mtrl.rollouts.played import Rollout
from mtrl.runtime.launcher import ALONE, Ranks
from mtrl.types import Turn

_Place = tuple[Rollout, Turn | None]
"""A turn, or with None the outcome, which every role gets."""


def ask_the_judges(rubric: Rubric, batch: Sequence[Rollout], ranks: Ranks) -> None:
    """An episode with a missing judgement is left unscored. Every rank calls it."""
    for name in filter(rubric.weight, (*rubric.judges, *rubric.rankers)):
        scored = [played for played in batch if not played.episodes[0].failure]
        ask = _rank if name in rubric.rankers else _score
        for (played, turn), judgement in zip(*ask(rubric, name, scored, ranks), strict=True):
            played.episodes[0].judging += judgement.usage
            for episode in played.episodes:
                rewards = turn.rewards if turn else episode.outcome
                if judgement.score is None:
                    rewards.pop(name, None)
                    episode.ending = "failed"
                    episode.failure = f"reward function {name!r} is missing: {judgement.problem}"
                else:
                    rewards[name] = rubric.weighted(name, judgement.score)
                    (turn or episode).verdicts[name] = judgement.verdicts


def _score(
    rubric: Rubric, name: str, batch: Sequence[Rollout], ranks: Ranks
) -> tuple[list[_Place], list[Judgement]]:
    judge, places, cases = rubric.judges[name], list[_Place](), []
    for played in batch:
        whole = played.transcript
        if rubric.parts[name].per == "turn":
            for episode, steps in zip(played.episodes, played.steps, strict=True):
                for turn, count in zip(episode.turns, steps, strict=True):
                    if count:
                        places.append((played, turn))
                        cases.append(judge.case(replace(whole, steps=whole.steps[:count])))
        elif played.has_ended:
            places.append((played, None))
            cases.append(judge.case(whole))
    return places, _on_the_first_rank(judge.score, cases, ranks if judge.is_capped else ALONE)


def _rank(
    rubric: Rubric, name: str, batch: Sequence[Rollout], ranks: Ranks
) -> tuple[list[_Place], list[Judgement]]:
    """A lone episode has no rank, and needs none: it has no advantage either."""
    judge, ended = rubric.rankers[name], (played for played in batch if played.has_ended)
    groups = [list(own) for _, own in groupby(ended, lambda played: played.episodes[0].group)]
    groups = [sorted(group, key=_seeded_lot) for group in groups if len(group) > 1]
    cases = [[judge.case(played.transcript) for played in group] for group in groups]
    judgements = _on_the_first_rank(judge.rank, cases, ranks if judge.is_capped else ALONE)
    return [(played, None) for group in groups for played in group], judgements


def _seeded_lot(played: Rollout) -> float:
    return np.random.default_rng(played.seed).random()


def _on_the_first_rank(
    ask: Callable[[list[Any]], list[Judgement]], cases: list[Any], ranks: Ranks
) -> list[Judgement]:
    """A judge counts its spending in one process, so a cap holds only if one process asks."""
    by_rank = ranks.gather(cases)
    return ranks.once(lambda: [ask(own) for own in by_rank])[ranks.number]
