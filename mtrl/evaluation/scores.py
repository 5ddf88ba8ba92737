"""Held-out scores."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from mtrl.errors import EnvFailure
from mtrl.evaluation.stats import (
    bootstrap_interval,
    gain_interval,
    pass_at,
    sign_flip_test,
    wilson_interval,
)
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Order, Stream
from mtrl.runs.faults import faults_in, misleads
from mtrl.types import ENVIRONMENT, Episode, Task, Usage

Scores = dict[str, Any]
_NOT_RATES = ("reward", "turns", "tokens", "thinking_tokens", "tokens_read")


def measures(episode: Episode) -> dict[str, float]:
    """The numbers that are averaged over episodes, in training and held-out scores alike."""
    return {
        **({} if episode.ending == "segment" else {"success": float(episode.success)}),
        **episode.metrics,
        "reward": episode.reward,
        "turns": len(episode.turns),
        "tokens": episode.metrics.get("tokens", episode.sampled_tokens),  # a chat API reports it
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


def held_out_tasks(tasks: Sequence[Task], count: int, but_for: Collection[int] = ()) -> list[int]:
    """Each kind of task is taken in proportion, and the choice is the same for every seed."""
    order = Order([task.kind for task in tasks], [Stream.EVALUATION])
    taken = order.take(0, min(count + len(but_for), len(tasks)))
    return [number for number in taken if number not in but_for][:count]


def held_out_in(envs: EnvPool, count: int, but_for: Collection[int] = ()) -> list[int]:
    """`count` tasks of each environment. They are interleaved, since scoring may stop early."""
    by_member = (
        [m.numbers[n] for n in held_out_tasks(m.env.tasks, count, m.own_numbers(but_for))]
        for m in envs.members
    )
    return [task for tasks in zip_longest(*by_member) for task in tasks if task is not None]


def by_env(episodes: Iterable[Episode]) -> dict[str, list[Episode]]:
    """Outside a mixture, it is empty."""
    return _grouped((episode for episode in episodes if episode.env), "env")


def scores_of(episodes: Sequence[Episode]) -> Scores:
    """The mean of each measure, with its 95% interval over tasks.

    Success is a share of all the episodes, so that leaving one unscored never raises it.
    """
    scores = _scores_of(episodes)
    if members := by_env(episodes):
        for name, played in members.items():
            if all(episode.failure for episode in played):
                cause = played[0].failure
                raise EnvFailure(f"all {len(played)} episodes of {name} failed: {cause}")
        scores["by_env"] = {name: _scores_of(played) for name, played in members.items()}
    return scores


def _scores_of(episodes: Sequence[Episode]) -> Scores:
    games = leading(episodes)
    scored = [episode for episode in games if not episode.failure]
    by_task = list(_grouped(games, "group").values())
    columns = by_name(map(_mean_measures, _grouped(scored, "group").values()))
    columns["success"] = list(map(_success_rate, by_task))
    by_kind = _grouped((episode for episode in games if episode.kind), "kind")
    timed_out = sum(map(_lost_after_a_timeout, scored))
    doubtful = sum(ENVIRONMENT in e.errors or _lost_after_a_timeout(e) for e in scored)
    return {
        **{name: fmean(values) for name, values in columns.items()},
        **judge_usage(episodes).figures(),
        "episodes": len(scored),
        "failed_episodes": len(games) - len(scored),
        "misleading": misleads(len(games) - len(scored) + doubtful, len(games)),
        **({"timed_out_episodes": timed_out} if timed_out else {}),
        **faults_in(episodes),
        **({"roles": _by_role(episodes)} if episodes[0].role else {}),
        "truncated": fmean(episode.ending != "terminated" for episode in scored),
        **_pass_rates(by_task),
        "endings": dict(Counter(episode.ending for episode in scored)),
        "success_by_kind": {kind: _success_rate(by_kind[kind]) for kind in sorted(by_kind)},
        "intervals": {name: _interval(name, values) for name, values in columns.items()},
    }


def _lost_after_a_timeout(episode: Episode) -> bool:
    """The policy may have asked too much of a tool, but so may a service have hung."""
    raised = (error for turn in episode.turns for _, error in turn.tool_calls)
    return not episode.success and any(error.startswith("TimeoutError:") for error in raised)


def paired_gain(before: Sequence[bool | None], after: Sequence[bool | None]) -> Scores | None:
    """The change in success. An unscored task is left out before, and is unsolved after."""
    pairs = zip(before, after, strict=True)
    return _gain([float(bool(b) - a) for a, b in pairs if a is not None])


def paired_scores(before: Sequence[Episode], after: Sequence[Episode]) -> Scores | None:
    """The gain in success, with the p-value of a paired test."""
    first = _grouped((episode for episode in leading(before) if not episode.failure), "group")
    second = _grouped(leading(after), "group")
    return _gain([_success_rate(second[n]) - _success_rate(first[n]) for n in first if n in second])


def _gain(changes: list[float]) -> Scores | None:
    if not changes:
        return None
    return {
        "success": fmean(changes),
        "interval": list(gain_interval(changes)),
        "p": sign_flip_test(changes),
        "tasks": len(changes),
    }


def _grouped(episodes: Iterable[Episode], field: str) -> dict[Any, list[Episode]]:
    groups: dict[Any, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(getattr(episode, field), []).append(episode)
    return groups


def _success_rate(episodes: Iterable[Episode]) -> float:
    return fmean(episode.success for episode in episodes)


def _mean_measures(episodes: Iterable[Episode]) -> dict[str, float]:
    return {name: fmean(values) for name, values in by_name(map(measures, episodes)).items()}


def _pass_rates(by_task: list[list[Episode]]) -> Scores:
    """For powers of two, and for all the samples."""
    counts = [(len(samples), sum(e.success for e in samples)) for samples in by_task]
    most = max(map(len, by_task))
    rates = {
        str(k): fmean(pass_at(k, tried, solved) for tried, solved in counts if tried >= k)
        for k in range(1, most + 1)
        if k.bit_count() == 1 or k == most
    }
    return {"tasks": len(by_task), "pass_at": rates}


def _by_role(episodes: Sequence[Episode]) -> Scores:
    scores = {}
    for role, scored in _grouped((e for e in episodes if not e.failure), "role").items():
        means = _mean_measures(scored)
        scores[role] = {name: means[name] for name in ("reward", "turns", "tokens")}
    return scores


def _interval(name: str, values: list[float]) -> list[float]:
    if set(values) <= {0, 1} and name not in _NOT_RATES:
        return list(wilson_interval(sum(values), len(values)))
    return list(bootstrap_interval(values))
