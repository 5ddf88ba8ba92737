"""A language model with its tokenizer, on the best device, ready to sample and to learn."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtrl import launcher
from mtrl.config import ModelConfig, RunKeys, TrainConfig
from mtrl.launcher import ALONE, Ranks
from mtrl.models.engine import Engine, FlatEngine, Outputs
from mtrl.models.loading import (
    as_os_error,
    digest_of,
    load,
    narrows_weights,
    pick_device,
    uses_bf16,
)
from mtrl.models.lora import add_lora, save_adapter
from mtrl.models.memory import free_bytes, return_unused_memory, reuse_freed_memory
from mtrl.models.merging import merged_bytes, merged_linears
from mtrl.models.placement import Placement
from mtrl.models.products import narrow_frozen_weights
from mtrl.models.sampling import LocalSampler
from mtrl.models.sharding import Sharded, checkpoint_layers
from mtrl.models.tree.decoder import CudaCapture, Decoding
from mtrl.models.tree.engine import TreeEngine
from mtrl.models.tree.flex_attention import flex_fits
from mtrl.models.tree.probe import fastest_decoding, takes_trees
from mtrl.rollouts.renderer import Renderer
from mtrl.types import Row

_log = logging.getLogger("mtrl")
_HEAD, _BIAS = "value_head.weight", "value_head.bias"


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
        self.source = config.model
        self.narrow = not loaded and lora_rank != 0 and narrows_weights(config, self.device)
        """On a CPU: the frozen linear layers are in bf16, and all else is in float32."""
        self.bf16 = not self.narrow and uses_bf16(config.precision, self.device)
        """The whole model runs under autocast."""
        # Weights that learn stay in float32, or small updates would round away.
        self._dtype = torch.bfloat16 if self.bf16 and lora_rank != 0 else torch.float32
        self.tokenizer, self.model = loaded or self._load()
        vocabulary, template = len(self.tokenizer), self.tokenizer.chat_template
        self.digest = "" if loaded else digest_of(self.model.parameters(), vocabulary, template)
        """Of the model as it was loaded."""
        self.renderer = Renderer(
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
        self.engine = self._engine(config, training)
        self.placement = (
            Sharded(self.model, self.device, ranks, self.bf16)
            if shards
            else Placement(self.model, self.device, ranks)
        )
        self._has_sampled = False
        self.trainable = self.placement.trainable
        if training and self.device.type == "cpu":
            reuse_freed_memory()

    def autocast(self) -> AbstractContextManager[Any]:
        kind = self.model.device.type
        return torch.autocast(kind, torch.bfloat16) if self.bf16 else nullcontext()

    @contextmanager
    def sampler(self, version: int | None = None) -> Iterator[LocalSampler]:
        """A sampler for the weights as they are now. Its cache ends with the block."""
        first, self._has_sampled = not self._has_sampled, True
        return_unused_memory()
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.placement.gathered())
            stack.enter_context(self.autocast())
            if merged_bytes(self.model, self.bf16) < free_bytes(self.device) / 2:
                stack.enter_context(merged_linears(self.model, self.bf16))
            elif first:
                _log.warning("A merged copy of the model does not fit, so sampling is slower.")
            engine = self.engine
            if first and isinstance(engine, TreeEngine) and self.device.type == "cuda":
                engine.decoding = fastest_decoding(self.model, engine.decoding, CudaCapture)
            # Guessing costs the host more than it saves a GPU.
            yield LocalSampler(engine.decoder(), self.device.type != "cuda", version)

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        """The trained tokens' log-probs."""
        return self.autocasting(self.engine.score(rows, temperature, max_tokens))

    def autocasting(self, batches: Outputs) -> Outputs:
        """Autocast covers the forward pass that makes each batch, but not what its taker does."""
        return_unused_memory()
        while True:
            with self.autocast():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def share_frozen_weights(self, other: "Policy") -> None:
        """It shares them if both were loaded from one source, and differ only in their LoRA."""
        is_alike = (self.source, self.lora_rank) == (other.source, other.lora_rank)
        if not (self.lora_rank and is_alike) or isinstance(self.placement, Sharded):
            return
        self._shares_weights = other._shares_weights = True
        for own, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            if not own.requires_grad:
                own.data = theirs.data

    def copy_of_trainable(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(p.detach().clone()) for name, p in self.trainable.items()}

    def publish(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write the whole trainable `weights` for a server: a LoRA as an adapter, else a model."""
        if self.lora_rank:
            save_adapter(weights, self._peft, folder)
        else:
            sent = {name: w.detach().bfloat16() if self.bf16 else w for name, w in weights.items()}
            with as_os_error():
                self.model.save_pretrained(folder, state_dict=sent)

    @torch.no_grad()
    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write a model that plain transformers loads. This merges the LoRA, and ends training."""
        model, peft = self.model, self._peft
        if isinstance(self.placement, Sharded):  # one rank exports, from a whole copy on the CPU
            model = self._load()[1]
            peft = add_lora(model, self.lora_rank, 0) if self.lora_rank else None
            for name, tensor in weights.items():
                model.get_parameter(name).copy_(tensor)
        for own in model.parameters() if self._shares_weights else ():
            own.data = own.data.clone()  # the merge is in place
        if self.narrow:  # or the merge would round most of the LoRA away
            model.float()
        if peft is not None:
            peft.merge_and_unload()
        self._peft, self.trainable = None, {}
        with as_os_error():
            model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _load(self) -> tuple[Any, Any]:
        tokenizer, model = load(self.source, "auto" if self.narrow else self._dtype)
        if self.narrow:
            narrow_frozen_weights(model)
        return tokenizer, model

    def _engine(self, config: ModelConfig, training: RunKeys | None) -> Engine:
        with self.autocast():
            as_tree = config.prefix_tree and takes_trees(self.model)
        if training and training.gradient_checkpointing:
            checkpoint_layers(self.model)
        if not as_tree:
            if config.kv_cache_gb:
                _log.warning("kv_cache_gb has no effect without the prefix tree.")
            return FlatEngine(self.model)
        flex = bool(training and training.flex_attention and self.device.type == "cuda")
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        flex = flex and flex_fits(self.model.config.get_text_config(), self.device, dtype)
        cache_bytes = config.kv_cache_gb and 1e9 * config.kv_cache_gb
        return TreeEngine(self.model, flex, Decoding(cache_bytes=cache_bytes))


class Critic:
    """A value model: a copy of the policy's trainable weights, and a linear head."""

    def __init__(self, policy: Policy):
        self._policy, self.engine, self.placement = policy, policy.engine, policy.placement
        width = policy.model.get_output_embeddings().weight.shape[1]
        self.trainable = policy.copy_of_trainable() | {
            _HEAD: nn.Parameter(torch.zeros(width, device=policy.device)),
            _BIAS: nn.Parameter(torch.zeros(1, device=policy.device)),
        }

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        """The value before each trained token."""
        batches = self._policy.autocasting(self.engine.states(rows, max_tokens))
        with self.placement.swapped_in(self.trainable):
            for batch_rows, states, computed in batches:
                values = states.float() @ self.trainable[_HEAD] + self.trainable[_BIAS]
                yield batch_rows, values, computed
