"""Earlier versions of a game's learners, to train against."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mtrl.models.policy import Policy
from mtrl.models.tensor_files import load_tensors


class PartnerPool:
    def __init__(
        self, learners: Mapping[str, Policy], size: int, understudy: Callable[[str], Policy]
    ):
        """An understudy is another copy of a role's model, which takes on the earlier weights."""
        self._learners, self._size = learners, size
        self._understudies = {role: understudy(role) for role in learners}
        self._past: list[dict[str, Tensor]] = []

    def add(self) -> None:
        now = {
            f"{role}/{name}": weights.detach().to("cpu", copy=True)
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
        partners = {role: p for role, p in self._understudies.items() if role != learner}
        for role, policy in partners.items():
            for name, weights in policy.trainable.items():
                weights.copy_(past[f"{role}/{name}"])
        return partners

    def state(self) -> dict[str, Tensor]:
        return {f"{n}/{key}": t for n, past in enumerate(self._past) for key, t in past.items()}

    def load(self, path: Path) -> None:
        by_number: dict[int, dict[str, Tensor]] = {}
        for name, tensor in load_tensors(path).items():
            number, _, key = name.partition("/")
            by_number.setdefault(int(number), {})[key] = tensor
        self._past = [by_number[number] for number in sorted(by_number)]
