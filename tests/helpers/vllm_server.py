"""A stand-in for vLLM 0.35: its arguments, its routes and its defaults, on a real model."""

from argparse import ArgumentParser

import torch
from stand_ins import Engine, Refusal, free_port, has_fused_experts, listening
from transformers import AutoTokenizer

__all__ = ["VLLMStandIn", "free_port", "stand_in"]


class VLLMStandIn(Engine):
    """It has vLLM's defaults for a request, so whatever a client forgets to ask for shows."""

    def __init__(
        self,
        folder,
        processed_logprobs=True,
        lora=True,
        max_model_len=512,
        max_lora_rank=16,
        mixed_moe=False,
        dev_mode=True,
        sleep_mode=False,
        key=None,
        ignored=None,
    ):
        super().__init__(folder, ignored)
        self.processed, self.lora, self.max_model_len = processed_logprobs, lora, max_model_len
        self.max_lora_rank, self.mixed_moe = max_lora_rank, mixed_moe
        self.dev_mode, self.sleep_mode, self.key = dev_mode, sleep_mode, key

    @staticmethod
    def parser():
        parser = ArgumentParser("vllm", exit_on_error=False, allow_abbrev=False)
        add = parser.add_argument
        add("command", choices=["serve"])
        add("model")
        add("--host")
        add("--middleware")
        add("--structured-outputs-config.backend", choices=["auto", "xgrammar", "guidance"])
        add("--port", type=int, default=8000)
        add("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
        add("--max-model-len", default="auto")
        add("--tensor-parallel-size", type=int, default=1)
        add("--logprobs-mode", choices=["raw_logprobs", "processed_logprobs"])
        add("--generation-config", default="auto")
        add("--gpu-memory-utilization", type=float)
        add("--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512], default=16)
        add("--max-loras", type=int, default=1)
        for switch in ("lora", "mixed-moe-lora-format", "sleep-mode"):
            add(f"--enable-{switch}", action="store_true")
        add("--disable-uvicorn-access-log", action="store_true")
        return parser

    @classmethod
    def started_with(cls, flags, environment):
        return cls(
            flags.model,
            flags.logprobs_mode == "processed_logprobs",
            flags.enable_lora and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in environment,
            512 if flags.max_model_len == "auto" else int(flags.max_model_len),
            flags.max_lora_rank,
            flags.enable_mixed_moe_lora_format,
            environment.get("VLLM_SERVER_DEV_MODE") == "1",
            flags.enable_sleep_mode,
            environment.get("VLLM_API_KEY"),
        )

    def check_key(self, route, authorization):
        if self.key and route.startswith("/v1") and authorization != f"Bearer {self.key}":
            raise Refusal(401, "Unauthorized")

    def routes(self):
        routes = {"/v1/models": self._cards, "/v1/completions": self._complete}
        routes["/tokenize"] = self._tokenize
        if self.lora:
            routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if self.dev_mode:
            routes |= {
                "/collective_rpc": self._call,
                "/reset_prefix_cache": lambda reset_running_requests: {"success": True},
                "/sleep": self._sleep,
                "/wake_up": self._wake,
            }
        return routes

    def _cards(self):
        base = {"id": self.name, "parent": None, "max_model_len": self.max_model_len}
        adapters = [{"id": name, "parent": self.name} for name in self.models if name != self.name]
        return {"data": [base, *adapters]}

    def _load(self, lora_name, lora_path, load_inplace=False, is_3d_lora_weight=False):
        if lora_name in self.models and not load_inplace:
            raise Refusal(400, "already loaded")
        self.add_adapter(lora_name, lora_path, self.max_lora_rank)
        if has_fused_experts(lora_path) and not (self.mixed_moe and is_3d_lora_weight):
            del self.models[lora_name]
            raise Refusal(400, "the adapter has fused 3D MoE weights, but the wrapper is 2D")

    def _unload(self, lora_name):
        self.require_awake()
        if self.models.pop(lora_name, None) is None:
            raise Refusal(404, "cannot be found")

    def _call(self, method, kwargs):
        assert method == "reload_weights"
        self.replace_weights(kwargs["weights_path"])

    def _sleep(self, level="1"):
        if not self.sleep_mode or level != "1":  # level 2 would discard the weights
            raise Refusal(400, "cannot sleep and keep the weights")
        self.asleep = True

    def _wake(self):
        self.asleep = False

    def _tokenize(self, model, prompt, add_special_tokens=True):
        tokenizer = AutoTokenizer.from_pretrained(model)
        return {"tokens": tokenizer.encode(prompt, add_special_tokens=add_special_tokens)}

    @torch.no_grad()
    def _of_the_prompt(self, model, prompt):
        logprobs = self.models[model](torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
        return [None, *logprobs[range(len(prompt) - 1), prompt[1:]].tolist()]

    def _complete(self, model, prompt, max_tokens=16, seed=0, **asked):
        if len(prompt) + max_tokens > self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len}.")
        tokens, raw, _, processed = self.generate(model, prompt, max_tokens, seed, asked)
        logprobs = {"token_logprobs": processed if self.processed else raw}
        if asked.get("echo"):
            logprobs["token_logprobs"][:0] = self._of_the_prompt(model, prompt)
        choice = {
            "token_ids": tokens if asked.get("return_token_ids") else None,
            "logprobs": None if asked.get("logprobs") is None else logprobs,
        }
        return {"choices": [choice]}


def stand_in(folder, **settings):
    return listening(VLLMStandIn(folder, **settings))
