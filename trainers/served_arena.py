"""Episodes from an inference server, played while the trainer learns from earlier ones.

The first rank alone talks to the server, one batch at a time, so all of a batch has one set of
weights. The batch of step n + `max_staleness` is asked for once those of step n are written.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from mtrl.background import in_background
from mtrl.config import ModelConfig, TrainConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.inference import InferenceClient
from mtrl.rollouts.served import ServedSampler
from mtrl.rollouts.server_process import ServerProcess
from mtrl.trainers.arena import Arena, Request, token_limits
from mtrl.trainers.served_weights import ServedWeights
from mtrl.trainers.server_check import ServerCheck
from mtrl.types import Episode


class ServedArena(Arena):
    samples_elsewhere = True

    def __init__(
        self,
        config: ModelConfig,
        policy: Policy,
        server: InferenceClient,
        folder: Path,
        process: ServerProcess | None = None,
    ):
        """`process` is that of a server which mtrl has started."""
        super().__init__(config, policy)
        self._server, self.process, self._ranks = server, process, policy.ranks
        self.takes_turns = bool(process and process.spec.sleeps)
        """Whether the server sleeps while the trainer works on the same GPUs."""
        self._max_staleness = 0
        if isinstance(config, TrainConfig) and not self.takes_turns:
            self._max_staleness = config.max_staleness
        self._context = self._ranks.once(server.context_limit)
        if self._context and self._context < (config.max_context_tokens or 0):
            logging.getLogger("mtrl").warning(
                "Note: %s takes contexts of at most %d tokens, which is below max_context_tokens.",
                server.name,
                self._context,
            )
        self.set_limits(config)
        self._weights = ServedWeights(server, policy, folder)
        self._ahead: dict[int, Future[list[Episode]]] = {}
        self._last: list[Future[list[Episode]]] = []

    def set_limits(self, config: ModelConfig) -> None:
        limits = token_limits(config, self.policy)
        context = min(filter(None, [limits.context, self._context]), default=None)
        self.limits = replace(limits, context=context)

    def play(self, request: Request) -> list[Episode]:
        wait(self._last)
        self._publish(step=0)  # no batch of training will take these
        return self._ranks.once(lambda: self._play_after([], request))

    def batch(
        self, number: int, request_of: Callable[[int], Request], steps: int | None
    ) -> list[Episode]:
        self._publish(number)
        reach = number + self._max_staleness + 1

        def ask_and_wait() -> list[Episode]:
            for step in range(number, min(reach, steps or reach)):
                if step not in self._ahead:
                    self._ahead[step] = in_background(
                        self._play_after, self._last, request_of(step)
                    )
                    self._last = [self._ahead[step]]
            return self._ahead.pop(number).result()

        return self._ranks.once(ask_and_wait)

    def check(self, temperature: float) -> None:
        """Check the server against the trainer. One that shares its GPUs then goes to sleep."""
        ServerCheck(self._server, self._weights, self.policy).run(temperature)
        if self.process:
            self._ranks.once(self.process.sleep)

    def close(self) -> None:
        """Batches that were played ahead and never needed are dropped."""
        self._server.closed.set()
        wait(self._last)
        if self.process:  # it is about to be stopped, and may be asleep
            self._weights.forget()
        self._weights.close()

    def _publish(self, step: int) -> None:
        self._weights.publish(step)
        if self.takes_turns:
            torch.cuda.empty_cache()
            self._ranks.gather(None)  # the server wakes only once every rank has made room

    def _play_after(self, earlier: list[Future[list[Episode]]], request: Request) -> list[Episode]:
        wait(earlier)
        play = partial(self._play_on_server, request)
        return self.process.run(play, self._weights.forget) if self.process else play()

    def _play_on_server(self, request: Request) -> list[Episode]:
        adapter, step = self._weights.serve_latest()
        complete = partial(
            self._server.complete,
            adapter,
            stop_ids=self.policy.chat.end_ids,
            temperature=request.temperature,
        )
        sampler = ServedSampler(complete, self._server.closed)
        return self._play(
            request, lambda: nullcontext(sampler), None, None if request.step is None else step
        )
