"""Episodes from a vLLM server, played while the trainer learns from earlier ones.

The first rank alone talks to the server, one batch at a time, so all of a batch has one set of
weights. The batch of step n + `max_staleness` is asked for once those of step n are written.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from mtrl.background import in_background
from mtrl.config import TrainConfig
from mtrl.errors import UsageError
from mtrl.models.policy import Policy
from mtrl.rollouts.sampler import Draw
from mtrl.rollouts.served import ServedSampler
from mtrl.rollouts.vllm import VLLM
from mtrl.trainers.arena import Arena, Request
from mtrl.trainers.served_weights import ServedWeights
from mtrl.types import Episode, Row

_TRIAL_TOKENS = 16
_LARGEST_MEAN_GAP = 0.25  # in nats; bf16 kernels differ by a few hundredths


class ServedArena(Arena):
    samples_elsewhere = True

    def __init__(self, config: TrainConfig, policy: Policy, folder: Path):
        super().__init__(config, policy)
        self._config, self._ranks = config, policy.ranks
        self._server = VLLM(config.vllm_url or "")
        name, longest = self._ranks.once(self._server.base_model)
        if longest:
            self.limits = replace(self.limits, context=min(longest, self.limits.context or longest))
        self._weights = ServedWeights(self._server, name, policy, folder)
        self._ahead: dict[int, Future[list[Episode]]] = {}
        self._last: list[Future[list[Episode]]] = []

    def play(self, request: Request) -> list[Episode]:
        wait(self._last)
        self._weights.publish(step=0)  # no batch of training will take these
        return self._ranks.once(lambda: self._play_after([], request))

    def batch(
        self, number: int, request_of: Callable[[int], Request], steps: int | None
    ) -> list[Episode]:
        self._weights.publish(number)
        reach = number + self._config.max_staleness + 1

        def ask_and_wait() -> list[Episode]:
            for step in range(number, min(reach, steps or reach)):
                if step not in self._ahead:
                    self._ahead[step] = in_background(
                        self._play_after, self._last, request_of(step)
                    )
                    self._last = [self._ahead[step]]
            return self._ahead.pop(number).result()

        return self._ranks.once(ask_and_wait)

    def check(self) -> None:
        """Refuse a server that samples from another distribution than the trainer scores."""
        self._weights.publish(step=0)
        temperature, policy = self._config.temperature, self.policy
        prompt = policy.chat.prompt([{"role": "user", "content": "Say something."}])
        tokens, sampled = zip(*self._ranks.once(partial(self._try, prompt)), strict=True)
        if max(tokens) >= policy.model.get_output_embeddings().weight.shape[0]:
            raise UsageError(
                f"{self._server.name} has another vocabulary than {self._config.model}"
            )
        row = Row([*prompt, *tokens], list(range(len(prompt), len(prompt) + len(tokens))))
        with torch.no_grad():
            [(_, scored, _)] = policy.outputs([row], temperature, len(row.ids))
        gap = fmean(abs(a - b) for a, b in zip(scored.tolist(), sampled, strict=True))
        if (gap := max(self._ranks.gather(gap))) > _LARGEST_MEAN_GAP:
            raise UsageError(
                f"{self._server.name} gives log-probs that are {gap:.2f} from the trainer's; "
                f"it must serve {self._config.model}, freshly started and not quantised"
            )

    def close(self) -> None:
        """Batches that were played ahead and never needed are dropped."""
        self._server.closed.set()
        wait(self._last)
        self._weights.close()
        self._server.close()

    def _try(self, prompt: list[int]) -> list[Draw]:
        model, _ = self._weights.serve_latest()
        temperature = self._config.temperature
        complete = partial(
            self._server.complete, model, prompt, (), temperature=temperature, seed=0
        )
        # Once it is filtered down to one token, a distribution gives that token a log-prob of 0.
        if temperature != 1 and complete(max_tokens=1, top_k=1)[0][1] < -1e-4:
            raise UsageError(
                f"{self._server.name} reports log-probs from before the temperature; "
                "start it with --logprobs-mode processed_logprobs"
            )
        return complete(max_tokens=_TRIAL_TOKENS, ignore_eos=True)

    def _play_after(self, earlier: list[Future[list[Episode]]], request: Request) -> list[Episode]:
        wait(earlier)
        model, step = self._weights.serve_latest()
        complete = partial(
            self._server.complete,
            model,
            stop_ids=self.policy.chat.end_ids,
            temperature=request.temperature,
        )
        sampler = ServedSampler(complete, self._server.closed)
        return self._play(
            request, lambda: nullcontext(sampler), None, None if request.step is None else step
        )
