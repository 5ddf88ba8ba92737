"""The most memory that this process has held."""

import sys

import psutil
import torch


def peak_mb(device: torch.device) -> float:
    """On CUDA that of its tensors; elsewhere the resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
