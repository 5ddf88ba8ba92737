"""The built-in sampler, a whole turn at a time. Turns join and leave its batch at every step."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mtrl.models.engine import Engine
from mtrl.models.sampling import ModelSampler
from mtrl.rollouts.sampler import Completion, Context, Draw, SamplingParams
from mtrl.types import Row


@dataclass
class _Request:
    params: SamplingParams
    result: asyncio.Future[Completion]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def take(
        self, draws: list[Draw], context: Context
    ) -> Literal["stop_id", "stop", "max_tokens"] | None:
        params = self.params
        for token, logprob in draws:
            self.ids.append(token)
            self.logprobs.append(logprob)
            context.ids.append(token)
            if token in params.stop_ids:
                return "stop_id"
            if params.stop and params.stop(self.ids):
                return "stop"
            if len(self.ids) >= params.max_tokens:
                return "max_tokens"
        return None


class LocalSampler(ModelSampler):
    """The model runs in the event loop's own thread, which must be the one that opened it.

    A finished turn stays in the KV cache for a while, so that the next one finds its past there.
    """

    def __init__(
        self,
        engine: Engine,
        temperature: float,
        repeatable: bool,
        guesses: bool,
        version: int | None,
    ):
        super().__init__(engine.decoder(), temperature, repeatable, guesses)
        self._engine, self._version = engine, version
        self._requests: dict[Context, _Request] = {}
        self._finished: deque[Context] = deque()
        self._most_at_once = 0
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion:
        if not ids or params.max_tokens < 1:
            raise ValueError("sampling needs a prompt, and max_tokens of at least 1")
        rng = np.random.default_rng(params.seed)
        context = Context(list(ids), rng, temperature=params.temperature)
        request = self._requests[context] = _Request(params, asyncio.Future())
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await request.result
        finally:
            self._retire(context)

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        if len(ids) < 2:
            return []
        row = Row(list(ids), list(range(1, len(ids))))
        [(_, logprobs, _)] = self._engine.score([row], 1, len(ids))
        return logprobs.tolist()

    async def _drive(self) -> None:
        while self._requests:
            if live := {c: own for c, own in self._requests.items() if not own.result.done()}:
                self._most_at_once = max(self._most_at_once, len(live))
                self._step(live)
            await asyncio.sleep(0)  # the callers whose turns have ended may now ask for the next

    def _step(self, live: dict[Context, _Request]) -> None:
        try:
            drawn = self.draw(list(live))
        except Exception as error:
            for request in live.values():
                request.result.set_exception(error)
            return
        for (context, request), draws in zip(live.items(), drawn, strict=True):
            try:
                if reason := request.take(draws, context):
                    done = Completion(request.ids, request.logprobs, reason, self._version)
                    request.result.set_result(done)
            except Exception as error:  # of the caller's own stop function
                request.result.set_exception(error)

    def _retire(self, context: Context) -> None:
        del self._requests[context]
        self._finished.append(context)
        while len(self._finished) > 2 * self._most_at_once:
            self._finished.popleft().in_use = False
