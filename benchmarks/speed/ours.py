"""One step of mt-grpo."""

from typing import Any

from benchmarks.speed.meter import Meter
from mtrl.config import TrainConfig
from mtrl.models.policy import Policy
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.grpo import MTGRPO
from mtrl.trainers.rows import rows_of
from mtrl.trainers.splits import rollouts_of


def step(env: str, config: TrainConfig) -> dict[str, Any]:
    with rollouts_of(env, config, "train") as rollouts:
        policy = Policy(config, config.lora_rank, config.seed)
        trainer = MTGRPO(config, policy, rollouts, Demonstrations(rollouts.env, (), None, 0))
        meter = Meter(policy.model, policy.bf16)
        meter.start()
        episodes = trainer.play(0)
        meter.sampled()
        metrics = trainer.learn(episodes)
        meter.stop()
    return meter.report(episodes, rows_of(episodes)) | {"ratio_gap": metrics["ratio_gap"]}
