"""This process's memory."""

import ctypes
import platform
import sys
from typing import Any

import psutil
import torch

from mtrl.models.fast_layers import FusedLayer, LeanLinear
from mtrl.models.tree.graphs import CudaCapture

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_KEPT_BYTES = 2_000_000_000
_PASS_ON_A_CPU, _LONGEST_PASS = 1152, 32_768
# Numbers, for each feature of a token in each layer.
_KEPT_WHEN_FUSED, _KEPT_UNDER_A_LORA, _KEPT_OTHERWISE = 20, 40, 60


class _Heap:
    libc: ctypes.CDLL | None = None
    least_resident = 0


def reuse_freed_memory() -> None:
    """Keep glibc from returning each pass's memory to the system, only to ask for it again."""
    if platform.libc_ver()[0] == "glibc":
        _Heap.libc, _Heap.least_resident = ctypes.CDLL(None), psutil.Process().memory_info().rss
        _Heap.libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _Heap.libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it would otherwise grow to


def return_unused_memory() -> None:
    """Call it between passes. It caps the freed memory that is kept, since that fragments."""
    process = psutil.Process()
    if _Heap.libc and process.memory_info().rss > _Heap.least_resident + _MOST_KEPT_BYTES:
        _Heap.libc.malloc_trim(0)
        _Heap.least_resident = process.memory_info().rss


def free_bytes(device: torch.device) -> int:
    """What tensors could still take, with what torch has reserved and does not use."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        usable = max(0, cached - sum(CudaCapture.held_bytes.values()))
        return torch.cuda.mem_get_info(device)[0] + usable
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def pass_tokens(model: Any, device: torch.device, bf16: bool) -> int:
    """On CUDA, so many that what backward needs takes a third of the memory.

    A small model keeps a GPU busy only in long passes, since launching a kernel takes longer.
    """
    if device.type != "cuda":
        return _PASS_ON_A_CPU
    config = model.config.get_text_config()
    is_fused = any(isinstance(m, FusedLayer) and m.trains_fused for m in model.modules())
    is_lean = any(isinstance(m, LeanLinear) for m in model.modules())
    numbers = _KEPT_WHEN_FUSED if is_fused else _KEPT_UNDER_A_LORA if is_lean else _KEPT_OTHERWISE
    kept = numbers * (2 if bf16 else 4)
    room = torch.cuda.get_device_properties(device).total_memory / 3
    tokens = room / (kept * config.num_hidden_layers * config.hidden_size)
    return min(1024 * max(1, round(tokens / 1024)), _LONGEST_PASS)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an error class for it."""
    signs = ("MPS backend out of memory", "DefaultCPUAllocator")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def peak_mb(device: torch.device) -> float:
    """On CUDA that of its tensors; elsewhere the resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
