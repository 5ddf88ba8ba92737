"""Scoring an episode in which the user's code raised. Making it raise must never pay."""

from collections.abc import Sequence

from mtrl.rollouts.played import Rollout
from mtrl.types import AGENT, ENVIRONMENT, Episode


def put_crashes_last(group: Sequence[Rollout]) -> None:
    """A crash gets its group's lowest outcome, and gains nothing by the costs that it avoided."""
    scored = [played for played in group if not played.episodes[0].failure]
    records = [
        (episode, earlier, played.scores_lowest)
        for played in scored
        for episode, earlier in zip(played.episodes, played.earned_before, strict=True)
    ]
    for episode, earlier, scores_lowest in records:
        if scores_lowest:
            peers = [record for record in records if record[0].role == episode.role]
            lowest = min((own for own, _, _ in peers), key=lambda own: own.outcome_reward)
            episode.outcome = dict(lowest.outcome)
            totals = (before + own.reward for own, before, is_low in peers if not is_low)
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
