"""A language model with its tokenizer, on the best device, ready to sample and to learn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from mtrl.config import ModelConfig
from mtrl.errors import UsageError
from mtrl.models.engine import Engine
from mtrl.models.flat_engine import FlatEngine
from mtrl.models.merging import merged_linears
from mtrl.models.probe import choose_engine
from mtrl.models.sampling import ModelSampler
from mtrl.models.tensor_files import as_os_error, load_into, save_tensors
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.sampler import Sampler
from mtrl.types import Row

_T = TypeVar("_T")


class Policy:
    """The model stays in eval mode for good, so that no dropout parts sampler from trainer.

    `lora_rank` 0 trains every weight, and None trains none. `loaded` is a tokenizer and a model
    to use in place of `config.model`.
    """

    def __init__(
        self,
        config: ModelConfig,
        lora_rank: int | None = None,
        seed: int = 0,
        loaded: tuple[Any, Any] | None = None,
    ):
        self.device = pick_device(config.device)
        self.bf16 = config.precision == "bf16" or (
            config.precision == "auto"
            and self.device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # Weights that learn stay in float32, or small updates would round away.
        dtype = torch.bfloat16 if self.bf16 and lora_rank != 0 else torch.float32
        self.tokenizer, self.model = loaded or _load(config.model, dtype)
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
        return torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext()

    @contextmanager
    def sampler(self, temperature: float) -> Iterator[Sampler]:
        """A sampler for the weights as they are now. Its cache ends with the block."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.autocast())
            if self.device.type == "cpu" and not self.bf16:  # bf16 would round a merged LoRA
                stack.enter_context(merged_linears(self.model))
            yield ModelSampler(self.engine.decoder(), temperature)

    def outputs(
        self, rows: Sequence[Row], temperature: float, max_tokens: int
    ) -> Iterator[tuple[list[Row], Tensor, int]]:
        """Micro-batches: their rows, the trained tokens' log-probs, and tokens computed."""
        return each_within(self.autocast, self.engine.score(rows, temperature, max_tokens))

    def copy_of_trainable(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(p.detach().clone()) for name, p in self.trainable.items()}

    @contextmanager
    def wearing(self, weights: Mapping[str, nn.Parameter]) -> Iterator[None]:
        """Run with other trainable weights. So a critic or a reference shares the frozen ones."""
        stand_ins = {id(own): weights[name] for name, own in self.trainable.items()}
        places = [
            (module, name, own)
            for module in self.model.modules()
            for name, own in module.named_parameters(recurse=False)
            if id(own) in stand_ins
        ]
        try:
            for module, name, own in places:
                setattr(module, name, stand_ins[id(own)])
            yield
        finally:
            for module, name, own in places:
                setattr(module, name, own)

    def save_trainable(self, path: Path) -> None:
        save_tensors(self.trainable, path)

    def load_trainable(self, path: Path) -> None:
        load_into(self.trainable, path)

    def export(self, folder: Path) -> None:
        """Write a model that plain transformers loads. This merges the LoRA, and ends training."""
        if self._peft is not None:
            self._peft.merge_and_unload()
            self._peft, self.trainable = None, {}
        with as_os_error():
            self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def each_within(
    context: Callable[[], AbstractContextManager[Any]], batches: Iterator[_T]
) -> Iterator[_T]:
    """The context covers the forward pass that makes each batch, but not what its taker does."""
    while True:
        with context():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def pick_device(name: str) -> torch.device:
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
