"""A run's held-out success over training, from its log and its last checkpoint."""

from contextlib import suppress

from mtrl.errors import UsageError
from mtrl.runs.checkpoints import Checkpoints, read_state
from mtrl.runs.folder import METRICS, RunFolder


def success_by_step(run: RunFolder) -> dict[int, float]:
    midway = (record for _, record in run.read_log(METRICS) if record["phase"] == "held_out")
    success = {record["step"]: record["success"] for record in midway}
    with suppress(UsageError, OSError):  # a live run may be replacing it
        if latest := Checkpoints(run).latest():
            state = read_state(latest)
            for stage, step in (("warmup", 0), ("final", state.steps)):
                if stage in state.scores:
                    success[step] = state.scores[stage]["success"]
    return dict(sorted(success.items()))
