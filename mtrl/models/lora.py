"""A LoRA on every linear layer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

from mtrl.models.tensor_files import save_tensors

_ADAPTER = "default"


class _LeanLinear(LoraLinear):  # type: ignore[misc]
    """The same sum as peft's, with the LoRA's product added in place of three more passes."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        down, up = self.lora_A[_ADAPTER].weight, self.lora_B[_ADAPTER].weight
        result: Tensor = self.base_layer(rows)
        thin = linear(rows, down) * self.scaling[_ADAPTER]
        result.addmm_(thin.to(result.dtype), up.T.to(result.dtype))
        return result.view(*x.shape[:-1], -1)


def add_lora(model: Any, rank: int, seed: int) -> Any:
    """It changes `model`, which is still on the CPU, and returns peft's wrapper of it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        wrapper = get_peft_model(model, _config(rank))
    for layer in model.modules():
        if type(layer) is LoraLinear and type(layer.base_layer) is nn.Linear:
            layer.__class__ = _LeanLinear
    return wrapper


def save_adapter(weights: Mapping[str, Tensor], rank: int, folder: Path) -> None:
    """In peft's format, from the weights alone: a sharded model need not take part."""
    config = _config(rank)
    config.target_modules = {name.partition(".lora_")[0].rpartition(".")[2] for name in weights}
    config.task_type = "CAUSAL_LM"
    config.save_pretrained(folder)
    named = {f"base_model.model.{n.replace(f'.{_ADAPTER}.', '.')}": w for n, w in weights.items()}
    save_tensors(named, folder / "adapter_model.safetensors")


def _config(rank: int) -> Any:
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
