"""Where a model's weights live. Here every rank holds them all, as in DDP."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from mtrl.errors import EnvFailure, UsageError
from mtrl.models.engine import Engine
from mtrl.models.loading import load_tensors
from mtrl.models.tree.nodes import even_share
from mtrl.rows import Row
from mtrl.runtime import launcher
from mtrl.runtime.launcher import ALONE, Ranks

_T = TypeVar("_T")
_PATIENCE = timedelta(hours=6)  # a rank may wait out another's slowest episode
Weights = Mapping[str, nn.Parameter]


class _Distributed(Ranks):
    def gather(self, value: _T) -> list[_T]:
        every: list[Any] = [value] * self.count
        distributed.all_gather_object(every, value)
        return every

    def once(self, action: Callable[[], _T]) -> _T:
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = action()
            except (UsageError, EnvFailure, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: _T = outcome[0]
        return result


def join(device: torch.device) -> Ranks:
    """Meet the other ranks, if a launcher started any, and take this rank's GPU."""
    if launcher.rank_count() == 1:
        return ALONE
    if device.type == "mps":
        raise UsageError("device: several ranks cannot share mps; use --device cpu, or one process")
    if device.type == "cuda":
        gpu, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if gpu >= gpus:
            raise UsageError(f"this machine has {gpus} GPUs; start no more processes on it")
        torch.cuda.set_device(gpu)
    if not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_PATIENCE)
        atexit.register(_leave)
    # With this, which accelerate sets, transformers would load weights on the first rank alone.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    return _Distributed(distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


class Placement:
    """`trainable` is what this rank's optimiser updates."""

    passes_in_step = False
    """Whether the ranks communicate in every pass, so that one rank cannot retry a pass alone."""

    def __init__(self, model: Any, device: torch.device, ranks: Ranks):
        self._model, self._device, self.ranks = model.to(device), device, ranks
        self.trainable = {n: p for n, p in model.named_parameters() if p.requires_grad}

    def own_rows(self, rows: Sequence[Row], engine: Engine, max_tokens: int) -> list[list[Row]]:
        """This rank's rows, in lists. An empty list asks for a dummy pass, to stay in step."""
        ranks = self.ranks
        share = list(rows) if ranks.count == 1 else even_share(rows, ranks.number, ranks.count)
        return [share] if share else []

    def sum_gradients(self, weights: Weights) -> Tensor:
        """Sum the gradients over all ranks, once for an update, and return their norm."""
        return torch.nn.utils.get_total_norm(self._summed(weights)).to(self._device)

    def whole(self, name: str, shard: Tensor) -> Tensor:
        """Gather on the first rank a tensor that is sharded like the weights of that name."""
        return shard

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def all_whole(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.whole(name, tensor) for name, tensor in shards.items()}

    @torch.no_grad()
    def load_into(self, weights: Mapping[str, Tensor], path: Path) -> None:
        """The first rank reads the file for all, since other machines may not see it."""
        read, once = cache(partial(load_tensors, path)), self.ranks.once

        def whole(name: str) -> Tensor:  # a pickle would hold all of a storage that it shares
            return once(lambda: read()[name].clone() if self.ranks.count > 1 else read()[name])

        saved = {name: self.own_part(name, whole(name)) for name in once(lambda: list(read()))}
        if {n: t.shape for n, t in saved.items()} != {n: w.shape for n, w in weights.items()}:
            raise UsageError(f"{path} holds the weights of another model")
        for name, tensor in saved.items():
            weights[name].copy_(tensor)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Within the block a rank may run the model, without gradients, as often as it likes."""
        yield

    @contextmanager
    def swapped_in(self, weights: Weights) -> Iterator[None]:
        """Run with other trainable weights, such as a critic's, on the same frozen ones."""
        stand_ins = {id(weight): weights[name] for name, weight in self.trainable.items()}
        places = [
            (module, name, weight)
            for module in self._model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if id(weight) in stand_ins
        ]
        try:
            for module, name, weight in places:
                setattr(module, name, stand_ins[id(weight)])
            yield
        finally:
            for module, name, weight in places:
                setattr(module, name, weight)

    def _summed(self, weights: Weights) -> list[Tensor]:
        """A rank that had no rows adds zeros. Weights that no rank used keep having no gradient."""
        here = [name for name, weight in weights.items() if weight.grad is not None]
        used = set().union(*self.ranks.gather(here))
        gradients = []
        for weight in (weight for name, weight in weights.items() if name in used):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        if self.ranks.count > 1:
            for pending in [distributed.all_reduce(weight, async_op=True) for weight in gradients]:
                pending.wait()
        return gradients
