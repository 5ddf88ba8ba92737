"""Getting policies' weights to a server, through a folder that both can read."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Condition
from uuid import uuid4

from torch import Tensor

from mtrl.errors import EnvFailure, UsageError
from mtrl.models.policy import Policy
from mtrl.sampling.servers.client import InferenceClient


@dataclass(frozen=True)
class Version:
    policy: Policy
    step: int | None = None
    folder: Path | None = None
    """None for the weights that the server has loaded itself."""

    @property
    def adapter(self) -> str | None:
        """New for each version, so that no cached prefix of other weights can be found."""
        return self.folder.name if self.folder and self.policy.lora_rank else None


def has_fused_experts(policy: Policy) -> bool:
    """Whether it has a LoRA on a mixture's experts, in one tensor for all of a layer's."""
    fused = (".experts.lora_", ".experts.base_layer.lora_")
    return any(part in name for name in policy.trainable for part in fused)


class ServedWeights:
    """The trainer's thread publishes, and the threads that sample have the server load."""

    def __init__(self, server: InferenceClient, folder: Path):
        self._server, self._folder = server, folder.resolve()
        self._latest: dict[Policy, Version] = {}
        self._in_use: set[Version] = set()
        self._loaded: set[Version] = set()
        self._changing, self._requests, self._restarts = Condition(), 0, 0

    def publish(
        self, policy: Policy, step: int | None, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        """Every rank calls it. `weights` take the place of the policy's trainable ones."""
        if policy.lora_rank is None:
            return
        whole = policy.placement.all_whole(weights or policy.trainable)
        if policy.ranks.is_first:
            (folder := self._folder / f"mtrl-{uuid4().hex}").mkdir(parents=True)
            policy.publish(whole, folder)
            with self._changing:
                earlier = self._latest.get(policy)
                self._latest[policy] = Version(policy, step, folder)
                self._remove_unused([earlier] if earlier else [])

    def serve_latest(self, policies: Iterable[Policy], restarts: int = 0) -> dict[Policy, Version]:
        """The versions for the next batch. No request may be open."""
        with self._changing:
            versions = {policy: self._latest.get(policy, Version(policy)) for policy in policies}
            earlier, self._in_use = self._in_use, set(versions.values())
            with self.loaded(next(iter(versions.values())), restarts):
                self._unload(earlier - self._in_use)
            self._remove_unused(earlier)
        return versions

    @contextmanager
    def loaded(self, version: Version, restarts: int) -> Iterator[None]:
        """For one request, on a server that has been started again so many times.

        A server holds many LoRAs but only one whole model, so roles without a LoRA take turns.
        """
        with self._changing:
            if restarts > self._restarts:
                self._restarts, self._loaded = restarts, set()
            if version.folder and not version.adapter:
                self._changing.wait_for(lambda: version in self._loaded or not self._requests)
            if version.folder and version not in self._loaded:
                if version.adapter:
                    fused = has_fused_experts(version.policy)
                    self._server.load_adapter(version.adapter, version.folder, fused)
                else:
                    self._loaded.clear()
                    self._server.load_weights(version.folder)
                self._loaded.add(version)
            self._requests += 1
        try:
            yield
        finally:
            with self._changing:
                self._requests -= 1
                self._changing.notify_all()

    def close(self, unload: bool) -> None:
        self._unload(set(self._loaded) if unload else set())
        if self._latest:  # only the first rank has written any
            shutil.rmtree(self._folder, ignore_errors=True)

    def _unload(self, versions: set[Version]) -> None:
        for version in versions & self._loaded:
            self._loaded.remove(version)
            if version.adapter:
                with suppress(UsageError, EnvFailure):  # a restarted server has forgotten it
                    self._server.unload_adapter(version.adapter)

    def _remove_unused(self, versions: Iterable[Version]) -> None:
        """The server may read one that is in use again, whenever it has dropped it from memory."""
        for version in set(versions) - self._in_use - set(self._latest.values()):
            if version.folder:
                shutil.rmtree(version.folder, ignore_errors=True)
