"""What a grammar adds to the processor time of a step, when all else is the same.

A grammar changes which episodes are sampled, and episodes differ in cost by far more than a
grammar does. So an untimed step samples under the grammar, and both sides then replay its tokens:
each does all the work of drawing a token, and goes on with the recorded one. Both train on them.

python -m benchmarks.grammar_cost mtrl/sql --keys '{"model": "MODEL", "data": "SPIDER"}'
"""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from time import process_time
from typing import Any
from unittest.mock import patch

import cyclopts

from mtrl import registry
from mtrl.chat.grammars import masks
from mtrl.config.commands import TrainConfig, merge_keys, with_defaults
from mtrl.models.engine import Context
from mtrl.models.inference import LocalInference
from mtrl.models.local_sampler import LocalSampler
from mtrl.models.policy import Policy
from mtrl.models.sources import load_policy
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.environments import pool_of
from mtrl.sampling.sampler import Completion, Draw, SamplingParams
from mtrl.trainers.algorithms.grpo import MTGRPO
from mtrl.trainers.credit.groups import scored_groups

# The weights stay as they are, and neither side has a step to take back.
_STANDING_STILL = {"learning_rate": 1e-30, "max_kl": 1e30}
_RECORDED: dict[tuple[str, int], list[Draw]] = {}


class Replaying(LocalSampler):
    """It records each turn that it meets for the first time."""

    @cached_property
    def _turns(self) -> Counter[str]:
        """For each episode's random stream, the turns that it has ended."""
        return Counter()

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion:
        completion = await super().sample(ids, params)
        draws = list(zip(completion.ids, completion.logprobs, strict=True))
        _RECORDED.setdefault(self._turn_of(params), draws)
        self._turns[repr((params.seed, params.stream))] += 1
        return completion

    def _turn_of(self, params: SamplingParams) -> tuple[str, int]:
        stream = repr((params.seed, params.stream))
        return stream, self._turns[stream]

    def _pick(self, logits: Any, takers: Sequence[Context], *rest: Any) -> list[Draw]:
        draws, ahead = super()._pick(logits, takers, *rest), Counter[Context]()
        for n, context in enumerate(takers):
            request = self._running[context]
            recorded = _RECORDED.get(self._turn_of(request.params), [])
            if (place := len(request.completion.ids) + ahead[context]) < len(recorded):
                draws[n] = recorded[place]
            ahead[context] += 1
        return draws


def take_step(env: str, config: TrainConfig, policy: Policy, number: int) -> tuple[float, Any]:
    """Its processor seconds, and its turns."""
    masks._shared.cache_clear()  # or the replay would find the masks of the recording
    with pool_of(env, config, "train") as envs, patch("mtrl.models.policy.LocalSampler", Replaying):
        algorithm, started = MTGRPO(config, policy), process_time()
        episodes = Collector(config, envs, LocalInference({"": policy})).batch(number).episodes
        algorithm.give_credit(scored_groups(episodes))
        algorithm.update(episodes)
        turns = [(turn.ids, turn.advantage) for episode in episodes for turn in episode.turns]
        return process_time() - started, turns


def main(env: str = "mtrl/search-qa", keys: str = "{}", steps: int = 2) -> None:
    """`keys` are settings of a run, as JSON. Its model must be able to call tools."""
    settings = with_defaults(registry.require(env).train, json.loads(keys) | _STANDING_STILL)
    sides = {
        name: TrainConfig.parse(merge_keys(settings, {"options": {"strict_tools": is_strict}}), env)
        for name, is_strict in (("with", True), ("without", False))
    }
    policy = load_policy(env, sides["with"], sides["with"].lora_rank)
    seconds, tokens = {name: list[float]() for name in sides}, 0
    for number in range(steps):
        _RECORDED.clear()
        _, recorded = take_step(env, sides["with"], policy, number)
        tokens += sum(len(ids) for ids, _ in recorded)
        for name in sorted(sides, reverse=bool(number % 2)):  # the machine's speed drifts
            spent, turns = take_step(env, sides[name], policy, number)
            if turns != recorded:
                raise RuntimeError(f"the step {name} a grammar did not repeat the recorded turns")
            seconds[name].append(spent)
    ratio = sum(seconds["with"]) / sum(seconds["without"])
    print(json.dumps({"ratio": ratio, "sampled_tokens": tokens, "seconds": seconds}))


if __name__ == "__main__":
    cyclopts.run(main)
