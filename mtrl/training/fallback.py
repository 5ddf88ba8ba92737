"""Keeping `model/` from being clearly worse than the weights that the run began with.

The last weights meet the earlier ones on training tasks, so held-out tasks choose nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from mtrl.evaluation.stats import sign_flip_test
from mtrl.runs.checkpoints import Checkpoints, Fallback, RunState
from mtrl.training.best import load_weights
from mtrl.training.trainer import TrainState

Name = Literal["base", "warmup", "best"]
Solve = Callable[[Sequence[int], str], list[bool]]
"""From tasks and a title for the batch, to whether the weights as they are now solve each."""
ROUND = 32
_CLEAR, _BEYOND_DOUBT = 0.1, 0.01  # p-values, after the last round and before it


def checkpoint_of(name: Name, state: RunState, checkpoints: Checkpoints) -> Path:
    paths = {"base": checkpoints.base, "warmup": checkpoints.warmed_up(state)}
    return paths.get(name) or checkpoints.best(state)


def find_fallback(
    state: RunState,
    checkpoints: Checkpoints,
    trainees: list[TrainState],
    tasks: Sequence[int],
    solve: Solve,
) -> Fallback | None:
    """Tasks are added a round at a time, and only while some earlier weights are ahead."""

    def solved_by(name: Name, some: Sequence[int], title: str) -> list[bool]:
        with in_place(checkpoint_of(name, state, checkpoints), trainees):
            return solve(some, f"{name} {title}")

    starts: dict[Name, list[bool]] = {}
    if state.steps and state.chosen_steps != 0:
        starts["warmup"] = []
    if state.warmup_steps and checkpoints.base.exists():  # earlier releases did not keep it
        starts["base"] = []
    last: list[bool] = []
    while starts and len(last) < len(tasks):
        some, title = tasks[len(last) :][:ROUND], str(len(last))
        last += solve(some, f"last {title}")
        if all(last):
            return None
        for name, solved in starts.items():
            solved += solved_by(name, some, title)
        starts = {name: own for name, own in starts.items() if sum(own) > sum(last)}
        if any(_p_value(own, last) < _BEYOND_DOUBT for own in starts.values()):
            break
    better = {name: sum(own) for name, own in starts.items() if _p_value(own, last) < _CLEAR}
    if not better:
        return None
    if state.best and state.best.steps:
        better["best"] = sum(solved_by("best", tasks[: len(last)], "all"))
    name = max(better, key=better.__getitem__)
    return Fallback(weights=name, tasks=len(last), solved=better[name], solved_at_the_end=sum(last))


def in_words(state: RunState) -> str:
    """Which weights the fallback is."""
    assert state.fallback
    if state.fallback.weights == "best" and state.best:
        return f"after step {state.best.steps}"
    is_warmed_up = state.fallback.weights == "warmup" and state.warmup_steps
    return "after the warm-up" if is_warmed_up else "from before any training"


def warning_about_fallback(state: RunState, run: Path) -> list[str]:
    if not (fallback := state.fallback):
        return []
    return [
        f"Training made the model worse, so model/ holds the weights {in_words(state)}. They "
        f"solved {fallback.solved} of {fallback.tasks} training tasks, and the last ones "
        f"{fallback.solved_at_the_end}. `mtrl export {run} --checkpoint last` gives those."
    ]


def _p_value(earlier: Sequence[bool], last: Sequence[bool]) -> float:
    return sign_flip_test([a - b for a, b in zip(earlier, last, strict=True)])


@contextmanager
def in_place(checkpoint: Path, trainees: list[TrainState]) -> Iterator[None]:
    held = [(w, w.detach().clone()) for own in trainees for w in own.policy.trainable.values()]
    try:
        load_weights(checkpoint, trainees)
        yield
    finally:
        with torch.no_grad():
            for weights, before in held:
                weights.copy_(before)
