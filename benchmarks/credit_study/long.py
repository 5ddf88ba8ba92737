"""How near each rule comes to the true gradient of long episodes.

python -m benchmarks.credit_study.long
"""

from collections.abc import Callable, Sequence
from functools import partial

import cyclopts
import numpy as np
from numpy.typing import NDArray

from benchmarks.credit_study.roads import World, play, true_gradient, worlds
from mtrl.trainers.credit.anchors import gigpo
from mtrl.trainers.credit.groups import Advantages, Options, merged, outcome_only, two_turn_rule
from mtrl.trainers.credit.returns import look_ahead
from mtrl.types import Episode

TASKS, GROUP_SIZE = 4, 4
Batch = list[list[Episode]]
Rule = Callable[[Batch], list[Advantages]]

RULES: dict[str, Rule] = {
    "grpo": lambda batch: [outcome_only(group, Options()) for group in batch],
    "grpo-merged": lambda batch: [merged(group, Options()) for group in batch],
    "gigpo": lambda batch: [gigpo(group, True, 1, 0.95) for group in batch],
    "mt-grpo-paper": lambda batch: [two_turn_rule(group, Options()) for group in batch],
    "mt-grpo": partial(look_ahead, options=Options(scale=False)),
    "discount 0.7": partial(look_ahead, options=Options(scale=False, discount=0.7)),
}


class Trial:
    """Batches of one world, which every rule is given."""

    def __init__(self, world: World, batches: int, seed: int):
        rng = np.random.default_rng(seed)
        self._chances = rng.uniform(0.55, 0.95, (TASKS, world.turns))
        tasks = self._chances.tolist()
        self._exact = np.array([true_gradient(world, chances) for chances in tasks])
        self._batches = [
            [[play(world, chances, rng) for _ in range(GROUP_SIZE)] for chances in tasks]
            for _ in range(batches)
        ]

    def measure(self, rule: Rule) -> tuple[float, float]:
        """The mean cosine of a batch's gradient with the true one, and the first turn's share.

        That is its mean gradient over its true one, with that of the other turns set to 1.
        """
        estimates = np.array([self._gradient(batch, rule(batch)) for batch in self._batches])
        along, squares = estimates * self._exact, self._exact**2
        lengths = np.linalg.norm(estimates, axis=(1, 2)) * np.linalg.norm(self._exact)
        first, others = (along[..., k].sum() / squares[:, k].sum() for k in (0, slice(1, None)))
        return float(np.mean(along.sum(axis=(1, 2)) / lengths)), float(first / others)

    def _gradient(self, batch: Batch, credit: list[Advantages]) -> NDArray[np.float64]:
        gradient = np.zeros_like(self._chances)
        for task, (group, of_group) in enumerate(zip(batch, credit, strict=True)):
            for episode, advantages in zip(group, of_group, strict=True):
                acted = np.array([turn.ids[0] for turn in episode.turns])
                scores = acted - self._chances[task, : len(acted)]
                gradient[task, : len(acted)] += scores * advantages
        return gradient


def main(turns: Sequence[int] = (16, 64), batches: int = 50, seed: int = 0) -> None:
    """Each cell has the cosine, and then the first turn's share."""
    for length in turns:
        print(f"{length} turns", *RULES, sep=" | ")
        for name, world in worlds(length).items():
            trial = Trial(world, batches, seed)
            cells = ("{:.2f}, {:+.2f}".format(*trial.measure(rule)) for rule in RULES.values())
            print(name, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
