"""How to start an SGLang server, and its routes."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mtrl.errors import UsageError
from mtrl.sampling.sampler import Draw
from mtrl.sampling.servers.client import NO_FILTERS, InferenceClient, ServerSpec, checked_draws

_ADMIN = "its admin key in SGLANG_ADMIN_API_KEY, and the run's folder at the same path"
_FLUSH = "/flush_cache?timeout=60"  # with a timeout it waits for the scheduler to be idle
_STATIC_SHARE = 0.85  # SGLang's fraction leaves out activations and CUDA graphs
_NO_EXPERTS = (
    "SGLang cannot load a LoRA on the fused experts of a mixture; use vLLM, or --lora-rank 0"
)


class SGLang(InferenceClient):
    title, program = "SGLang", "sglang"
    remedies: ClassVar[Mapping[str, str]] = {
        "/load_lora_adapter": "it needs --enable-lora, --lora-target-modules all, "
        f"a --max-lora-rank of at least lora_rank, {_ADMIN}",
        "/update_weights_from_disk": f"it needs {_ADMIN}",
    }

    @staticmethod
    def arguments(spec: ServerSpec) -> list[str]:
        if spec.fused_experts:
            raise UsageError(_NO_EXPERTS)
        arguments = [
            f"--dtype={spec.dtype}",
            f"--tp-size={len(spec.gpus) or 1}",
            "--grammar-backend=llguidance",  # the masks that the trainer rebuilds
            "--log-level-http=warning",
        ]
        if spec.lora_rank:
            arguments += ["--enable-lora", f"--max-lora-rank={spec.lora_rank}"]
            arguments.append("--lora-target-modules=all")
        if spec.memory:
            share = _STATIC_SHARE * spec.memory.allowed / spec.memory.free
            arguments.append(f"--mem-fraction-static={share:.3f}")
        if spec.sleeps:  # without the backup, it would wake with no weights
            arguments += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        return arguments

    @staticmethod
    def environment(spec: ServerSpec, key: str) -> dict[str, str | None]:
        return {
            "SGLANG_ADMIN_API_KEY": key,
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": None,
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        }

    def context_limit(self) -> int | None:
        # The longest prompt is a few tokens short of the model's limit, or of the KV cache's.
        limit: int = self._ask(
            "/server_info", None, lambda reply: int(reply["max_req_input_len"]) + 1, method="GET"
        )
        return limit

    @staticmethod
    def under(grammar: str) -> dict[str, Any]:
        return {"ebnf": grammar}  # llguidance takes Lark under this name

    def complete(
        self,
        adapter: str | None,
        ids: Sequence[int],
        stop_ids: Collection[int],
        *,
        max_tokens: int,
        seed: int,
        **sampling: Any,
    ) -> list[Draw]:
        limits = {"max_new_tokens": max_tokens, "stop_token_ids": sorted(stop_ids)}
        request = {
            "input_ids": list(ids),
            "sampling_params": NO_FILTERS | limits | {"sampling_seed": seed} | sampling,
            "return_logprob": True,
            "lora_path": adapter,  # which takes the adapter's name
        }
        draws: list[Draw] = self._ask("/generate", request, _draws)
        return draws

    def check_logprobs(self, adapter: str | None, prompt: Sequence[int]) -> None:
        # So high a temperature makes all tokens equally likely.
        draws = self.complete(
            adapter, prompt, (), max_tokens=8, temperature=1e5, seed=0, ignore_eos=True
        )
        logprobs = [logprob for _, logprob in draws]
        if max(logprobs) - min(logprobs) > 0.1:
            raise UsageError(
                f"{self.name} reports log-probs from before the temperature; "
                "start it without SGLANG_RETURN_ORIGINAL_LOGPROB"
            )

    def load_adapter(self, name: str, folder: Path, fused_experts: bool) -> None:
        if fused_experts:
            raise UsageError(_NO_EXPERTS)
        self._order("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self._order("/unload_lora_adapter", {"lora_name": name}, retry=False)

    def load_weights(self, folder: Path) -> None:
        self._order("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})
        self._order(_FLUSH)

    def sleep(self) -> None:
        self._order(_FLUSH)  # it refuses to release memory unless it is idle
        self._order("/release_memory_occupation", {})

    def wake(self) -> None:
        self._order("/resume_memory_occupation", {})

    @staticmethod
    def _keys() -> tuple[str | None, str | None]:
        key = os.environ.get("SGLANG_API_KEY")
        return key, os.environ.get("SGLANG_ADMIN_API_KEY", key)


def _draws(reply: Any) -> list[Draw]:
    entries = reply["meta_info"]["output_token_logprobs"]
    return checked_draws((token, logprob) for logprob, token, *_ in entries)
