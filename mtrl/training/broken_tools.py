"""Telling a tool that has broken from a policy that calls it badly."""

from collections import defaultdict
from collections.abc import Iterable

from mtrl.errors import EnvFailure
from mtrl.runs.checkpoints import ToolRecord
from mtrl.types import Episode

_LEAST_STREAK = 8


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
