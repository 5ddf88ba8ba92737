"""What a run's first batches say about the rest of it."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mtrl.config.commands import TrainConfig
from mtrl.text import shorten
from mtrl.trainers.credit.groups import scored_groups
from mtrl.training.first_look import calls_a_tool
from mtrl.types import Episode

_GROUPS_TO_GIVE_UP = (
    24  # if a tenth of all groups had signal, so many would show it 92% of the time
)
_REPLY_CHARS = 400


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
        self._groups += (own for own in groups if all(e.ending != "segment" for e in own))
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
    return any(turn.advantage for episode in group for turn in episode.turns)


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
