"""Held-out scores."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mtrl.config import ModelConfig
from mtrl.progress import Progress
from mtrl.rollouts.batch import Rollouts
from mtrl.stats import bootstrap_interval, wilson_interval
from mtrl.trainers.arena import Arena, Request
from mtrl.trainers.batch_metrics import by_name, judge_usage, leading, measures
from mtrl.trainers.seeds import Stream
from mtrl.trainers.task_order import Order
from mtrl.types import Episode

Scores = dict[str, Any]


def play_sample(
    config: ModelConfig,
    arena: Arena,
    rollouts: Rollouts,
    count: int,
    temperature: float,
    progress: Progress,
    title: str,
    name: str = "score",
) -> list[Episode]:
    """One episode of each of `count` tasks: each kind in proportion, the same for every seed."""
    kinds = [task.kind for task in rollouts.env.tasks]
    tasks = Order(kinds, [Stream.EVALUATION]).take(0, min(count, len(kinds)))
    with progress.bar(title, len(tasks), at_once=config.parallel_episodes) as advance:
        seed = [config.seed, Stream.EVALUATION]
        return arena.play(
            Request(rollouts, tasks, 1, seed, temperature, on_finished=advance, name=name)
        )


def scores_of(episodes: Sequence[Episode]) -> Scores:
    """The mean of each measure, with its 95% interval. Failed episodes are only counted."""
    games = leading(episodes)
    scored = [episode for episode in games if not episode.failure]
    columns = by_name(map(measures, scored))
    by_kind = by_name({episode.kind: float(episode.success)} for episode in scored if episode.kind)
    return {
        **{name: fmean(values) for name, values in columns.items()},
        **judge_usage(episodes).figures(),
        "episodes": len(scored),
        "failed_episodes": len(games) - len(scored),
        **({"roles": _by_role(episodes)} if episodes[0].role else {}),
        "truncated": fmean(episode.ending != "terminated" for episode in scored),
        "endings": dict(Counter(episode.ending for episode in scored)),
        "success_by_kind": {kind: fmean(by_kind[kind]) for kind in sorted(by_kind)},
        "intervals": {name: _interval(name, values) for name, values in columns.items()},
    }


def paired_gain(before: Sequence[bool | None], after: Sequence[bool | None]) -> Scores | None:
    """The change in success over the tasks that were scored both times."""
    pairs = zip(before, after, strict=True)
    changes = [float(b - a) for a, b in pairs if a is not None and b is not None]
    if not changes:
        return None
    interval = list(bootstrap_interval(changes))
    return {"success": fmean(changes), "interval": interval, "tasks": len(changes)}


def _by_role(episodes: Sequence[Episode]) -> Scores:
    scores = {}
    for role in dict.fromkeys(episode.role for episode in episodes if not episode.failure):
        columns = by_name(measures(e) for e in episodes if e.role == role and not e.failure)
        scores[role] = {name: fmean(columns[name]) for name in ("reward", "turns", "tokens")}
    return scores


def _interval(name: str, values: list[float]) -> list[float]:
    if set(values) <= {0, 1} and name not in ("reward", "turns", "tokens", "thinking_tokens"):
        return list(wilson_interval(sum(values), len(values)))
    return list(bootstrap_interval(values))
