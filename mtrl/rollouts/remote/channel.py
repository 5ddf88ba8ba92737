"""Calls to one worker, sent in batches: a Ray task costs more than most calls do."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from ray.exceptions import RayActorError

from mtrl.rollouts.remote.worker import SECONDS_TO_GATHER, Batch, HostCall, HostReply, Replies
from mtrl.runtime.background import in_background

_BUSY = 16  # calls under way, from which a batch waits to fill


class Channel:
    """`exchange` sends a batch to `EnvWorker.exchange`."""

    def __init__(self, exchange: Callable[[Batch], Future[Replies]]):
        self._exchange, self._queue = exchange, SimpleQueue[Batch | None]()
        self._waiting: dict[str, Future[HostReply | None]] = {}
        in_background(self._send_batches)

    def ask(self, episode: str, call: HostCall) -> Future[HostReply | None]:
        """The reply is None if the worker has died."""
        reply = self._waiting[episode] = Future()
        self._queue.put({episode: call})
        return reply

    def close(self) -> None:
        self._queue.put(None)

    def _send_batches(self) -> None:
        while batch := self._queue.get():
            if len(self._waiting) >= _BUSY:
                time.sleep(SECONDS_TO_GATHER)
            while not self._queue.empty():
                if (more := self._queue.get()) is None:
                    return
                batch |= more
            try:
                answer = self._exchange(batch)
            except Exception as error:
                (answer := Future()).set_exception(error)
            answer.add_done_callback(partial(self._deliver, batch))

    def _deliver(self, batch: Batch, answer: Future[Replies]) -> None:
        if (error := answer.exception()) and not isinstance(error, RayActorError):
            for episode in batch:
                self._waiting.pop(episode).set_exception(error)
            return
        replies: Replies = dict.fromkeys(batch) if error else answer.result()
        for episode, reply in replies.items():
            self._waiting.pop(episode).set_result(reply)
        if still_running := batch.keys() - replies.keys():
            self._queue.put(dict.fromkeys(still_running))
