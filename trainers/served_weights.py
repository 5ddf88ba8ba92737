"""Getting a policy's weights to a server, through a folder that both can read."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from uuid import uuid4

from mtrl.errors import EnvFailure, UsageError
from mtrl.models.policy import Policy
from mtrl.rollouts.vllm import VLLM


@dataclass(frozen=True)
class _Version:
    step: int
    folder: Path

    @property
    def name(self) -> str:
        """New for each version, so that no cached prefix of other weights can be found."""
        return self.folder.name


class ServedWeights:
    """The trainer's thread publishes, and the thread that plays has the server take the latest."""

    def __init__(self, server: VLLM, base_model: str, policy: Policy, folder: Path):
        self._server, self._base_model, self._policy = server, base_model, policy
        self._folder = folder.resolve()
        self._latest: _Version | None = None
        self._served: _Version | None = None
        self._changing = Lock()

    def publish(self, step: int) -> None:
        """Every rank calls it."""
        policy = self._policy
        weights = policy.placement.all_whole(policy.trainable)
        if policy.ranks.is_first:
            version = _Version(step, self._folder / f"mtrl-{uuid4().hex}")
            version.folder.mkdir(parents=True)
            policy.publish(weights, version.folder)
            with self._changing:
                earlier, self._latest = self._latest, version
                self._remove_if_unused(earlier)

    def serve_latest(self) -> tuple[str, int]:
        """The model's name for requests, and the step of its weights. No request may be open."""
        with self._changing:
            version = self._latest
            assert version is not None
            if version != self._served:
                if self._policy.lora_rank:
                    self._server.load_adapter(version.name, version.folder)
                    self._unload()
                else:
                    self._server.load_weights(version.folder)
                earlier, self._served = self._served, version
                self._remove_if_unused(earlier)
        return version.name if self._policy.lora_rank else self._base_model, version.step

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
