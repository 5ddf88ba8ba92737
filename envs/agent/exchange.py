"""What passes between one episode's agent and its environment, which run in different threads."""

import math
import secrets
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, Literal

from mtrl.chat.growing import GrowingMap
from mtrl.envs.agent.upstream import Upstream
from mtrl.types import Message

_POLICY = "policy"


class Refused(Exception):
    """It reaches the agent as an HTTP error, with a status that no client retries."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400):
        super().__init__(message)
        self.code, self.status = code, status


@dataclass(frozen=True)
class ModelReply:
    message: Message
    finish_reason: Literal["stop", "tool_calls", "length"]
    prompt_tokens: int = 0
    completion_tokens: int = 0
    stop_text: str = ""
    """The stop text that ended the reply, if that is known."""


@dataclass
class Request:
    """One call to the model, whichever API it came through."""

    id: str
    """The id of its completion, which several choices may share."""
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    max_tokens: int | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    """The other parameters, such as `response_format`, in Chat Completions' form."""
    has_instructions: bool = False
    """Its first message holds for it alone, and not for a response that names it as previous."""
    answer: Future[ModelReply] = field(default_factory=Future)


@dataclass(frozen=True)
class AgentExit:
    """How the agent ended: with an outcome, or with an error."""

    outcome: float | None = None
    error: str = ""
    traceback: str = ""
    is_a_servers_fault: bool = False
    answer: str | None = None
    """In place of an outcome: what mtrl is to check against the gold answers."""


class Exchange:
    def __init__(self, policy_models: Collection[str], upstream: Upstream | None, is_served: bool):
        self._policy_models = {*policy_models, _POLICY} if policy_models or upstream else set()
        self.upstream, self.is_served = upstream, is_served
        self.other_model = ""
        """The latest model other than the policy that the agent has asked for."""
        self.read_messages = GrowingMap[list[Message]]()
        self.key = f"mtrl-{secrets.token_urlsafe(24)}"
        self.answered: list[Request] = []
        """One for each turn."""
        self.ending: AgentExit | None = None
        self.unsupported = ""
        """Why a request was not met, where no output of the model's can be the cause."""
        self._events = SimpleQueue[Request | None]()
        self._requests: list[Request] = []
        self._rewards: list[tuple[int, float]] = []
        self._lock, self._is_closed = Lock(), False

    def upstream_for(self, model: str, is_a_chat: bool = True) -> Upstream | None:
        """None for the policy. With no names and no upstream, that is the first model asked for."""
        if is_a_chat:
            self._policy_models = self._policy_models or set(filter(None, [model]))
            if not model or model in self._policy_models:
                return None
        self.other_model = model or "?"
        if not self.upstream:
            raise Refused(self.about_the_other_model(), "model_not_found", 404)
        return self.upstream

    def about_the_other_model(self) -> str:
        remedy = "" if self.upstream else " Give the server of other models as the option upstream."
        return (
            f"The agent asked for the model {self.other_model!r:.80}, which is not the policy."
            f"{remedy} If that name means the policy, list it in the option policy_models."
        )

    def ask(self, requests: list[Request]) -> None:
        with self._lock:
            if self._is_closed:
                raise _over()
            self._requests += requests
        for request in requests:
            self._events.put(request)

    def next_request(self, seconds: float) -> Request | None:
        """None once the agent has ended, or has let `seconds` pass."""
        with suppress(Empty):
            request = None if self.ending else self._events.get(timeout=seconds)
            return None if self.ending else request
        return None

    def reply(self, request: Request, answer: ModelReply) -> None:
        self.answered.append(request)
        with suppress(InvalidStateError):
            request.answer.set_result(answer)

    def end(self, ending: AgentExit) -> None:
        self.ending = self.ending or ending
        self._events.put(None)

    def close(self) -> None:
        """Refuse the requests that wait, and any that follow."""
        with self._lock:
            self._is_closed = True
        for request in self._requests:
            with suppress(InvalidStateError):
                request.answer.set_exception(_over())

    def turn_of(self, completion: object) -> int:
        """Of several choices it is the last, since a turn is credited with what follows it."""
        for turn, request in reversed(list(enumerate(self.answered))):
            if request.id == completion:
                return turn
        raise LookupError(f"this episode has no completion with the id {completion!r:.80}")

    def reward(self, value: Any, completion: str | None) -> None:
        if not self.answered:
            raise LookupError("there is no turn to reward yet")
        if not math.isfinite(value := float(value)):
            raise ValueError(f"a reward must be a finite number, not {value}")
        turn = len(self.answered) - 1 if completion is None else self.turn_of(completion)
        with self._lock:
            self._rewards.append((turn, value))

    def take_rewards(self) -> list[tuple[int, float]]:
        """The rewards that were given since the last call, each with its turn."""
        with self._lock:
            taken, self._rewards = self._rewards, []
        return taken


@dataclass(frozen=True)
class AgentSession:
    """Where an agent finds its model, for one episode."""

    base_url: str
    api_key: str = field(repr=False)
    _exchange: Exchange = field(repr=False)
    model: str = _POLICY
    """Without `upstream`, the agent may use one other name in its place."""

    @property
    def anthropic_base_url(self) -> str:
        """For Anthropic's clients, which take the same key."""
        return self.base_url.removesuffix("/v1")

    def reward(self, value: float, completion: str | None = None) -> None:
        """Add to a turn's reward. `completion` is the `id` of its reply; by default the latest."""
        self._exchange.reward(value, completion)


def _over() -> Refused:
    return Refused("The episode has reached a limit, and takes no more requests.", "episode_over")
