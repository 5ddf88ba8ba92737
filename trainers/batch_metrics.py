"""What a batch of episodes says about the health of a run."""

from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

from mtrl.trainers.credit.groups import scored_groups
from mtrl.types import Episode, Usage


def measures(episode: Episode) -> dict[str, float]:
    """The numbers that are averaged over episodes, in training and held-out scores alike."""
    return {
        **({} if episode.ending == "segment" else {"success": float(episode.success)}),
        **episode.metrics,
        "reward": episode.reward,
        "turns": len(episode.turns),
        "tokens": episode.metrics.get("tokens", episode.sampled_tokens),  # a server counts its own
    }


def leading(episodes: Sequence[Episode]) -> list[Episode]:
    """One record for each episode. In a game it is that of the role which begins."""
    return [episode for episode in episodes if episode.role == episodes[0].role]


def judge_usage(episodes: Iterable[Episode]) -> Usage:
    return sum((episode.judging for episode in episodes), Usage())


def by_name(rows: Iterable[dict[str, float]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def batch_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    scored = [episode for episode in episodes if not episode.failure]
    turns = [turn for episode in scored for turn in episode.turns if not turn.copied]
    groups = scored_groups(scored)
    distinct = {(e.group, *(tuple(turn.ids) for turn in e.turns)) for e in scored}
    return {
        **{name: fmean(values) for name, values in by_name(map(measures, scored)).items()},
        **judge_usage(episodes).figures(),
        "failed_episodes": len(episodes) - len(scored),
        "invalid_episodes": _mean(any(turn.invalid for turn in e.turns) for e in scored),
        "invalid_turns": _mean(turn.invalid for turn in turns),
        "truncated_turns": _mean(turn.stop == "token_limit" for turn in turns),
        "distinct_episodes": len(distinct) / len(scored),
        "reward_std": _mean(pstdev(episode.reward for episode in group) for group in groups),
        "groups_without_signal": _mean(
            not any(turn.advantage for episode in group for turn in episode.turns)
            for group in groups
        ),
        # The mean surprise of sampled tokens estimates entropy without bias, and costs nothing.
        "entropy": _mean(-logprob for turn in turns for logprob in turn.logprobs),
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
