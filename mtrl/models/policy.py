"""A language model with its tokenizer, on the best device, ready to sample and to learn."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtrl import launcher
from mtrl.config import ModelConfig, RunKeys, TrainConfig
from mtrl.models.engine import Engine, Outputs
from mtrl.models.flat_engine import FlatEngine
from mtrl.models.flex_attention import flex_fits
from mtrl.models.layers import checkpoint_layers
from mtrl.models.loading import load, pick_device, uses_bf16
from mtrl.models.lora import add_lora, save_adapter
from mtrl.models.memory import reuse_freed_memory
from mtrl.models.merging import merged_linears
from mtrl.models.placement import Placement
from mtrl.models.probe import takes_trees
from mtrl.models.ranks import ALONE, Ranks
from mtrl.models.sampling import ModelSampler
from mtrl.models.sharding import Sharded
from mtrl.models.tensor_files import as_os_error
from mtrl.models.tree_engine import TreeEngine
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.sampler import Sampler
from mtrl.types import Row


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
        ranks: Ranks = ALONE,
    ):
        self.device, self.ranks, self.lora_rank = pick_device(config.device), ranks, lora_rank
        self.bf16, self.source = uses_bf16(config.precision, self.device), config.model
        # Weights that learn stay in float32, or small updates would round away.
        self._dtype = torch.bfloat16 if self.bf16 and lora_rank != 0 else torch.float32
        self.tokenizer, self.model = loaded or load(config.model, self._dtype)
        self.chat = ChatEncoder(
            self.tokenizer, self.model.generation_config.eos_token_id, config.max_observation_tokens
        )
        self.max_positions: int | None = getattr(
            self.model.config.get_text_config(), "max_position_embeddings", None
        )
        self._peft = add_lora(self.model, lora_rank, seed) if lora_rank else None
        self._shares_weights = False
        self.model.eval()

        training = config if isinstance(config, RunKeys) else None
        asks = isinstance(config, TrainConfig) and (config.fsdp or launcher.asks_for_fsdp())
        shards = asks and ranks.count > 1
        if not shards:  # else it may not fit there, and the engine is chosen on the CPU
            self.model.to(self.device)
        self.engine = self._engine(config.prefix_tree, training)
        self.placement = (Sharded if shards else Placement)(self.model, self.device, ranks)
        self.trainable = self.placement.trainable
        if training and self.device.type == "cpu":
            reuse_freed_memory()

    def autocast(self) -> AbstractContextManager[Any]:
        kind = self.model.device.type
        return torch.autocast(kind, torch.bfloat16) if self.bf16 else nullcontext()

    @contextmanager
    def sampler(self, temperature: float) -> Iterator[Sampler]:
        """A sampler for the weights as they are now. Its cache ends with the block."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.placement.gathered())
            stack.enter_context(self.autocast())
            if self.device.type == "cpu" and not self.bf16:  # bf16 would round a merged LoRA
                stack.enter_context(merged_linears(self.model))
            yield ModelSampler(self.engine.decoder(), temperature, self.device.type == "cpu")

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        """The trained tokens' log-probs."""
        return self.autocasting(self.engine.score(rows, temperature, max_tokens))

    def autocasting(self, batches: Outputs) -> Outputs:
        """Autocast covers the forward pass that makes each batch, but not what its taker does."""
        while True:
            with self.autocast():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def share_frozen_weights(self, other: "Policy") -> None:
        """Both were loaded from one source, and differ only in their LoRA."""
        self._shares_weights = other._shares_weights = True
        for own, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            if not own.requires_grad:
                own.data = theirs.data

    def copy_of_trainable(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(p.detach().clone()) for name, p in self.trainable.items()}

    def publish(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the whole trainable `weights` for a server: a LoRA as an adapter, else a model."""
        if self.lora_rank:
            save_adapter(weights, self.lora_rank, folder)
        else:
            sent = {name: w.detach().bfloat16() if self.bf16 else w for name, w in weights.items()}
            with as_os_error():
                self.model.save_pretrained(folder, state_dict=sent)

    @torch.no_grad()
    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write a model that plain transformers loads. This merges the LoRA, and ends training."""
        model, peft = self.model, self._peft
        if isinstance(self.placement, Sharded):  # one rank exports, from a whole copy on the CPU
            model = load(self.source, self._dtype)[1]
            peft = add_lora(model, self.lora_rank, 0) if self.lora_rank else None
            for name, tensor in weights.items():
                model.get_parameter(name).copy_(tensor)
        for own in model.parameters() if self._shares_weights else ():
            own.data = own.data.clone()  # the merge is in place
        if peft is not None:
            peft.merge_and_unload()
        self._peft, self.trainable = None, {}
        with as_os_error():
            model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _engine(self, prefix_tree: bool, training: RunKeys | None) -> Engine:
        checkpointed = bool(training and training.gradient_checkpointing)
        if checkpointed:
            checkpoint_layers(self.model)
        with self.autocast():
            if not (prefix_tree and takes_trees(self.model)):
                return FlatEngine(self.model)
        flex = bool(training and training.flex_attention and self.device.type == "cuda")
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        flex = flex and flex_fits(self.model.config.get_text_config(), self.device, dtype)
        return TreeEngine(self.model, flex, checkpointed)
