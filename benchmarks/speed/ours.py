"""One step of mt-grpo."""

from itertools import chain
from typing import Any

from benchmarks.speed.meter import Meter, steps_on
from benchmarks.speed.work import clock, matmul_rate
from mtrl.config.commands import TrainConfig
from mtrl.models.inference import LocalInference
from mtrl.models.loading import suited_to_device
from mtrl.models.policy import Policy
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.environments import pool_of
from mtrl.rows import Row, rows_of
from mtrl.sampling.sampler import SamplingParams
from mtrl.sampling.scheduler import run_together
from mtrl.trainers.algorithms.grpo import MTGRPO
from mtrl.trainers.credit.groups import scored_groups


def step(env: str, config: TrainConfig) -> dict[str, Any]:
    config = suited_to_device(config)
    with pool_of(env, config, "train") as envs:
        policy = Policy(config, config.lora_rank, config.seed)
        collector = Collector(config, envs, LocalInference({"": policy}))
        algorithm = MTGRPO(config, policy)
        _do_what_a_run_does_once(algorithm)
        meter = Meter(policy.model, policy.bf16 or policy.narrow)
        for number in range(steps_on(policy.device)):
            meter.start()
            episodes = collector.batch(number).episodes
            meter.sampled()
            algorithm.give_credit(scored_groups(episodes))
            metrics = algorithm.update(episodes)
            meter.stop()
    report = meter.report(episodes, rows := rows_of(episodes))
    return report | {"ratio_gap": metrics["ratio_gap"]} | _pass_again(algorithm, rows)


def _do_what_a_run_does_once(algorithm: MTGRPO) -> None:
    """Its first pass compiles a GPU's kernels or packs a CPU's weights, and its first update is
    measured twice."""
    with algorithm.policy.sampler() as sampler:
        run_together([sampler.sample([0, 1], SamplingParams(max_tokens=1))])
    algorithm.trust_region.is_calibrated = True


def _pass_again(algorithm: MTGRPO, rows: list[Row]) -> dict[str, float]:
    """Forward and backward as in any later step, which finds its memory paged in.

    A shared machine's speed drifts within seconds, so its rate is taken between micro-batches.
    """
    policy = algorithm.policy
    device, seconds, possible_flops = policy.device, 0.0, 0.0
    started = clock(device)
    batches = policy.outputs(rows, algorithm.config.temperature, algorithm.learner.max_tokens)
    for batch in chain(batches, [None]):  # trunks go backward after their last rows
        if batch:
            batch[1].sum().backward()
        spent = clock(device) - started
        seconds += spent
        possible_flops += spent * matmul_rate(
            device, policy.bf16 or policy.narrow, for_seconds=spent / 6
        )
        started = clock(device)
    return {"pass_seconds": seconds, "pass_possible_flops": possible_flops}
