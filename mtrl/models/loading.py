"""Choosing a device and a precision, loading a model, and named tensors on disk."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, Literal, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)
from transformers.utils import cached_file

from mtrl.config.base import require_extra
from mtrl.config.commands import ModelConfig
from mtrl.errors import UsageError, warn_once

_Config = TypeVar("_Config", bound=ModelConfig)
_ANY_NUMBER = re.compile(r"\d+")
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_SAMPLED_WEIGHTS = 16_384
_EPISODES_ON_A_GPU = 256


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, available in present.items() if available)
    if not present[name]:
        raise UsageError(f"device: this machine has no {name}")
    return torch.device(name)


def suited_to_device(config: _Config) -> _Config:
    """On CUDA, more episodes at a time, unless the user has set their number."""
    if pick_device(config.device).type != "cuda" or "parallel_episodes" in config.model_fields_set:
        return config
    return config.model_copy(update={"parallel_episodes": _EPISODES_ON_A_GPU})


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision in ("fp32", "bf16"):
        return precision == "bf16"
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def narrows_weights(precision: str, device: torch.device) -> bool:
    """Whether a CPU holds frozen linear layers in bf16. `auto` does not: ratios would be off."""
    return device.type == "cpu" and precision == "bf16"


def load_tokenizer(source: str, base: str) -> Any:
    """An adapter that was saved without a tokenizer gets that of its `base`."""
    with loading(source):
        source = source if source == base or file_of(source, "tokenizer_config.json") else base
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def end_ids_of(source: str) -> int | list[int] | None:
    """The model's end-of-sequence ids, read without loading its weights."""
    with loading(source):
        if file_of(source, "generation_config.json"):
            config = GenerationConfig.from_pretrained(source)
        else:
            config = (
                _config_of(source).get_text_config() if file_of(source, "config.json") else None
            )
    return getattr(config, "eos_token_id", None)


def is_quantized(source: str) -> bool:
    """Whether its files hold bitsandbytes' weights."""
    quantization = getattr(_config_of(source), "quantization_config", None) or {}
    return bool(quantization.get("quant_method") == "bitsandbytes")


def is_multimodal(config: Any) -> bool:
    """Whether transformers has its text model only inside a wrapper that takes images too."""
    kind = type(config)
    return kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


_one_at_a_time = Lock()  # while it loads, transformers changes state that all threads share


def load_model(
    source: str, dtype: torch.dtype | Literal["auto"], quantized_on: torch.device | None = None
) -> Any:
    """It is on the CPU, unless it is to be held in 4 bits on some device."""
    options: dict[str, Any] = {}
    if quantized_on:
        require_extra("bitsandbytes", "a model in 4 bits")
        options["device_map"] = {"": quantized_on}
    if quantized_on and not is_quantized(source):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    kind = (
        AutoModelForImageTextToText if is_multimodal(_config_of(source)) else AutoModelForCausalLM
    )
    return load_whole(kind, source, dtype, **options)


def copy_processor_files(source: str, folder: Path) -> None:
    """A server cannot load a multimodal model without these files."""
    for name in _PROCESSOR_FILES:
        if found := file_of(source, name):
            shutil.copyfile(found, folder / name)


def _config_of(source: str) -> Any:
    with loading(source):
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def file_of(source: str, name: str) -> Any:
    return cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def load_whole(kind: Any, source: str, dtype: torch.dtype | Literal["auto"], **options: Any) -> Any:
    """Refuse weights that do not fit. transformers would initialise them anew, and only log it."""
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    options["use_kernels"] = False  # or on CUDA it would download code, and change its layers
    with _one_at_a_time, loading(source):
        model, info = kind.from_pretrained(source, dtype=dtype, trust_remote_code=False, **options)
    patterns = {_ANY_NUMBER.sub("#", name) for name in model.state_dict()}
    spare = sorted(info["unexpected_keys"])
    problems = {
        "are missing": sorted(info["missing_keys"]),
        "have another shape": sorted(name for name, *_ in info["mismatched_keys"]),
        "have no place in it": [n for n in spare if _ANY_NUMBER.sub("#", n) in patterns],
    }
    found = [
        f"{len(names)} {what}, such as {names[0]}" for what, names in problems.items() if names
    ]
    if found:
        hint = f"; the files have {spare[0]}" if spare else ""
        raise UsageError(
            f"the weights of {source!r} do not fit its {type(model).__name__}: "
            f"{'; '.join(found)}{hint}"
        )
    if spare:  # such as a value head
        warn_once(f"Note: {len(spare)} weights of {source} are not used, such as {spare[0]}.")
    return model


def digest_of(tensors: Iterable[Tensor], *texts: object) -> str:
    """A hash that tells models apart. It reads a sample of each tensor, rounded to bf16."""
    digests = []
    for tensor in tensors:
        flat = tensor.detach().flatten()
        sample = flat[:: len(flat) // _SAMPLED_WEIGHTS | 1].cpu().bfloat16().float()
        digests.append(hashlib.sha256(sample.numpy().tobytes()).hexdigest())
    return hashlib.sha256(ascii([sorted(digests), *texts]).encode()).hexdigest()[:32]


@contextmanager
def loading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0]
        raise UsageError(
            f"cannot load the model {source!r} as a hub name, a folder or a run: {reason}"
        ) from error


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    with as_os_error():
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is damaged ({error}); remove that checkpoint's folder") from None


@contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors reports a full disk with an error class of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error
