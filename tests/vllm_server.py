"""vLLM on loopback: a stand-in that serves a real model by vLLM's routes, or vLLM itself."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


class Refusal(Exception):
    pass


class StandIn:
    """It has vLLM's defaults, so whatever a client forgets to ask for shows."""

    def __init__(self, folder, processed_logprobs=True, lora=True, max_model_len=512):
        self.name, self.processed, self.lora = str(folder), processed_logprobs, lora
        self.max_model_len = max_model_len
        self.models = {self.name: AutoModelForCausalLM.from_pretrained(folder)}
        self.requests = []
        self.before = lambda route, body: None
        """Tests may wait here, or raise a Refusal."""
        self._one_at_a_time = threading.Lock()

    def answer(self, route, body):
        self.requests.append((route, body))
        self.before(route, body)
        routes = {
            "/v1/models": self._cards,
            "/v1/completions": self._complete,
            "/collective_rpc": self._call,
            "/reset_prefix_cache": lambda: {"success": True},
        }
        if self.lora:
            routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if route not in routes:
            raise Refusal(404, "Not Found")
        with self._one_at_a_time:
            return routes[route](**body)

    def _cards(self):
        base = {"id": self.name, "parent": None, "max_model_len": self.max_model_len}
        adapters = [{"id": name, "parent": self.name} for name in self.models if name != self.name]
        return {"data": [base, *adapters]}

    def _load(self, lora_name, lora_path, load_inplace=False):
        if lora_name in self.models and not load_inplace:
            raise Refusal(400, "already loaded")
        if not Path(lora_path, "adapter_config.json").is_file():
            raise Refusal(404, "no adapter found")
        base = deepcopy(self.models[self.name])
        self.models[lora_name] = PeftModel.from_pretrained(base, lora_path)

    def _unload(self, lora_name):
        if self.models.pop(lora_name, None) is None:
            raise Refusal(404, "cannot be found")

    def _call(self, method, kwargs):
        assert method == "reload_weights"
        self.models[self.name] = AutoModelForCausalLM.from_pretrained(kwargs["weights_path"])

    @torch.no_grad()
    def _complete(self, model, prompt, max_tokens=16, seed=0, stop_token_ids=(), **asked):
        if model not in self.models:
            raise Refusal(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len}.")
        network, generator = self.models[model], torch.Generator().manual_seed(seed)
        defaults = network.generation_config
        temperature = asked.get("temperature", defaults.temperature or 1)
        top_k = asked.get("top_k", defaults.top_k or -1)
        stops = {*stop_token_ids, *([] if asked.get("ignore_eos") else [defaults.eos_token_id])}

        tokens, logprobs, cache = [], [], None
        while len(tokens) < max_tokens and not stops.intersection(tokens[-1:]):
            output = network(input_ids=torch.tensor([tokens[-1:] or prompt]), cache=cache)
            cache, raw = output.cache, output.logits[0, -1]
            logits = raw / (temperature or 1)
            if top_k > 0:
                logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            tokens.append(int(drawn if temperature else logits.argmax()))
            logprobs.append(float((logits if self.processed else raw).log_softmax(0)[tokens[-1]]))
        choice = {
            "token_ids": tokens if asked.get("return_token_ids") else None,
            "logprobs": None if asked.get("logprobs") is None else {"token_logprobs": logprobs},
        }
        return {"choices": [choice]}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def stand_in(folder, **settings):
    server = StandIn(folder, **settings)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            server.authorization = self.headers["Authorization"]
            try:
                status, reply = 200, server.answer(self.path.partition("?")[0], body)
            except Refusal as refusal:
                status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as listening:
        server.url = f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            listening.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def real_vllm(program, folder, *flags):
    """Its URL, once it is up."""
    port = free_port()
    command = [program, "serve", folder, "--host=127.0.0.1", f"--port={port}", *flags]
    command += ["--logprobs-mode=processed_logprobs", "--enforce-eager", "--max-model-len=512"]
    settings = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # or it would look up its address towards the internet
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "HF_HUB_OFFLINE": "1",
    }
    server = subprocess.Popen(command, env=os.environ | settings)
    url = f"http://127.0.0.1:{port}"
    try:
        while True:
            assert server.poll() is None, "vLLM has stopped"
            with suppress(httpx.HTTPError):
                httpx.get(f"{url}/health").raise_for_status()
                break
            time.sleep(1)
        yield url
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
        server.wait()
