"""A policy in the training loop, with all that is kept for it. A game has one for each role."""

from pathlib import Path

from mtrl.runs.checkpoints import AVERAGE, WEIGHTS
from mtrl.trainers.arena import Files
from mtrl.trainers.averaging import WeightAverage
from mtrl.trainers.base import Trainer
from mtrl.trainers.sft import Warmup


class Member:
    def __init__(self, folder: str, trainer: Trainer):
        """`folder` is its place within a checkpoint and within `model/`; the first has none."""
        self.folder, self.policy, self._trainer = folder, trainer.policy, trainer
        self.warmup = Warmup(trainer.config, trainer.policy, trainer.rollouts, trainer.demos)
        if trainer.continues_warmup:
            self.warmup.learner = trainer.learner
        self.average = WeightAverage(self.policy.placement)

    def end_the_warmup(self) -> None:
        if not self._trainer.continues_warmup:
            self.warmup.learner.forget()

    def files(self, steps: int) -> Files:
        files = {WEIGHTS: self.policy.placement.all_whole(self.policy.trainable)}
        files |= (self._trainer if steps else self.warmup).state()
        if average := self.average.state():
            files[AVERAGE] = average
        return {str(Path(self.folder, name)): tensors for name, tensors in files.items()}

    def load(self, checkpoint: Path, steps: int) -> None:
        folder = checkpoint / self.folder
        self.policy.placement.load_into(self.policy.trainable, folder / WEIGHTS)
        (self._trainer if steps else self.warmup).load(folder)
        if steps and self._trainer.config.average_weights:
            self.average.load(folder / AVERAGE)
