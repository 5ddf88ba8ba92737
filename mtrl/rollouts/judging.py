"""The rewards that are settled once a whole batch is played: judges', and those of crashes.

Judges are then asked as few times as they can be, and no timing changes a score. An episode in
which the user's code raised is compared with the others, so that making it raise never pays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from mtrl.rewards.judges.judge import Judgement
from mtrl.rewards.rubric import Rubric
from mtrl.runtime.launcher import ALONE, Ranks
from mtrl.types import AGENT, ENVIRONMENT, Episode, Step, Task, Transcript, Turn

_EPISODES, _STEPS = TypeAdapter(list[Episode]), TypeAdapter(tuple[Step, ...])


@dataclass
class Rollout:
    """An episode, or one segment of it, with a record for each role."""

    transcript: Transcript
    seed: np.random.SeedSequence
    episodes: list[Episode] = field(default_factory=list)
    steps: list[list[int | None]] = field(default_factory=list)
    """For each turn of each record, the number of the transcript's steps up to it."""
    earned_before: list[float] = field(default_factory=list)
    """For each record, the rewards of its earlier segments."""
    scores_lowest: bool = False
    """Its agent or its environment crashed on what the model wrote."""

    @property
    def has_ended(self) -> bool:
        return self.episodes[0].ending != "segment"

    def as_json(self, for_judges: bool) -> dict[str, Any]:
        """As its journal keeps it once it has ended."""
        steps = self.transcript.steps if for_judges else ()
        return {
            "transcript": _STEPS.dump_python(steps, warnings=False),
            "episodes": _EPISODES.dump_python(self.episodes, warnings=False),
            **{name: getattr(self, name) for name in ("steps", "earned_before", "scores_lowest")},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], task: Task, seed: np.random.SeedSequence) -> Self:
        transcript = Transcript(task, _STEPS.validate_python(stored["transcript"]))
        episodes = _EPISODES.validate_python(stored["episodes"])
        rest = stored["steps"], stored["earned_before"], stored["scores_lowest"]
        return cls(transcript, seed, episodes, *rest)


_Place = tuple[Rollout, Turn | None]
"""A turn, or with None the outcome, which every role gets."""


def ask_the_judges(rubric: Rubric, batch: Sequence[Rollout], ranks: Ranks) -> None:
    """An episode with a missing judgement is left unscored. Every rank calls it."""
    for name in filter(rubric.weight, (*rubric.judges, *rubric.rankers)):
        scored = [rollout for rollout in batch if not rollout.episodes[0].failure]
        ask = _rank if name in rubric.rankers else _score
        for (rollout, turn), judgement in zip(*ask(rubric, name, scored, ranks), strict=True):
            rollout.episodes[0].judging += judgement.usage
            for episode in rollout.episodes:
                rewards = turn.rewards if turn else episode.outcome
                if judgement.score is None:
                    rewards.pop(name, None)
                    episode.ending = "failed"
                    episode.failure = f"reward function {name!r} is missing: {judgement.problem}"
                else:
                    rewards[name] = rubric.weighted(name, judgement.score)
                    (turn or episode).verdicts[name] = judgement.verdicts


def put_crashes_last(group: Sequence[Rollout]) -> None:
    """A crash gets its group's lowest outcome, and gains nothing by the costs that it avoided."""
    scored = [rollout for rollout in group if not rollout.episodes[0].failure]
    records = [
        (episode, earlier, rollout.scores_lowest)
        for rollout in scored
        for episode, earlier in zip(rollout.episodes, rollout.earned_before, strict=True)
    ]
    for episode, earlier, scores_lowest in records:
        if scores_lowest:
            peers = [record for record in records if record[0].role == episode.role]
            lowest = min((peer for peer, _, _ in peers), key=lambda peer: peer.outcome_reward)
            episode.outcome = dict(lowest.outcome)
            totals = (before + peer.reward for peer, before, is_low in peers if not is_low)
            if (gap := min(totals, default=float("inf")) - earlier - episode.reward) < -1e-9:
                episode.outcome["crash"] = episode.outcome.get("crash", 0.0) + gap


def lower_rewards_that_raised(batch: Sequence[Episode]) -> None:
    """Each gets the lowest value that its function gave in the batch, and at most 0."""
    raised = {(e.env, name) for e in batch for name in e.errors.keys() - {AGENT, ENVIRONMENT}}
    for env, name in raised:
        episodes = [episode for episode in batch if episode.env == env]
        places = [(e.outcome, name in e.errors) for e in episodes]
        places += ((turn.rewards, name in turn.raised) for e in episodes for turn in e.turns)
        lowest = min(0.0, *(rewards.get(name, 0.0) for rewards, _ in places))
        for rewards, has_raised in places:
            if has_raised and name in rewards:
                rewards[name] = lowest


def _score(
    rubric: Rubric, name: str, batch: Sequence[Rollout], ranks: Ranks
) -> tuple[list[_Place], list[Judgement]]:
    judge, places, cases = rubric.judges[name], list[_Place](), []
    for rollout in batch:
        whole = rollout.transcript
        if rubric.parts[name].per == "turn":
            for episode, steps in zip(rollout.episodes, rollout.steps, strict=True):
                for turn, count in zip(episode.turns, steps, strict=True):
                    if count:
                        places.append((rollout, turn))
                        cases.append(judge.case(replace(whole, steps=whole.steps[:count])))
        elif rollout.has_ended:
            places.append((rollout, None))
            cases.append(judge.case(whole))
    return places, _on_the_first_rank(judge.score, cases, ranks if judge.is_capped else ALONE)


def _rank(
    rubric: Rubric, name: str, batch: Sequence[Rollout], ranks: Ranks
) -> tuple[list[_Place], list[Judgement]]:
    """A lone episode has no rank, and needs none: it has no advantage either."""
    judge, ended = rubric.rankers[name], (rollout for rollout in batch if rollout.has_ended)
    groups = [list(group) for _, group in groupby(ended, lambda rollout: rollout.episodes[0].group)]
    groups = [sorted(group, key=_seeded_lot) for group in groups if len(group) > 1]
    cases = [[judge.case(rollout.transcript) for rollout in group] for group in groups]
    judgements = _on_the_first_rank(judge.rank, cases, ranks if judge.is_capped else ALONE)
    return [(rollout, None) for group in groups for rollout in group], judgements


def _seeded_lot(rollout: Rollout) -> float:
    return np.random.default_rng(rollout.seed).random()


def _on_the_first_rank(
    ask: Callable[[list[Any]], list[Judgement]], cases: list[Any], ranks: Ranks
) -> list[Judgement]:
    """A judge counts its spending in one process, so a cap holds only if one process asks."""
    by_rank = ranks.gather(cases)
    return ranks.once(lambda: [ask(share) for share in by_rank])[ranks.number]
