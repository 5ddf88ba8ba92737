"""Fitting a large model: gradient checkpointing, and FSDP."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from mtrl.errors import UsageError
from mtrl.models.engine import Engine
from mtrl.models.placement import Placement, Weights
from mtrl.rows import Row
from mtrl.runtime.launcher import Ranks


def decoder_layers(model: Any, needed_for: str) -> list[nn.Module]:
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not layers:
        raise UsageError(f"{needed_for}: {type(model).__name__} does not mark its layers")
    return layers


def checkpoint_layers(model: Any) -> None:
    """transformers does this only in train mode, which would switch dropout on too."""
    for layer in decoder_layers(model, "gradient_checkpointing"):
        vars(layer)["forward"] = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **keywords)
    return checkpoint(partial(forward, **keywords), *args, use_reentrant=False)


class Sharded(Placement):
    """Each rank holds a slice of every decoder layer, and gathers a layer only to run it.

    A LoRA, the embeddings and the head stay whole on every rank. `trainable` holds this rank's
    slices as plain tensors, so nothing else meets a DTensor.
    """

    passes_in_step = True

    def __init__(self, model: Any, device: torch.device, ranks: Ranks, bf16: bool = False):
        """With `bf16`, layers are gathered in bf16, but stored and reduced in float32."""
        # The residual stream keeps the precision that it has without FSDP.
        mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        precision = mixed if bf16 else MixedPrecisionPolicy()
        layers = decoder_layers(model, "fsdp")
        inside = [(name, p) for layer in layers for name, p in layer.named_parameters()]
        sliced = {p for name, p in inside if "lora_" not in name}
        whole = set(model.parameters()) - sliced
        mesh = init_device_mesh(device.type, (ranks.count,))
        self._units: list[Any] = [*layers, model.base_model]
        for unit in self._units:
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=True,
                mp_policy=precision,
                ignored_params=whole,
            )
            unit.set_gradient_divide_factor(1)  # the loss is divided by the size of the update
            unit.set_force_sum_reduction_for_comms(True)
        # By default FSDP goes by the order of past forwards, in which ranks that sampled differ.
        for unit, before in zip(self._units, [layers[0], *layers], strict=True):
            unit.set_modules_to_backward_prefetch([before])
        super().__init__(model, device, ranks)
        # FSDP settles its storage in the first forward.
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            model.base_model(torch.zeros(1, 1, dtype=torch.int64, device=device), use_cache=False)
        self._sharded = {n: p for n, p in self.trainable.items() if isinstance(p, DTensor)}
        self.trainable |= {n: nn.Parameter(p.to_local().detach()) for n, p in self._sharded.items()}

    def own_rows(self, rows: Sequence[Row], engine: Engine, max_tokens: int) -> list[list[Row]]:
        """Every layer is gathered from all ranks, and so all must make equally many passes."""
        passes = engine.single_passes(rows, max_tokens)
        return [*passes, *[[]] * (-len(passes) % self.ranks.count)][self.ranks.share]

    def sum_gradients(self, weights: Weights) -> Tensor:
        slices = []
        for name, sharded in self._sharded.items():
            if isinstance(sharded.grad, DTensor):  # FSDP has summed it already
                slices.append(sharded.grad.to_local())
                weights[name].grad, sharded.grad = slices[-1], None
        square = torch.nn.utils.get_total_norm(slices).to(self._device).square()
        distributed.all_reduce(square)
        whole = {name: weight for name, weight in weights.items() if name not in self._sharded}
        return (square + super().sum_gradients(whole).square()).sqrt()

    def whole(self, name: str, shard: Tensor) -> Tensor:
        if name not in self._sharded or not shard.ndim:
            return shard
        rows = len(self._sharded[name])
        padded = shard.new_zeros(self._rows_each(rows), *shard.shape[1:])
        padded[: len(shard)] = shard.detach()
        every = [torch.empty_like(padded) for _ in range(self.ranks.count)]
        distributed.all_gather(every, padded)
        return torch.cat(every)[:rows].cpu() if self.ranks.is_first else shard

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        if name not in self._sharded or not whole.ndim:
            return whole
        rows = self._rows_each(len(whole))
        return whole[rows * self.ranks.number :][:rows].clone()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in self._units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()

    @contextmanager
    def swapped_in(self, weights: Weights) -> Iterator[None]:
        self._exchange(weights)
        try:
            with super().swapped_in(weights):
                yield
        finally:
            self._exchange(weights)

    @torch.no_grad()
    def _exchange(self, weights: Weights) -> None:
        """FSDP gathers from its own storage, so the values are swapped, and not the tensors."""
        for name in self._sharded:
            held = self.trainable[name].clone()
            self.trainable[name].copy_(weights[name])
            weights[name].copy_(held)

    def _rows_each(self, rows: int) -> int:
        return -(-rows // self.ranks.count)
