"""The routes of a vLLM server that training needs: token ids in and out, and new weights."""

import os
from collections.abc import Collection, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

from mtrl.errors import UsageError
from mtrl.rollouts.sampler import Draw
from mtrl.servers import Server, address_of

RETRY_DELAYS = (0.5, 2.0, 8.0)
_PATIENCE_SECONDS = 1800  # a long turn may queue behind a whole batch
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
        address = address_of(url, "vllm_url")
        address = address.copy_with(path=address.path.rstrip("/").removesuffix("/v1"))
        key = os.environ.get("VLLM_API_KEY")
        self._server = Server("the vLLM server", address, _PATIENCE_SECONDS, key)
        self.name, self.closed = self._server.name, self._server.closed

    def base_model(self) -> tuple[str, int | None]:
        """The name that it serves its model under, and the longest context that it takes."""
        listing = self._server.send("/v1/models", None, _as_it_is, RETRY_DELAYS, method="GET")
        try:
            card = next(card for card in listing["data"] if not card.get("parent"))
            return str(card["id"]), card.get("max_model_len")
        except (LookupError, TypeError, AttributeError, StopIteration):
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
        body = request | _NO_FILTERS | sampling
        return self._server.send("/v1/completions", body, _draws, RETRY_DELAYS)

    def load_adapter(self, name: str, folder: Path) -> None:
        # In place, so that a retry may follow a load whose answer was lost.
        request = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        self._order("/v1/load_lora_adapter", request)

    def unload_adapter(self, name: str) -> None:
        self._order("/v1/unload_lora_adapter", {"lora_name": name}, retry=False)

    def load_weights(self, folder: Path) -> None:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._order("/collective_rpc", request)
        self._order("/reset_prefix_cache?reset_running_requests=true")

    def close(self) -> None:
        self._server.close()

    def _order(self, route: str, body: Any = None, retry: bool = True) -> None:
        remedy = f"; {_REMEDIES[route]}" if route in _REMEDIES else ""
        self._server.send(route, body, None, RETRY_DELAYS if retry else (), remedy)


def _as_it_is(reply: Any) -> Any:
    return reply


def _draws(reply: Any) -> list[Draw]:
    choice = reply["choices"][0]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    draws = [(int(t), float(p)) for t, p in zip(tokens, logprobs, strict=True)]
    if not draws or not all(isfinite(logprob) for _, logprob in draws):
        raise ValueError("no token ids with finite log-probs")
    return draws
