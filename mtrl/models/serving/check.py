"""Refusing a server that samples from another distribution than the trainer scores."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean

import torch
from torch import nn

from mtrl.errors import UsageError
from mtrl.models.policy import Policy
from mtrl.models.serving.weights import ServedWeights
from mtrl.rows import Row
from mtrl.sampling.sampler import Draw
from mtrl.sampling.servers.client import InferenceClient

_TRIAL_TOKENS = 16
_LARGEST_MEAN_GAP = 0.25  # in nats; bf16 kernels differ by a few hundredths
_ADAPTER_EFFECT = 0.5  # in nats: well above rounding, and far from a broken model
_LARGEST_MISSED_SHARE = 0.4  # of that effect
_NOISE_SCALES = [0.01 * 2**n for n in range(8)]


class ServerCheck:
    """Every rank runs it. It changes no weight, and draws from no random stream of the run."""

    def __init__(self, server: InferenceClient, weights: ServedWeights, policy: Policy):
        self._server, self._weights, self._policy = server, weights, policy
        self._prompt = policy.renderer.prompt([{"role": "user", "content": "Say something."}])

    def run(self, temperature: float) -> None:
        policy, name = self._policy, self._server.name
        self._weights.publish(policy, step=0)
        tokens, sampled = self._sample(temperature)
        if (gap := self._gap(sampled, self._score(tokens, temperature))) > _LARGEST_MEAN_GAP:
            raise UsageError(
                f"{name} gives log-probs that are {gap:.2f} from the trainer's; "
                f"it must serve {policy.source}, freshly started and not quantised"
            )
        if policy.lora_rank:
            self._check_adapter(tokens, rounding=gap * min(1, temperature))

    def _check_adapter(self, tokens: Sequence[int], rounding: float) -> None:
        """A new LoRA changes nothing, so a server that ignores it would pass the first check."""
        noisy = self._noisy_adapter(tokens)
        self._weights.publish(self._policy, 0, noisy)
        tokens, sampled = self._sample(temperature=1)
        with self._policy.placement.swapped_in(noisy):
            expected = self._score(tokens)
        effect, gap = self._gap(expected, self._score(tokens)), self._gap(expected, sampled)
        if gap > _LARGEST_MISSED_SHARE * effect + rounding + 1e-3:
            raise UsageError(
                f"{self._server.name} ignores all or part of the LoRA: a trial adapter moves the "
                f"trainer's log-probs by {effect:.2f}, and the server's are {gap:.2f} from them; "
                "use --lora-rank 0, or the built-in sampler"
            )

    def _noisy_adapter(self, tokens: Sequence[int]) -> dict[str, nn.Parameter]:
        """A copy of the LoRA, with just enough noise to move the log-probs of `tokens` clearly."""
        policy, before = self._policy, self._score(tokens)
        for scale in _NOISE_SCALES:
            noisy, generator = policy.copy_of_trainable(), torch.Generator().manual_seed(0)
            for name, weights in noisy.items():
                if ".lora_B." in name:
                    noise = torch.randn(weights.shape, generator=generator)
                    weights.data += noise.to(weights) * scale / sqrt(policy.lora_rank or 1)
            with policy.placement.swapped_in(noisy):
                if self._gap(before, self._score(tokens)) >= _ADAPTER_EFFECT:
                    break
        return noisy

    def _sample(self, temperature: float) -> tuple[Sequence[int], Sequence[float]]:
        server, policy = self._server, self._policy

        def ask() -> list[Draw]:
            adapter = self._weights.serve_latest([policy])[policy].adapter
            if temperature != 1:
                server.check_logprobs(adapter, self._prompt)
            return server.complete(
                adapter,
                self._prompt,
                (),
                max_tokens=_TRIAL_TOKENS,
                temperature=temperature,
                seed=0,
                ignore_eos=True,
            )

        tokens, logprobs = zip(*policy.ranks.once(ask), strict=True)
        if max(tokens) >= policy.model.get_output_embeddings().weight.shape[0]:
            raise UsageError(f"{server.name} has another vocabulary than {policy.source}")
        return tokens, logprobs

    @torch.no_grad()
    def _score(self, tokens: Sequence[int], temperature: float = 1.0) -> list[float]:
        ids = [*self._prompt, *tokens]
        row = Row(ids, list(range(len(self._prompt), len(ids))))
        [(_, logprobs, _)] = self._policy.outputs([row], temperature, len(ids))
        return logprobs.tolist()

    def _gap(self, first: Sequence[float], second: Sequence[float]) -> float:
        """The same on every rank, so that all decide alike."""
        gap = fmean(abs(a - b) for a, b in zip(first, second, strict=True))
        return max(self._policy.ranks.gather(gap))
