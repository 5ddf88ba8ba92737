"""What a run's batches say about its health: metrics, broken tools, and a lack of signal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from mtrl.config.commands import TrainConfig
from mtrl.errors import EnvFailure
from mtrl.evaluation.scores import by_env, by_name, judge_usage, leading, measures
from mtrl.runs.checkpoints import ToolRecord
from mtrl.text import shorten
from mtrl.trainers.algorithms.base import Metrics
from mtrl.trainers.credit.groups import scored_groups
from mtrl.training.first_look import calls_a_tool
from mtrl.types import Episode, unaided

# If a tenth of all groups had signal, so many would show it 92% of the time.
_GROUPS_TO_GIVE_UP = 24
_LEAST_STREAK = 8
_REPLY_CHARS = 400


def step_metrics(
    played: list[Episode], by_role: Mapping[str, list[Episode]], figures: Mapping[str, Metrics]
) -> Metrics:
    """A game's are those of the role that begins, and then each role's under its name."""
    metrics = batch_metrics(leading(played)) | judge_usage(played).figures()
    for env, episodes in by_env(played).items():
        metrics |= {f"{env}/{name}": value for name, value in batch_metrics(episodes).items()}
    if len(by_role) == 1:
        return metrics | figures[next(iter(by_role))]
    for role, episodes in by_role.items():
        of_role = batch_metrics(episodes) | figures[role]
        metrics |= {f"{role}/{name}": value for name, value in of_role.items()}
    return metrics


def batch_metrics(episodes: Sequence[Episode]) -> Metrics:
    """What a batch says about the health of a run, once it has its credit."""
    aided = [episode.success for episode in episodes if episode.expert_turns]
    prefixed = {"prefixed_episodes": len(aided), "prefixed_success": _mean(aided)} if aided else {}
    episodes = unaided(episodes)
    scored = [episode for episode in episodes if not episode.failure]
    turns = [turn for episode in scored for turn in episode.turns if not turn.copied]
    groups = scored_groups(scored)
    success = training_success(episodes)
    shown = sum(bool(episode.demonstration) for episode in episodes)
    distinct = {(e.group, *(tuple(turn.ids) for turn in e.turns)) for e in scored}
    return {
        **_means_over_tasks(scored, measures),
        **({} if success is None else {"success": success}),
        **judge_usage(episodes).figures(),
        **prefixed,
        "failed_episodes": len(episodes) - len(scored),
        "invalid_episodes": _mean(any(turn.invalid for turn in e.turns) for e in scored),
        "invalid_turns": _mean(turn.invalid for turn in turns),
        "malformed_turns": _mean(turn.malformed for turn in turns),
        "truncated_turns": _mean(turn.stop == "token_limit" for turn in turns),
        "distinct_episodes": len(distinct) / max(1, len(scored)),
        "reward_std": _mean(pstdev(episode.reward for episode in group) for group in groups),
        "groups_without_signal": _mean(
            not _has_signal(group)
            for group in groups
            if any(turn.advantage is not None for episode in group for turn in episode.turns)
        ),
        "tokens_without_signal": _share_without_signal(groups),
        **({"imitated_groups": shown} if shown else {}),
        # The mean surprise of sampled tokens estimates entropy without bias, and costs nothing.
        "entropy": _mean(-logprob for turn in turns for logprob in turn.logprobs),
    }


def training_success(episodes: Sequence[Episode]) -> float | None:
    ended = [episode for episode in unaided(episodes) if episode.ending != "segment"]
    return _means_over_tasks(ended, lambda episode: {"success": episode.success}).get("success")


def _means_over_tasks(
    episodes: Sequence[Episode], values_of: Callable[[Episode], dict[str, float]]
) -> dict[str, float]:
    """As if no task had been skipped, or a curve would fall as the batches grow harder.

    Each environment of a mixture keeps its share.
    """
    scales = {env: fmean(e.task_weight for e in own) for env, own in by_env(episodes).items()}
    rows = [(values_of(e), e.task_weight / scales.get(e.env, 1)) for e in episodes]
    weights = by_name(dict.fromkeys(values, weight) for values, weight in rows)
    columns = by_name(values for values, _ in rows)
    return {name: fmean(column, weights[name]) for name, column in columns.items()}


def _share_without_signal(groups: Sequence[Sequence[Episode]]) -> float | None:
    """Of the sampled tokens, those in groups that have neither credit nor a demonstration."""
    if all(turn.advantage is None for group in groups for e in group for turn in e.turns):
        return None
    idle = sum(e.sampled_tokens for group in groups if not _has_signal(group) for e in group)
    return idle / max(1, sum(episode.sampled_tokens for group in groups for episode in group))


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


class BrokenTool(EnvFailure):
    """Training on would teach the policy to do without it."""


def watch_tools(
    records: dict[str, ToolRecord], batch: Iterable[Episode], stops: bool = True
) -> None:
    """Add a batch's calls, and raise if a tool that mostly returned now only raises."""
    outcomes = defaultdict(list)
    for turn in (turn for episode in batch for turn in episode.turns if not turn.copied):
        for tool, exception in turn.tool_calls:
            outcomes[tool].append(exception)
    for tool, exceptions in outcomes.items():
        record, raised = records.setdefault(tool, ToolRecord()), sum(map(bool, exceptions))
        if raised < len(exceptions):
            record.returned += len(exceptions) - raised
            record.raised, record.streak = record.raised + record.streak + raised, 0
            continue
        record.streak += raised
        if stops and record.streak >= _LEAST_STREAK and record.returned > record.raised / 2:
            raise BrokenTool(
                f"the tool {tool} used to work, but its last {record.streak} calls all raised, as "
                f"in {exceptions[-1]}. Training has stopped before learning from this batch"
            )


def forecast(episodes: Sequence[Episode], seconds_left: float, peak_mb: float) -> str:
    groups = scored_groups(episodes)
    turns = [turn for episode in episodes for turn in episode.turns if not turn.copied]
    cut = sum(turn.stop == "token_limit" for turn in turns)
    has_credit = any(turn.advantage is not None for turn in turns)
    signal = f"{sum(map(_has_signal, groups))} of {len(groups)} groups have signal, and "
    minutes = max(1, round(seconds_left / 60))
    return (
        f"First batch: {signal * has_credit}{cut} of {len(turns)} turns were cut off. Expect about "
        f"{minutes} more minute{'s' * (minutes > 1)}, and {peak_mb / 1000:.1f} GB of memory."
    )


class Stall:
    """It watches a run from its first step, until some group has signal."""

    def __init__(self) -> None:
        self._groups: list[list[Episode]] | None = []

    def is_certain(self, episodes: Sequence[Episode], metrics: Mapping[str, Any]) -> bool:
        groups = scored_groups(episodes)
        uses_no_credit = metrics.get("groups_without_signal", 0) is None
        if self._groups is None or uses_no_credit or any(map(_has_signal, groups)):
            self._groups = None
            return False
        self._groups += (group for group in groups if all(e.ending != "segment" for e in group))
        return len(self._groups) >= _GROUPS_TO_GIVE_UP

    @property
    def all_are_solved(self) -> bool:
        return all(episode.success for group in self._groups or () for episode in group)

    def explained(self, config: TrainConfig) -> str:
        groups = self._groups or []
        episode = groups[0][0]
        gold = f" Its gold answer is {episode.answers[0]!r:.200}." if episode.answers else ""
        reply = shorten(episode.turns[-1].text, _REPLY_CHARS)
        return (
            f"nothing can be learned: in each of the first {len(groups)} groups, all episodes got "
            f"the same credit. {_likely_cause(groups, config)}\n"
            f"On task {episode.task_id}, the model's last reply was {reply!r}.{gold}"
        )


def _has_signal(group: Sequence[Episode]) -> bool:
    return any(e.demonstration or any(turn.advantage for turn in e.turns) for e in group)


def _likely_cause(groups: Sequence[Sequence[Episode]], config: TrainConfig) -> str:
    episodes = [episode for group in groups for episode in group]
    turns = [turn for episode in episodes for turn in episode.turns]
    if fmean(turn.stop == "token_limit" for turn in turns) > 0.5:
        return f"Most turns were cut off: raise max_turn_tokens from {config.max_turn_tokens}."
    if any(len({episode.success for episode in group}) > 1 for group in groups):
        return "Solved and unsolved episodes earn the same: add an outcome reward to the rubric."
    if any(len({round(episode.reward, 9) for episode in group}) > 1 for group in groups):
        return f"Only turn rewards differ, which {config.trainer} does not use: try mt-grpo."
    if episodes[0].tools and not any(map(calls_a_tool, episodes)):
        return "The model never calls a tool: give it a warm-up with --demos, or a stronger model."
    if all(len({tuple(tuple(t.ids) for t in e.turns) for e in group}) == 1 for group in groups):
        return (
            f"The episodes of a group are all alike: raise temperature from {config.temperature}."
        )
    if any(episode.success for episode in episodes):
        return "Each task is either always solved or never: raise group_size, or add other tasks."
    return (
        "No episode was solved. If the reply below is right, the check of answers is at fault. "
        "Otherwise give easier tasks, rewards for steps on the way, or a warm-up with --demos."
    )
