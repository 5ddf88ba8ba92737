"""A LoRA on every linear layer."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor

from mtrl.models.lean_layers import ADAPTER, make_lean
from mtrl.models.tensor_files import save_tensors


def add_lora(model: Any, rank: int, seed: int) -> Any:
    """It changes `model`, which is still on the CPU, and returns peft's wrapper of it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        wrapper = get_peft_model(model, lora_config(rank))
    make_lean(model)
    return wrapper


def save_adapter(weights: Mapping[str, Tensor], wrapper: Any, folder: Path) -> None:
    """In peft's format. Only the wrapper's config is read: a sharded model need not take part."""
    config = deepcopy(wrapper.peft_config[ADAPTER])
    config.task_type = "CAUSAL_LM"
    config.save_pretrained(folder)
    named = {f"base_model.model.{n.replace(f'.{ADAPTER}.', '.')}": w for n, w in weights.items()}
    save_tensors(named, folder / "adapter_model.safetensors")


def lora_config(rank: int) -> Any:
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
