"""What training needs of an inference server: token ids in and out, new weights, and sleep."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any, ClassVar

from mtrl.errors import EnvFailure
from mtrl.runtime.servers import Server, address_of
from mtrl.sampling.sampler import Draw

RETRIES = 3
# Each is sent, or the server might fill it in from the model's generation config.
NO_FILTERS = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_TIMEOUT_SECONDS = 1800  # a long turn may queue behind a whole batch


class ServerStopped(EnvFailure):
    """A server that mtrl started has exited. That fails the whole batch, and not one episode."""


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes, on each GPU that the server shares with the trainer."""

    allowed: int
    free: int
    total: int


@dataclass(frozen=True)
class ServerSpec:
    """What a server that mtrl starts must be able to do."""

    model: str
    dtype: str
    lora_rank: int | None
    """0 if the run sends all weights, and None if it sends none."""
    adapters: int = 1
    """The LoRAs that are sampled at once, as for the roles of a game."""
    fused_experts: bool = False
    """Whether the LoRA covers the experts of a mixture, which PEFT stores as one tensor."""
    context: int | None = None
    gpus: Sequence[str] = ()
    """As CUDA_VISIBLE_DEVICES names them."""
    memory: MemoryBudget | None = None
    sleeps: bool = False


class InferenceClient(ABC):
    """A refusal is the user's mistake. An outage that outlasts the retries is an `EnvFailure`."""

    title: ClassVar[str]
    program: ClassVar[str]
    """The command that starts the server, which is also its name in the `sampler` setting."""
    remedies: ClassVar[Mapping[str, str]]
    """What to tell the user when a route fails."""

    def __init__(
        self, url: str, key: str | None = None, on_outage: Callable[[], None] | None = None
    ):
        """`key` and `on_outage` are for a server that mtrl started. The call may raise."""
        address = address_of(url, f"{self.program}_url")
        address = address.copy_with(path=address.path.rstrip("/").removesuffix("/v1"))
        title, self._on_outage = f"the {self.title} server", on_outage
        self._server, self._admin = (
            Server(title, address, _TIMEOUT_SECONDS, key or users_key, use_proxy=key is None)
            for users_key in self._keys()
        )
        self.name, self.closed = self._server.name, self._server.closed

    @staticmethod
    @abstractmethod
    def arguments(spec: ServerSpec) -> list[str]:
        """What follows `PROGRAM serve MODEL --host HOST --port PORT`."""

    @staticmethod
    @abstractmethod
    def environment(spec: ServerSpec, key: str) -> dict[str, str | None]:
        """The variables to set for the server, or with None to remove."""

    @abstractmethod
    def context_limit(self) -> int | None:
        """The most tokens that a prompt and its completion may have together."""

    @staticmethod
    @abstractmethod
    def under(grammar: str) -> dict[str, Any]:
        """The keywords with which `complete` samples under a grammar."""

    @abstractmethod
    def complete(
        self,
        adapter: str | None,
        ids: Sequence[int],
        stop_ids: Collection[int],
        *,
        max_tokens: int,
        temperature: float,
        seed: int,
        **sampling: Any,
    ) -> list[Draw]:
        """A turn's tokens with their log-probs. The stop token is among them."""

    @abstractmethod
    def check_logprobs(self, adapter: str | None, prompt: Sequence[int]) -> None:
        """Refuse a server that reports log-probs from before the temperature."""

    @abstractmethod
    def load_adapter(self, name: str, folder: Path, fused_experts: bool) -> None: ...

    @abstractmethod
    def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Replace all weights, and drop the prefixes that were cached under the old ones."""

    @abstractmethod
    def sleep(self) -> None:
        """Give up the GPU's memory. No request may be open, or follow before `wake`."""

    @abstractmethod
    def wake(self) -> None: ...

    def close(self) -> None:
        self._server.close()
        self._admin.close()

    @staticmethod
    @abstractmethod
    def _keys() -> tuple[str | None, str | None]:
        """The user's keys for sampling and for changing the server."""

    def _ask(self, route: str, body: Any, read: Callable[[Any], Any], method: str = "POST") -> Any:
        return self._send(self._server, route, body, read, RETRIES, method)

    def _order(self, route: str, body: Any = None, retry: bool = True) -> None:
        self._send(self._admin, route, body, None, RETRIES if retry else 0, "POST")

    def _send(
        self,
        server: Server,
        route: str,
        body: Any,
        read: Callable[[Any], Any] | None,
        retries: int,
        method: str,
    ) -> Any:
        remedy = f"; {self.remedies[route]}" if route in self.remedies else ""
        try:
            return server.send(route, body, read, retries, remedy, method)
        except EnvFailure:
            if self._on_outage and not self.closed.is_set():
                self._on_outage()
            raise


def checked_draws(pairs: Iterable[tuple[Any, Any]]) -> list[Draw]:
    draws = [(int(token), float(logprob)) for token, logprob in pairs]
    if not draws or not all(isfinite(logprob) for _, logprob in draws):
        raise ValueError("no token ids with finite log-probs")
    return draws
