"""Adding a LoRA to a model, saving it, and starting from a PEFT adapter."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Self

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.utils import find_adapter_config_file

from mtrl.config.commands import RunKeys
from mtrl.errors import UsageError, unknown
from mtrl.models.fast_layers import ADAPTER, LeanLinear, make_lean
from mtrl.models.loading import is_multimodal, loading, save_tensors
from mtrl.models.products import is_plain_linear

_MEASURED_LAYERS, _MEASURED_COLUMNS = 16, 16
_UNFIT_FOR_A_LORA = {
    # Mamba's kernels read this weight themselves, and peft refuses it.
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "out_proj"),
    **dict.fromkeys(("llama4_text", "phimoe"), "router"),  # a linear layer with several outputs
}
_OF_A_PLAIN_LORA = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "fan_in_fan_out", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "task_type", "inference_mode", "auto_mapping", "peft_version"),
}
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian")  # PiSSA and its like change the frozen weights


@dataclass(frozen=True)
class Adapter:
    source: str
    config: Any

    @classmethod
    def at(cls, source: str) -> Self | None:
        """None if that folder or hub name holds a whole model."""
        with loading(source):
            if not find_adapter_config_file(source):
                return None
            config = PeftConfig.from_pretrained(source)
        if config.is_prompt_learning or not config.base_model_name_or_path or config.revision:
            raise UsageError(
                f"the adapter {source} must change weights, and name its base model with no "
                "revision; otherwise merge it with PEFT first"
            )
        return cls(source, config)

    @property
    def base(self) -> str:
        return str(self.config.base_model_name_or_path)

    @property
    def is_a_plain_lora(self) -> bool:
        """Only such an adapter is trained further. Any other is merged into its base."""
        settings, usual = self.config.to_dict(), LoraConfig().to_dict()
        is_usual = all(settings.get(key) == usual[key] for key in usual.keys() - _OF_A_PLAIN_LORA)
        if not (is_usual and settings["init_lora_weights"] in _LEAVE_THE_BASE_ALONE):
            return False
        names = self._weights()
        return all((".lora_A." in n or ".lora_B." in n) and "lm_head" not in n for n in names)

    def load_into(self, wrapper: Any) -> None:
        """Refuse weights that do not fit. PEFT would silently keep their initial values."""
        with loading(self.source):
            try:
                found = set_peft_model_state_dict(wrapper, self._weights())
            except RuntimeError as error:
                raise ValueError(" ".join(str(error).split())[:300]) from error
        learned = {name for name, weights in wrapper.named_parameters() if "lora_" in name}
        if wrong := [*found.unexpected_keys, *sorted(learned & set(found.missing_keys))]:
            raise UsageError(f"the adapter {self.source} does not fit {self.base}: see {wrong[0]}")

    def merged_into(self, model: Any) -> Any:
        with loading(self.source):
            wrapper = PeftModel(model, self.config)
        self.load_into(wrapper)
        return wrapper.merge_and_unload().requires_grad_()

    def _weights(self) -> Any:
        with loading(self.source):
            return load_peft_weights(self.source, device="cpu")


def add_lora(model: Any, config: Any, seed: int) -> Any:
    """Add the LoRA to `model` in place, and return PEFT's wrapper of it."""
    config, outer = deepcopy(config), (model.get_input_embeddings(), model.get_output_embeddings())
    config.exclude_modules = config.exclude_modules or _left_alone(model, config.target_modules)
    names = dict(model.named_modules())
    # peft would pass over a name that matches nothing, as long as another does.
    for target in () if isinstance(config.target_modules, str) else config.target_modules:
        found = [module for name, module in names.items() if f".{name}".endswith(f".{target}")]
        if not found and not config.base_model_name_or_path:
            linear = {
                name.rpartition(".")[2]
                for name, module in names.items()
                if isinstance(module, nn.Linear)
            }
            raise UsageError(f"lora_target_modules: {unknown('layer', target, linear)}")
        if any(module in outer for module in found):
            raise UsageError(f"lora_target_modules: {target} cannot have a LoRA; use lora_rank 0")
    with torch.random.fork_rng(devices=[]), loading(model.name_or_path):
        torch.default_generator.manual_seed(seed)
        wrapper = get_peft_model(model, config)
    make_lean(model.eval())
    return wrapper


def _left_alone(model: Any, targets: Any) -> str | None:
    """A pattern for the layers that get no LoRA: those beside the text model, or unfit for one."""
    patterns = []
    if is_multimodal(model.config):
        text = next(name for name, module in model.named_modules() if module is model.get_decoder())
        patterns.append(rf"(?!{re.escape(text)}\.).*")
    if targets == "all-linear":
        unfit = _UNFIT_FOR_A_LORA.get(model.config.get_text_config().model_type)
        patterns += [rf".*\.{unfit}"] if unfit else []
    return "|".join(patterns) or None


@contextmanager
def dropping_out(model: Any, seed: int) -> Iterator[None]:
    """Within the block, the LoRA runs as peft's own layers, with their dropout."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    kinds = [layer.__class__ for layer in layers]
    try:
        for layer in layers:
            layer.__class__ = LoraLinear if isinstance(layer, LeanLinear) else layer.__class__
            layer.lora_dropout.train()
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
    finally:
        for layer, kind in zip(layers, kinds, strict=True):
            layer.__class__ = kind
            layer.lora_dropout.eval()


def save_adapter(weights: Mapping[str, Tensor], wrapper: Any, folder: Path) -> None:
    """In peft's format. Only the wrapper's config is read: a sharded model need not take part."""
    config = deepcopy(wrapper.peft_config[ADAPTER])
    config.task_type, config.inference_mode = "CAUSAL_LM", True
    config.save_pretrained(str(folder))
    named = {f"base_model.model.{n.replace(f'.{ADAPTER}.', '.')}": w for n, w in weights.items()}
    save_tensors(named, folder / "adapter_model.safetensors")


@torch.no_grad()
def weight_size(model: Any) -> float | None:
    """The typical root mean square of a linear layer's weights, if the model has such layers.

    It reads a few columns through each layer's own forward, which also serves weights in 4 bits.
    """
    head, like = model.get_output_embeddings(), model.get_input_embeddings().weight
    linears = (m for m in model.modules() if is_plain_linear(m) or hasattr(m, "quant_state"))
    layers, sizes = [layer for layer in linears if layer is not head], []
    for layer in layers[:: len(layers) // _MEASURED_LAYERS | 1]:
        basis = like.new_zeros(_MEASURED_COLUMNS, layer.in_features).fill_diagonal_(1)
        columns = layer(basis) - layer(basis * 0)
        sizes.append(columns.float().square().mean().sqrt().item())
    return median(sizes) if sizes else None


def lora_config(rank: int, shape: RunKeys | None = None) -> Any:
    alpha = (shape and shape.lora_alpha) or 2 * rank
    targets = shape.lora_target_modules if shape else []
    return LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules="all-linear" if targets in ([], ["all-linear"]) else targets,
    )
