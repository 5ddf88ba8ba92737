"""The processes that `torchrun` or `accelerate launch` started for one run."""

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from mtrl import launcher
from mtrl.errors import EnvFailure, UsageError

_T = TypeVar("_T")
_PATIENCE = timedelta(hours=6)  # a rank may wait out another's slowest episode


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. By default there is only one."""

    number: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def share(self) -> slice:
        return slice(self.number, None, self.count)

    def gather(self, own: _T) -> list[_T]:
        every: list[Any] = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(every, own)
        return every

    def once(self, action: Callable[[], _T]) -> _T:
        """Only the first rank acts. All get its result, or its error."""
        if self.count == 1:
            return action()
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

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.count > 1:
            for pending in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()


ALONE = Ranks()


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
    return Ranks(distributed.get_rank(), distributed.get_world_size())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
