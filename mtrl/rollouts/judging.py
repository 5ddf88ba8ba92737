"""A rubric's judges, asked about a whole batch once it is played.

So calls are as few and as batched as they can be, and no timing changes a score.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from mtrl.rewards.judges.judge import Judgement
from mtrl.rewards.rubric import Rubric
from mtrl.rollouts.player import Player
from mtrl.types import Episode, Turn

_Place = tuple[Episode, Turn | None]
"""A turn, or with None the outcome."""


def ask_the_judges(rubric: Rubric, players: Sequence[Player]) -> None:
    """An episode with a missing judgement is left unscored."""
    for name in (*rubric.judges, *rubric.rankers):
        if rubric.weight(name):
            scored = [player for player in players if not player.episode.failure]
            ask = _rank if name in rubric.rankers else _score
            for (episode, turn), judgement in zip(*ask(rubric, name, scored), strict=True):
                episode.judging += judgement.usage
                rewards = turn.rewards if turn else episode.outcome
                if judgement.score is None:
                    rewards.pop(name, None)
                    episode.ending = "failed"
                    episode.failure = f"rubric part {name!r} is missing: {judgement.problem}"
                else:
                    rewards[name] = rubric.weighted(name, judgement.score)
                    (turn or episode).verdicts[name] = judgement.verdicts


def _score(
    rubric: Rubric, name: str, players: Sequence[Player]
) -> tuple[list[_Place], list[Judgement]]:
    judge, places, cases = rubric.judges[name], list[_Place](), []
    for whole, voice in ((p.transcript, voice) for p in players for voice in p.voices.values()):
        episode = voice.episode
        if rubric.parts[name].per == "turn":
            for turn, count in zip(episode.turns, voice.steps, strict=True):
                if count:
                    places.append((episode, turn))
                    cases.append(judge.case(replace(whole, steps=whole.steps[:count])))
        elif episode.ending != "segment":
            places.append((episode, None))
            cases.append(judge.case(whole))
    return places, judge.score(cases)


def _rank(
    rubric: Rubric, name: str, players: Sequence[Player]
) -> tuple[list[_Place], list[Judgement]]:
    """A lone episode has no rank, and needs none: it has no advantage either."""
    judge = rubric.rankers[name]
    ended = (player for player in players if not player.paused)
    groups = [list(own) for _, own in groupby(ended, lambda player: player.episode.group)]
    groups = [sorted(group, key=Player.draw_a_lot) for group in groups if len(group) > 1]
    cases = [[judge.case(player.transcript) for player in group] for group in groups]
    return [(player.episode, None) for group in groups for player in group], judge.rank(cases)
