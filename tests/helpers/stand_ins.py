"""What the stand-ins for vLLM and SGLang share: a real model behind HTTP on loopback."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import torch
from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

_QUERY_KEYS = ("level", "timeout", "reset_running_requests")  # the real ones ignore unknown keys


class Refusal(Exception):
    """Of a status and a message."""


class Engine:
    """A subclass gives `routes` and `check_key`. `ignored` is a pattern in LoRA weights to drop."""

    def __init__(self, folder, ignored=None):
        self.name, self.ignored, self.asleep = str(folder), ignored, False
        self.models = {self.name: AutoModelForCausalLM.from_pretrained(folder)}
        self.requests = []
        self.before = lambda route, body: None
        """Tests may wait here, or raise a Refusal."""
        self._one_at_a_time = threading.Lock()

    def answer(self, route, body, authorization):
        if route == "/health":
            return None
        self.authorization = authorization
        self.check_key(route, authorization)
        self.requests.append((route, body))
        self.before(route, body)
        if route not in (routes := self.routes()):
            raise Refusal(404, "Not Found")
        with self._one_at_a_time:
            return routes[route](**body)

    @cached_property
    def vocabulary(self):
        tokenizer = AutoTokenizer.from_pretrained(self.name)
        return from_tokenizer(tokenizer, self.models[self.name].config.vocab_size)

    def require_awake(self):
        """The real ones would hang or crash, which a test could not tell from slowness."""
        if self.asleep:
            raise Refusal(400, "the server is asleep")

    def add_adapter(self, name, path, max_rank):
        self.require_awake()
        if not Path(path, "adapter_config.json").is_file():
            raise Refusal(404, "no adapter found")
        config = json.loads(Path(path, "adapter_config.json").read_text())
        base, weights = deepcopy(self.models[self.name]), adapter_weights(path)
        if (rank := config["r"] * (1 + has_fused_experts(path))) > max_rank:
            raise Refusal(400, f"LoRA rank {rank} is greater than max_lora_rank {max_rank}.")
        if has_fused_experts(path):  # vLLM goes by the tensors' names, and not by the config
            same = {key: config[key] for key in ("r", "lora_alpha")}
            model = get_peft_model(base, LoraConfig(target_modules="all-linear", **same))
            set_peft_model_state_dict(model, weights)
        else:
            model = PeftModel.from_pretrained(base, path)
        for key, tensor in model.named_parameters():
            if self.ignored and self.ignored in key and "lora_B" in key:
                tensor.data.zero_()
        self.models[name] = model

    def replace_weights(self, path):
        self.require_awake()
        self.models[self.name] = AutoModelForCausalLM.from_pretrained(path)

    @torch.no_grad()
    def generate(self, model, prompt, max_tokens, seed, asked):
        """Each token, with its log-probs: raw, after the temperature, and after the filter too."""
        self.require_awake()
        if model not in self.models:
            raise Refusal(404, f"The model `{model}` does not exist.")
        network, generator = self.models[model], torch.Generator().manual_seed(seed)
        defaults = network.generation_config
        temperature = asked.get("temperature", defaults.temperature or 1)
        top_k = asked.get("top_k", defaults.top_k or -1)
        stops = set(asked.get("stop_token_ids", ()))
        stops |= set() if asked.get("ignore_eos") else {defaults.eos_token_id}

        matcher = None
        if grammar := asked.get("ebnf") or asked.get("structured_outputs", {}).get("grammar"):
            matcher = LLMatcher(self.vocabulary, grammar_from("ebnf", grammar))

        tokens, logprobs, cache = [], [], None
        while len(tokens) < max_tokens and not stops.intersection(tokens[-1:]):
            output = network(input_ids=torch.tensor([tokens[-1:] or prompt]), cache=cache)
            cache, raw = output.cache, output.logits[0, -1]
            if matcher:
                matcher.consume_tokens(tokens[-1:])
                allowed = torch.tensor(list(matcher.compute_logit_bias()))
                raw = raw.masked_fill(allowed[: len(raw)] == 0, -torch.inf)
            filtered = tempered = raw / (temperature or 1)
            if top_k > 0:
                filtered = tempered.masked_fill(raw < raw.topk(top_k).values[-1], -torch.inf)
            drawn = torch.multinomial(filtered.softmax(0), 1, generator=generator)
            tokens.append(int(drawn if temperature else filtered.argmax()))
            logprobs.append(
                [float(x.log_softmax(0)[tokens[-1]]) for x in (raw, tempered, filtered)]
            )
        return tokens, *map(list, zip(*logprobs, strict=True))


def adapter_weights(path):
    return load_file(Path(path, "adapter_model.safetensors"))


def has_fused_experts(path):
    return any(".experts.lora_A" in name for name in adapter_weights(path))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def listening(server):
    """Serve `server.answer`, and give it its `url` and `port`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            route, _, query = self.path.partition("?")
            try:
                body |= {key: value for key, value in parse_qsl(query) if key in _QUERY_KEYS}
                status, reply = 200, server.answer(route, body, self.headers["Authorization"])
            except Refusal as refusal:
                status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as http:
        server.port, server.url = http.server_port, f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            http.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
