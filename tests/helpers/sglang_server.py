"""A stand-in for SGLang 1.0: its arguments, its routes and its defaults, on a real model."""

from argparse import ArgumentParser

from stand_ins import Engine, Refusal

_CONTEXT = 512
_OPEN_ROUTES = ("/generate", "/server_info")
_SAMPLING_PARAMS = {
    "ebnf",
    *("max_new_tokens", "stop_token_ids", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "ignore_eos", "sampling_seed"),
}


class SGLangStandIn(Engine):
    def __init__(
        self,
        folder,
        admin_key=None,
        max_lora_rank=16,
        original_logprobs=False,
        keeps_weights=False,
        context=_CONTEXT,
    ):
        super().__init__(folder)
        self.admin_key, self.max_lora_rank, self.context = admin_key, max_lora_rank, context
        self.original_logprobs, self.keeps_weights = original_logprobs, keeps_weights
        self._cache_is_stale = False

    @staticmethod
    def parser():
        parser = ArgumentParser("sglang", exit_on_error=False, allow_abbrev=False)
        add = parser.add_argument
        add("command", choices=["serve"])
        add("model")
        add("--host", default="127.0.0.1")
        add("--port", type=int, default=30000)
        add("--grammar-backend", choices=["xgrammar", "outlines", "llguidance", "none"])
        add("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
        add("--tp-size", "--tensor-parallel-size", type=int, default=1)
        add("--log-level-http")
        add("--mem-fraction-static", type=float)
        add("--max-lora-rank", type=int)
        add("--lora-target-modules", nargs="*", choices=["all", "q_proj"])
        for switch in ("lora", "memory-saver", "weights-cpu-backup"):
            add(f"--enable-{switch}", action="store_true")
        return parser

    @classmethod
    def started_with(cls, flags, environment):
        takes_adapters = flags.enable_lora and flags.lora_target_modules == ["all"]
        return cls(
            flags.model,
            environment.get("SGLANG_ADMIN_API_KEY"),
            flags.max_lora_rank if takes_adapters else 0,
            "SGLANG_RETURN_ORIGINAL_LOGPROB" in environment,
            flags.enable_memory_saver and flags.enable_weights_cpu_backup,
        )

    def check_key(self, route, authorization):
        if route in _OPEN_ROUTES or (route == "/flush_cache" and not self.admin_key):
            return
        if not self.admin_key:
            raise Refusal(403, "This endpoint requires admin API key")
        if authorization != f"Bearer {self.admin_key}":
            raise Refusal(401, "Unauthorized")

    def routes(self):
        return {
            "/server_info": lambda: {"max_req_input_len": self.context - 6},
            "/generate": self._generate,
            "/load_lora_adapter": self._load,
            "/unload_lora_adapter": self._unload,
            "/update_weights_from_disk": self._update,
            "/flush_cache": self._flush,
            "/release_memory_occupation": self._release,
            "/resume_memory_occupation": self._resume,
        }

    def _generate(self, input_ids, sampling_params, return_logprob=False, lora_path=None):
        asked, room = sampling_params, sampling_params.get("max_new_tokens", 128)
        if asked.keys() - _SAMPLING_PARAMS:
            raise Refusal(400, f"unexpected keyword among {list(asked)}")
        if len(input_ids) > self.context - 6 or len(input_ids) + room > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        if self._cache_is_stale:
            raise Refusal(400, "the cached prefixes are of other weights")
        seed = asked.get("sampling_seed", 0)
        tokens, raw, tempered, _ = self.generate(
            lora_path or self.name, input_ids, room, seed, asked
        )
        logprobs = raw if self.original_logprobs else tempered
        entries = [[p, token, None] for p, token in zip(logprobs, tokens, strict=True)]
        meta = {"output_token_logprobs": entries} if return_logprob else {}
        return {"text": "", "output_ids": tokens, "meta_info": meta}

    def _load(self, lora_name, lora_path):
        if lora_name in self.models:
            raise Refusal(400, "already loaded")
        self.add_adapter(lora_name, lora_path, self.max_lora_rank)

    def _unload(self, lora_name):
        self.require_awake()
        if self.models.pop(lora_name, None) is None:
            raise Refusal(400, "does not exist")

    def _update(self, model_path, flush_cache=True):
        self.replace_weights(model_path)
        self._cache_is_stale = not flush_cache

    def _flush(self, timeout=0):
        self.require_awake()
        self._cache_is_stale = False

    def _release(self):
        if not self.keeps_weights:
            raise Refusal(400, "cannot release memory and keep the weights")
        self.asleep = True

    def _resume(self):
        self.asleep = False
