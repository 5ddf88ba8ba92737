"""Sampling on a server: each turn is one request, and no request waits for another."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from threading import Event

from mtrl.background import in_background
from mtrl.errors import EnvFailure
from mtrl.rollouts.inference import ServerStopped
from mtrl.rollouts.sampler import Context, Draw

_PATIENCE_SECONDS = 0.02  # then the caller looks after its tools


class ServedSampler:
    """`complete` takes a prompt's ids, `max_tokens` and `seed`. `given_up` ends the batch."""

    repeatable = False

    def __init__(self, complete: Callable[..., list[Draw]], given_up: Event):
        self._complete, self._given_up = complete, given_up
        self._asked: dict[Context, Future[list[Draw]]] = {}

    def draw(self, contexts: Sequence[Context]) -> list[list[Draw] | EnvFailure]:
        if self._given_up.is_set():
            raise CancelledError
        for context in contexts:
            if context not in self._asked:
                seed = int(context.uniform(len(context.ids)) * 2**53)
                self._asked[context] = in_background(
                    self._complete, list(context.ids), max_tokens=context.room, seed=seed
                )
        wait(self._asked.values(), _PATIENCE_SECONDS, FIRST_COMPLETED)
        return [self._take(context) for context in contexts]

    def _take(self, context: Context) -> list[Draw] | EnvFailure:
        try:
            return self._asked.pop(context).result() if self._asked[context].done() else []
        except ServerStopped:
            raise
        except EnvFailure as failure:
            return failure
