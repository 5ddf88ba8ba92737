"""A run's best weights so far. They are saved when they occur, and not by the clock."""

from pathlib import Path

from mtrl.config.commands import TrainConfig
from mtrl.evaluation.scores import paired_gain
from mtrl.models.loading import save_tensors
from mtrl.runs.checkpoints import WEIGHTS, Best, Checkpoints, RunState
from mtrl.training.trainer import TrainState


def keep_if_best(
    score: float, state: RunState, trainees: list[TrainState], checkpoints: Checkpoints
) -> None:
    """`score` is of the weights as they are now. Every rank calls it."""
    if state.best and score <= state.best.score:
        return
    state.best = Best(steps=state.steps, score=score)
    if not state.steps:  # the warm-up's checkpoint has them
        return
    weights = {own.folder: own.policy.placement.all_whole(own.policy.trainable) for own in trainees}

    def write(checkpoint: Path) -> None:
        for folder, tensors in weights.items():
            (checkpoint / folder).mkdir(exist_ok=True)
            save_tensors(tensors, checkpoint / folder / WEIGHTS)

    trainees[0].policy.ranks.once(lambda: checkpoints.save_best(state, write))


def load_weights(checkpoint: Path, trainees: list[TrainState]) -> None:
    for own in trainees:
        own.policy.placement.load_into(own.policy.trainable, checkpoint / own.folder / WEIGHTS)


def decline(state: RunState, checkpoints: Checkpoints, config: TrainConfig) -> list[str]:
    """A warning, if the final score is below an earlier one by its whole interval."""
    # With validation, the best weights are the very ones that have just scored worse.
    best = checkpoints.warmed_up(state) if config.validate_every else checkpoints.best(state)
    for stage, better in (("warmup", best), ("base", config.model)):
        gain = stage in state.solved and paired_gain(state.solved[stage], state.solved["final"])
        if gain and gain["interval"][1] < 0:
            before, after = (state.scores[own]["success"] for own in (stage, "final"))
            return [
                f"The run ended clearly worse than it began: success fell from {before:.1%} to "
                f"{after:.1%}. Use {better} in place of model/, and try a lower learning rate."
            ]
    return []
