"""How to start a vLLM server, and its routes."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from mtrl.errors import EnvFailure, UsageError
from mtrl.sampling.sampler import Draw
from mtrl.sampling.servers.client import (
    NO_FILTERS,
    RETRIES,
    InferenceClient,
    ServerSpec,
    checked_draws,
)

_RESET, _RESETS, _SECONDS_BETWEEN_RESETS = "/reset_prefix_cache?reset_running_requests=true", 5, 0.5
_INSIDE = str(Path(__file__).with_name("inside"))
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # --max-lora-rank takes no others


class VLLM(InferenceClient):
    title, program = "vLLM", "vllm"
    remedies: ClassVar[Mapping[str, str]] = {
        "/v1/load_lora_adapter": "it needs --enable-lora, a --max-lora-rank of at least lora_rank, "
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and the run's folder at the same path; for a mixture "
        "of experts, twice that rank and --enable-mixed-moe-lora-format",
        "/collective_rpc": "it needs VLLM_SERVER_DEV_MODE=1, and the run's folder at the same path",
    }

    @staticmethod
    def arguments(spec: ServerSpec) -> list[str]:
        arguments = [
            f"--dtype={spec.dtype}",
            f"--max-model-len={spec.context or 'auto'}",
            f"--tensor-parallel-size={len(spec.gpus) or 1}",
            "--logprobs-mode=processed_logprobs",
            "--generation-config=vllm",  # a model's own may cap the tokens of a turn
            "--structured-outputs-config.backend=guidance",  # the masks that the trainer rebuilds
            "--disable-uvicorn-access-log",
            "--middleware=mtrl_key_check.OnEveryRoute",
        ]
        if spec.lora_rank:
            # PEFT doubles the rank where an expert's gate and up projections are fused.
            needed = spec.lora_rank * (2 if spec.fused_experts else 1)
            if needed > _LORA_RANKS[-1]:
                raise UsageError(
                    f"lora_rank: vLLM serves ranks up to {_LORA_RANKS[-1]}, and this LoRA needs "
                    f"{needed}"
                )
            rank = next(rank for rank in _LORA_RANKS if rank >= needed)
            arguments += ["--enable-lora", f"--max-lora-rank={rank}"]
            arguments.append(f"--max-loras={spec.adapters}")
        if spec.fused_experts:  # without it, vLLM ignores is_3d_lora_weight
            arguments.append("--enable-mixed-moe-lora-format")
        if spec.memory:
            share = spec.memory.allowed / spec.memory.total
            arguments.append(f"--gpu-memory-utilization={share:.3f}")
        if spec.sleeps:
            arguments.append("--enable-sleep-mode")
        return arguments

    @staticmethod
    def environment(spec: ServerSpec, key: str) -> dict[str, str | None]:
        return {
            "VLLM_API_KEY": key,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _INSIDE])),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",  # its workers would listen on an outward address
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if spec.lora_rank else None,
            "VLLM_SERVER_DEV_MODE": "1" if spec.sleeps or spec.lora_rank == 0 else None,
        }

    def context_limit(self) -> int | None:
        return self._base_model[1]

    @staticmethod
    def under(grammar: str) -> dict[str, Any]:
        return {"structured_outputs": {"grammar": grammar}}

    def complete(
        self, adapter: str | None, ids: Sequence[int], stop_ids: Collection[int], **sampling: Any
    ) -> list[Draw]:
        request = {
            "model": adapter or self._base_model[0],
            "prompt": list(ids),
            "stop_token_ids": sorted(stop_ids),
            "return_token_ids": True,
            "logprobs": 0,
        }
        draws: list[Draw] = self._ask("/v1/completions", request | NO_FILTERS | sampling, _draws)
        return draws

    def check_logprobs(self, adapter: str | None, prompt: Sequence[int]) -> None:
        # Once it is filtered down to one token, a distribution gives that token a log-prob of 0.
        draws = self.complete(adapter, prompt, (), max_tokens=1, temperature=1, seed=0, top_k=1)
        if draws[0][1] < -1e-4:
            raise UsageError(
                f"{self.name} reports log-probs from before the temperature; "
                "start it with --logprobs-mode processed_logprobs"
            )

    def load_adapter(self, name: str, folder: Path, fused_experts: bool) -> None:
        # In place, so that a retry may follow a load whose answer was lost.
        request = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        layout = {"is_3d_lora_weight": True} if fused_experts else {}
        self._order("/v1/load_lora_adapter", request | layout)

    def unload_adapter(self, name: str) -> None:
        self._order("/v1/unload_lora_adapter", {"lora_name": name}, retry=False)

    def load_weights(self, folder: Path) -> None:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._order("/collective_rpc", request)
        for _ in range(_RESETS):  # it declines while a request still holds blocks
            if self._send(self._admin, _RESET, None, _was_reset, RETRIES, "POST") is not False:
                return
            self.closed.wait(_SECONDS_BETWEEN_RESETS)
        raise EnvFailure(f"{self.name} did not drop the prefixes that it cached under old weights")

    def sleep(self) -> None:
        self._order("/sleep?level=1")  # the weights wait in main memory

    def wake(self) -> None:
        self._order("/wake_up")

    @staticmethod
    def _keys() -> tuple[str | None, str | None]:
        key = os.environ.get("VLLM_API_KEY")
        return key, key

    @cached_property
    def _base_model(self) -> tuple[str, int | None]:
        """The name that it serves its model under, and the longest context that it takes."""
        listing = self._ask("/v1/models", None, lambda reply: reply, method="GET")
        try:
            card = next(card for card in listing["data"] if not card.get("parent"))
            return str(card["id"]), card.get("max_model_len")
        except (LookupError, TypeError, AttributeError, StopIteration):
            raise UsageError(f"{self.name} lists no model at /v1/models") from None


def _was_reset(reply: Any) -> Any:
    """Earlier versions answer with no body."""
    return reply.get("success") if isinstance(reply, dict) else None


def _draws(reply: Any) -> list[Draw]:
    choice = reply["choices"][0]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    return checked_draws(zip(tokens, logprobs, strict=True))
