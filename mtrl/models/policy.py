"""A language model with its tokenizer, on the best device, ready to sample and to learn."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtrl.chat.grammars.masks import masks_of
from mtrl.chat.renderers.choice import renderer_for
from mtrl.config.commands import ModelConfig, RunKeys, TrainConfig
from mtrl.errors import UsageError, warn_once
from mtrl.models.engine import Engine, FlatEngine, Outputs
from mtrl.models.loading import (
    as_os_error,
    copy_processor_files,
    digest_of,
    is_multimodal,
    is_quantized,
    load_model,
    load_tokenizer,
    narrows_weights,
    pick_device,
    uses_bf16,
)
from mtrl.models.local_sampler import LocalSampler
from mtrl.models.lora import Adapter, add_lora, dropping_out, lora_config, save_adapter, weight_size
from mtrl.models.memory import free_bytes, pass_tokens, return_unused_memory, reuse_freed_memory
from mtrl.models.merging import merged_bytes, merged_linears, round_without_bias
from mtrl.models.packing import drop_packed_weights, pack_frozen_weights, share_packed_weights
from mtrl.models.placement import Placement
from mtrl.models.products import narrow_frozen_weights
from mtrl.models.sharding import Sharded, checkpoint_layers
from mtrl.models.tree.decoder import Decoding
from mtrl.models.tree.engine import TreeEngine
from mtrl.models.tree.graphs import CudaCapture
from mtrl.models.tree.probe import fastest_decoding, fastest_engine, use_kernels, use_short_passes
from mtrl.rows import Row
from mtrl.runs.folder import TRAINED_ON
from mtrl.runtime import launcher
from mtrl.runtime.launcher import ALONE, Ranks

_log = logging.getLogger("mtrl")
_HEAD, _BIAS = "value_head.weight", "value_head.bias"


class Policy:
    """The model always stays in eval mode, so that sampling and training see the same network.

    `lora_rank` 0 trains every weight, and None trains none. `shape` holds the LoRA's other
    settings, if `config` does not. `loaded` is a tokenizer and a model to use in place of
    `config.model`, and `weights` replace that model's own.
    """

    def __init__(
        self,
        config: ModelConfig,
        lora_rank: int | None = None,
        seed: int = 0,
        loaded: tuple[Any, Any] | None = None,
        ranks: Ranks = ALONE,
        shape: RunKeys | None = None,
        weights: Mapping[str, Tensor] | None = None,
    ):
        self.device, self.ranks = pick_device(config.device), ranks
        if self.device.type == "cuda":  # it plans anew for each length, and ours seldom come back
            torch.backends.cuda.enable_cudnn_sdp(False)
        training = config if isinstance(config, RunKeys) else None
        adapter = None if loaded else Adapter.at(config.model)
        self.source = adapter.base if adapter else config.model
        continued = adapter if adapter and lora_rank != 0 and adapter.is_a_plain_lora else None
        self._merged_adapter, self._given_weights = None if continued else adapter, weights
        self._lora = _lora_for(lora_rank, shape or training, continued)
        self.lora_rank: int | None = self._lora.r if self._lora else lora_rank
        self.quantized = not loaded and (config.load_in_4bit or is_quantized(self.source))
        if self.quantized and (self.lora_rank == 0 or not self.is_as_its_source):
            raise UsageError(
                "weights in 4 bits cannot be changed: train a LoRA on them, or a plain LoRA further"
            )
        may_narrow = not (loaded or self.quantized) and lora_rank != 0
        self.narrow = may_narrow and narrows_weights(config.precision, self.device)
        """On a CPU: the frozen linear layers are in bf16, and all else is in float32."""
        self.bf16 = not self.narrow and uses_bf16(config.precision, self.device)
        """The whole model runs under autocast."""
        # Weights that learn stay in float32, or small updates would round away.
        self._dtype = torch.bfloat16 if self.bf16 and lora_rank != 0 else torch.float32
        self.tokenizer, self.model = loaded or (
            load_tokenizer(config.model, self.source),
            self._load(),
        )
        vocabulary, template = len(self.tokenizer), self.tokenizer.chat_template
        self.digest = "" if loaded else digest_of(self.model.parameters(), vocabulary, template)
        """It identifies the weights and the tokenizer as they were loaded."""
        self.weight_size = (
            weight_size(self.model) if training and lora_rank and not loaded else None
        )
        self.renderer = renderer_for(
            self.tokenizer, self.model.generation_config.eos_token_id, config
        )
        self.max_positions: int | None = getattr(
            self.model.config.get_text_config(), "max_position_embeddings", None
        )
        if self._lora:
            self._lora.lora_dropout = training.lora_dropout if training else 0.0
        self._peft = add_lora(self.model, self._lora, seed) if self._lora else None
        if continued:
            continued.load_into(self._peft)
            learned = (weight for weight in self.model.parameters() if weight.requires_grad)
            self.digest = digest_of(learned, self.digest)
        self._shares_weights = False
        self.model.eval()

        asks = isinstance(config, TrainConfig) and (config.fsdp or launcher.asks_for_fsdp())
        shards = asks and ranks.count > 1
        if shards and self.quantized:
            raise UsageError("fsdp cannot divide weights that are in 4 bits")
        if not shards:  # else it may not fit there, and the engine is chosen on the CPU
            self.model.to(self.device)
        self.engine = self._engine(config, training)
        self.placement = (
            Sharded(self.model, self.device, ranks, self.bf16)
            if shards
            else Placement(self.model, self.device, ranks)
        )
        if lora_rank != 0 and not (loaded or shards or self.bf16 or self.narrow):
            pack_frozen_weights(self.model)
        is_plain = training and not (training.gradient_checkpointing or training.lora_dropout)
        if is_plain and self._lora and not shards and isinstance(self.engine, TreeEngine):
            with self.autocast():
                use_short_passes(self.model, self.engine, CudaCapture)
        self.pass_tokens = pass_tokens(self.model, self.device, self.bf16)
        """The default of `micro_batch_tokens`."""
        self._has_sampled = False
        self.trainable = self.placement.trainable
        if training and self.device.type == "cpu":
            reuse_freed_memory()

    @property
    def is_as_its_source(self) -> bool:
        """Whether its base weights are those that `source` names, with nothing merged in."""
        return not (self._merged_adapter or self._given_weights)

    @property
    def has_an_adapter(self) -> bool:
        return bool(self.lora_rank) and self.is_as_its_source

    def dropping_out(self, seed: int) -> AbstractContextManager[None]:
        has_dropout = self._lora and self._lora.lora_dropout
        return dropping_out(self.model, seed) if has_dropout else nullcontext()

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
                engine.decoding = fastest_decoding(self.model, engine.decoding, CudaCapture())
            # Speculative decoding costs the host more time than it saves a GPU.
            yield LocalSampler(engine.decoder(), self.device.type != "cuda", version, self.renderer)

    def outputs(self, rows: Sequence[Row], temperature: float, max_tokens: int) -> Outputs:
        """The trained tokens' log-probs, each among the tokens that its grammar allowed."""
        for row in (row for row in rows if row.bound_turns and not row.masks):
            row.masks = [mask for turn in row.bound_turns for mask in masks_of(turn, self.renderer)]
        return self.autocasting(self.engine.score(rows, temperature, max_tokens))

    def autocasting(self, batches: Outputs) -> Outputs:
        """Autocast covers each batch's forward pass, but not the caller's loss and backward."""
        return_unused_memory()
        while True:
            with self.autocast():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def return_gpu_memory(self) -> None:
        """For a server on the same GPU."""
        if isinstance(self.engine, TreeEngine) and self.engine.short_passes:
            self.engine.short_passes.release()
        torch.cuda.empty_cache()

    def share_frozen_weights(self, other: "Policy") -> None:
        """This has no effect unless the two policies differ only in their LoRA's weights."""
        is_alike = (self.source, self._lora) == (other.source, other._lora)
        is_whole = not (self.quantized or isinstance(self.placement, Sharded))
        if not (is_alike and is_whole and self.has_an_adapter and other.has_an_adapter):
            return
        self._shares_weights = other._shares_weights = True
        for weight, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            if not weight.requires_grad:
                weight.data = theirs.data
        share_packed_weights(self.model, other.model)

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
        if isinstance(self.placement, Sharded) or self.quantized:
            # One rank exports, from a whole copy. In 4 bits, a merge would round the LoRA away.
            self.model = self._load().dequantize() if self.quantized else self._load()
            self._peft = add_lora(self.model, self._lora, 0) if self._lora else None
            for name, tensor in weights.items():
                self.model.get_parameter(name).copy_(tensor)
        model = self.merged()
        ends = sorted(self.renderer.end_ids)
        model.generation_config.eos_token_id = ends if len(ends) > 1 else ends[0]
        with as_os_error():
            model.save_pretrained(folder)
        self.save_tokenizer(folder)
        if is_multimodal(model.config):
            copy_processor_files(self.source, folder)

    @torch.no_grad()
    def merged(self) -> Any:
        """The model with its LoRA merged in for good."""
        drop_packed_weights(self.model)
        for weight in self.model.parameters() if self._shares_weights else ():
            weight.data = weight.data.clone()  # the merge is in place
        if self.narrow or self._peft is not None:  # bf16 would round most of the LoRA away
            self.model.cpu().float()
        if self._peft is not None:
            self._peft.merge_and_unload()
        self._peft, self.trainable = None, {}
        return self.model

    def save_tokenizer(self, folder: Path) -> None:
        """The saved templates write prompts and parse turns as training did."""
        tokenizer = copy(self.tokenizer)
        tokenizer.chat_template = self.renderer.serving_template()
        tokenizer.response_template = self.renderer.response_template
        tokenizer.save_pretrained(folder)

    def _load(self) -> Any:
        # A merged LoRA lies mostly below bf16's last bit, so rounding to the nearest would lose it.
        is_narrowed = self.narrow or self._dtype == torch.bfloat16
        is_merged = is_narrowed and not self.quantized and Path(self.source, TRAINED_ON).is_file()
        is_changed = is_merged or not self.is_as_its_source
        dtype = torch.float32 if is_changed else self._dtype
        place = self.device if self.quantized else None
        model = load_model(self.source, "auto" if self.narrow and not is_changed else dtype, place)
        if self._merged_adapter:
            model = self._merged_adapter.merged_into(model)
        if self._given_weights:
            model.load_state_dict(self._given_weights)
        if is_changed and is_narrowed:
            round_without_bias(model)
        if self.narrow:
            narrow_frozen_weights(model)
        elif is_changed:
            for weight in model.parameters():
                weight.data = weight.data.to(self._dtype)
        if is_multimodal(model.config):  # no text reaches the rest
            model.requires_grad_(False)
            model.get_decoder().requires_grad_()
            model.get_output_embeddings().requires_grad_()
        return model

    def _engine(self, config: ModelConfig, training: RunKeys | None) -> Engine:
        with self.autocast():
            engine = fastest_engine(self.model) if config.prefix_tree else FlatEngine(self.model)
        if training and training.gradient_checkpointing:
            checkpoint_layers(self.model)
        if isinstance(engine, TreeEngine):
            engine.decoding = Decoding(cache_bytes=config.kv_cache_gb and 1e9 * config.kv_cache_gb)
            if self.device.type == "cuda":
                dtype = torch.bfloat16 if self.bf16 else torch.float32
                with self.autocast():
                    use_kernels(self.model, engine, self.device, dtype)
        elif config.kv_cache_gb:
            _log.warning("kv_cache_gb has no effect without the prefix tree.")
        return engine


def _lora_for(rank: int | None, shape: RunKeys | None, continued: Adapter | None) -> Any:
    if not continued:
        return lora_config(rank, shape) if rank else None
    kept = deepcopy(continued.config)
    kept.inference_mode, kept.task_type = False, None
    if rank and shape and (rank != kept.r or shape.lora_alpha or shape.lora_target_modules):
        warn_once(
            f"Note: the LoRA {continued.source} is trained further, so it keeps its own shape."
        )
    return kept


class Critic:
    """A value model: a copy of the policy's trainable weights, and a linear head."""

    def __init__(self, policy: Policy):
        self._policy, self.engine, self.placement = policy, policy.engine, policy.placement
        self.pass_tokens = policy.pass_tokens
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
