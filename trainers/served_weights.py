"""Getting a policy's weights to a server, through a folder that both can read."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from uuid import uuid4

from torch import Tensor

from mtrl.errors import EnvFailure, UsageError
from mtrl.models.policy import Policy
from mtrl.rollouts.inference import InferenceClient


@dataclass(frozen=True)
class _Version:
    step: int
    folder: Path

    @property
    def name(self) -> str:
        """New for each version, so that no cached prefix of other weights can be found."""
        return self.folder.name


def has_fused_experts(policy: Policy) -> bool:
    """Whether it has a LoRA on a mixture's experts, in one tensor for all of a layer's."""
    fused = (".experts.lora_", ".experts.base_layer.lora_")
    return any(part in name for name in policy.trainable for part in fused)


class ServedWeights:
    """The trainer's thread publishes, and the thread that plays has the server take the latest."""

    def __init__(self, server: InferenceClient, policy: Policy, folder: Path):
        self._server, self._policy, self._folder = server, policy, folder.resolve()
        self._latest: _Version | None = None
        self._served: _Version | None = None
        self._changing = Lock()

    def publish(self, step: int, weights: Mapping[str, Tensor] | None = None) -> None:
        """Every rank calls it. `weights` take the place of the policy's trainable ones."""
        policy = self._policy
        if policy.lora_rank is None:  # the server has loaded these weights itself
            return
        whole = policy.placement.all_whole(weights or policy.trainable)
        if policy.ranks.is_first:
            version = _Version(step, self._folder / f"mtrl-{uuid4().hex}")
            version.folder.mkdir(parents=True)
            policy.publish(whole, version.folder)
            with self._changing:
                earlier, self._latest = self._latest, version
                self._remove_if_unused(earlier)

    def serve_latest(self) -> tuple[str | None, int]:
        """The adapter's name for requests, and the step of its weights. No request may be open."""
        with self._changing:
            if (version := self._latest) is None:
                return None, 0
            if version != self._served:
                if self._policy.lora_rank:
                    fused = has_fused_experts(self._policy)
                    self._server.load_adapter(version.name, version.folder, fused)
                    self._unload()
                else:
                    self._server.load_weights(version.folder)
                earlier, self._served = self._served, version
                self._remove_if_unused(earlier)
        return version.name if self._policy.lora_rank else None, version.step

    def forget(self) -> None:
        """The server has stopped, and so holds none of these weights."""
        with self._changing:
            earlier, self._served = self._served, None
            self._remove_if_unused(earlier)

    def close(self) -> None:
        if self._policy.ranks.is_first:
            self._unload()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _unload(self) -> None:
        if self._served and self._policy.lora_rank:
            with suppress(UsageError, EnvFailure):  # a restarted server has forgotten it already
                self._server.unload_adapter(self._served.name)

    def _remove_if_unused(self, version: _Version | None) -> None:
        """The server may read the served one again, whenever it has dropped it from memory."""
        if version and version not in (self._latest, self._served):
            shutil.rmtree(version.folder, ignore_errors=True)
