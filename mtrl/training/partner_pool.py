"""Earlier versions of a game's learners, to train against."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mtrl.models.loading import load_tensors
from mtrl.models.policy import Policy


class PartnerPool:
    def __init__(self, learners: Mapping[str, Policy], snapshots: Mapping[str, Policy], size: int):
        """A snapshot is another copy of a role's model, which takes on the earlier weights."""
        self._learners, self._snapshots, self._size = learners, snapshots, size
        self._past: list[dict[tuple[str, str], Tensor]] = []

    def add(self) -> None:
        now = {
            (role, name): weights.detach().to("cpu", copy=True)
            for role, policy in self._learners.items()
            for name, weights in policy.trainable.items()
        }
        self._past = [*self._past, now][-self._size :]

    @torch.no_grad()
    def partners_of(self, learner: str, rng: np.random.Generator) -> dict[str, Policy]:
        """Half of the time none, so that the others play as they are now."""
        if not self._past or rng.random() < 0.5:
            return {}
        past = self._past[rng.integers(len(self._past))]
        partners = {role: p for role, p in self._snapshots.items() if role != learner}
        for role, policy in partners.items():
            for name, weights in policy.trainable.items():
                weights.copy_(past[role, name])
        return partners

    def state(self) -> dict[str, Tensor]:
        tensors = {}
        for number, past in enumerate(self._past):
            for (role, name), weights in past.items():
                policy = self._learners[role]
                whole = policy.placement.whole(name, weights.to(policy.device))
                tensors[f"{number}/{role}/{name}"] = whole.cpu()
        return tensors

    def load(self, path: Path) -> None:
        by_number: dict[int, dict[tuple[str, str], Tensor]] = defaultdict(dict)
        for key, tensor in load_tensors(path).items():
            number, role, name = key.split("/")
            by_number[int(number)][role, name] = self._learners[role].placement.own_part(
                name, tensor
            )
        self._past = [by_number[number] for number in sorted(by_number)]
