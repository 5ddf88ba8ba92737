"""A language model with its tokenizer, on the best device, ready to sample and to learn."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mtrl.config import ModelConfig
from mtrl.errors import UsageError
from mtrl.models.engine import Engine
from mtrl.models.flat_engine import FlatEngine
from mtrl.models.merging import merged_linears
from mtrl.models.probe import choose_engine
from mtrl.models.sampling import ModelSampler
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.sampler import Sampler


class Policy:
    """The model stays in eval mode for good, so that no dropout parts sampler from trainer.

    `lora_rank` 0 trains every weight, and None trains none.
    """

    def __init__(self, config: ModelConfig, lora_rank: int | None = None, seed: int = 0):
        self.device = _pick_device(config.device)
        self._bf16 = config.precision == "bf16" or (
            config.precision == "auto"
            and self.device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # Weights that learn stay in float32, or small updates would round away.
        dtype = torch.bfloat16 if self._bf16 and lora_rank != 0 else torch.float32
        self.tokenizer, self.model = _load(config.model, dtype)
        self.chat = ChatEncoder(
            self.tokenizer, self.model.generation_config.eos_token_id, config.max_observation_tokens
        )
        self._peft = _add_lora(self.model, lora_rank, seed) if lora_rank else None
        self.model.to(self.device).eval()
        self.trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.max_positions: int | None = getattr(
            self.model.config.get_text_config(), "max_position_embeddings", None
        )
        with self.autocast():
            self.engine: Engine = (choose_engine if config.prefix_tree else FlatEngine)(self.model)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    @contextmanager
    def sampler(self, temperature: float) -> Iterator[Sampler]:
        """A sampler for the weights as they are now. Its cache ends with the block."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.autocast())
            if self.device.type == "cpu" and not self._bf16:  # bf16 would round a merged LoRA
                stack.enter_context(merged_linears(self.model))
            yield ModelSampler(self.engine.decoder(), temperature)

    def save_trainable(self, path: Path) -> None:
        save_tensors({name: p.detach() for name, p in self.trainable.items()}, path)

    def load_trainable(self, path: Path) -> None:
        saved = load_tensors(path)
        shapes = {name: tensor.shape for name, tensor in saved.items()}
        if shapes != {name: parameter.shape for name, parameter in self.trainable.items()}:
            raise UsageError(f"{path} holds the weights of another model")
        self.model.load_state_dict(saved, strict=False)

    def export(self, folder: Path) -> None:
        """Write a model that plain transformers loads. This merges the LoRA, and ends training."""
        if self._peft is not None:
            self._peft.merge_and_unload()
            self._peft, self.trainable = None, {}
        with _as_os_error():
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    with _as_os_error():
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is damaged ({error}); remove that checkpoint's folder") from None


@contextmanager
def _as_os_error() -> Iterator[None]:
    """safetensors reports a full disk with an error class of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, available in present.items() if available)
    if not present[name]:
        raise UsageError(f"device: this machine has no {name}")
    return torch.device(name)


def _load(source: str, dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0]
        raise UsageError(
            f"cannot load the model {source!r} as a hub name, a folder or a run: {reason}"
        ) from error
    return tokenizer, model


def _add_lora(model: Any, rank: int, seed: int) -> Any:
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]):  # the model is still on the CPU
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, lora)
