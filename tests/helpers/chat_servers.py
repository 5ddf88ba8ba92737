"""OpenAI-compatible servers on loopback: one that does as a test says, and two real ones."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def completion(content="", top=None):
    entries = [{"token": token, "logprob": math.log(p)} for token, p in (top or {}).items()]
    logprobs = {"content": [{"top_logprobs": entries}]} if top else None
    choice = {"message": {"role": "assistant", "content": content}, "logprobs": logprobs}
    return {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}


def chance(yes):
    return completion(top={"Yes": yes, " no": 1 - yes})


def prompt_of(body):
    return body["messages"][0]["content"]


@contextmanager
def scripted_server(reply, routes=("/v1/chat/completions",)):
    """`reply(body)` gives JSON, bytes, an iterator of bytes, or (status, headers, bytes)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body)
            server.headers, server.times = self.headers, [*server.times, time.monotonic()]
            given = reply(body) if self.path in routes else (404, {}, b"")
            status, headers, content = given if isinstance(given, tuple) else (200, {}, given)
            content = json.dumps(content).encode() if isinstance(content, dict) else content
            with suppress(OSError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                for chunk in [content] if isinstance(content, bytes) else content:
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.times = [], []
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def llama_cpp(model, folder):
    """It serves the weights of a Llama, in float32, under the model's own chat template."""
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp is not installed")
    _write_gguf(model, folder / "model.gguf")
    try:
        with _serving(
            [program, "-m", folder / "model.gguf", "-c", "4096", "-t", "1"], folder
        ) as url:
            yield url
    finally:
        (folder / "model.gguf").unlink()


def transformers_serve(model, folder):
    program = Path(sys.executable).with_name("transformers")
    return _serving([program, "serve", model, "--device", "cpu", "--dtype", "float32"], folder)


@contextmanager
def _serving(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
            time.sleep(0.1)
        assert process.poll() is None, (folder / "log").read_text()
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def _write_gguf(name, path):
    import gguf
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, config = AutoTokenizer.from_pretrained(name), model.config
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(
        [3 if n in tokenizer.added_tokens_decoder else 1 for n in range(len(tokens))]
    )
    out.add_token_merges([" ".join(pair) for pair in merges])
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_add_bos_token(False)
    out.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weights in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves
            weights = (
                weights.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        out.add_tensor(names.get_name(key, [".weight"]), weights.detach().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
