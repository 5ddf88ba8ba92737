"""The routes of a vLLM server that training needs: token ids in and out, and new weights."""

import os
from collections.abc import Collection, Sequence
from math import isfinite
from pathlib import Path
from threading import Event
from typing import Any

import httpx

from mtrl.errors import EnvFailure, UsageError
from mtrl.files.records import is_url
from mtrl.rollouts.sampler import Draw
from mtrl.text import shorten

RETRY_DELAYS = (0.5, 2.0, 8.0)
_TIMEOUT = httpx.Timeout(1800, connect=10)  # a long turn may queue behind a whole batch
_WORTH_A_RETRY = {408, 429}
_REMEDIES = {
    "/v1/load_lora_adapter": "it needs --enable-lora, a --max-lora-rank of at least lora_rank, "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and the run's folder at the same path",
    "/collective_rpc": "it needs VLLM_SERVER_DEV_MODE=1, and the run's folder at the same path",
}
# Each is sent, or the server would fill it in from the model's generation config.
_NO_FILTERS = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class VLLM:
    """A refusal is the user's mistake. An outage that outlasts the retries is an `EnvFailure`."""

    def __init__(self, url: str):
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UsageError(f"vllm_url: not a valid URL ({error})") from None
        if not (is_url(url) and address.host) or "%" in address.host:
            raise UsageError("vllm_url: give an address such as http://localhost:8000")
        address = address.copy_with(path=address.path.rstrip("/").removesuffix("/v1"))
        self.name = f"the vLLM server {address.copy_with(userinfo=b'', query=None)}"
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )
        self.closed = Event()

    def base_model(self) -> tuple[str, int | None]:
        """The name that it serves its model under, and the longest context that it takes."""
        try:
            cards = self._send("GET", "/v1/models").json()["data"]
            card = next(card for card in cards if not card.get("parent"))
            return str(card["id"]), card.get("max_model_len")
        except UsageError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise UsageError(f"{self.name} lists no model at /v1/models") from None

    def complete(
        self, model: str, ids: Sequence[int], stop_ids: Collection[int], **sampling: Any
    ) -> list[Draw]:
        request = {
            "model": model,
            "prompt": list(ids),
            "stop_token_ids": sorted(stop_ids),
            "return_token_ids": True,
            "logprobs": 0,
        }
        reply = self._send("POST", "/v1/completions", request | _NO_FILTERS | sampling)
        try:
            choice = reply.json()["choices"][0]
            tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            draws = [(int(t), float(p)) for t, p in zip(tokens, logprobs, strict=True)]
        except (ValueError, LookupError, TypeError):
            draws = []
        if not draws or not all(isfinite(logprob) for _, logprob in draws):
            raise EnvFailure(f"{self.name} gave no token ids with finite log-probs")
        return draws

    def load_adapter(self, name: str, folder: Path) -> None:
        # In place, so that a retry may follow a load whose answer was lost.
        request = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        self._send("POST", "/v1/load_lora_adapter", request)

    def unload_adapter(self, name: str) -> None:
        self._send("POST", "/v1/unload_lora_adapter", {"lora_name": name}, delays=())

    def load_weights(self, folder: Path) -> None:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._send("POST", "/collective_rpc", request)
        self._send("POST", "/reset_prefix_cache?reset_running_requests=true")

    def close(self) -> None:
        self.closed.set()
        self._client.close()

    def _send(
        self, method: str, route: str, body: Any = None, delays: Sequence[float] | None = None
    ) -> httpx.Response:
        remedy = f"; {_REMEDIES[route]}" if route in _REMEDIES else ""
        for delay in (*(RETRY_DELAYS if delays is None else delays), None):
            try:
                reply = self._client.request(method, route, json=body)
                if reply.is_success:
                    return reply
                problem = f"HTTP {reply.status_code} {shorten(reply.text.strip(), 300)}{remedy}"
                if not reply.is_server_error and reply.status_code not in _WORTH_A_RETRY:
                    raise UsageError(f"{self.name} refused {route}: {problem}")
            except httpx.HTTPError as error:
                problem = f"{type(error).__name__}: {error}"
            if delay is not None and self.closed.wait(delay):
                break
        raise EnvFailure(f"{self.name}, {route}: {problem}")
