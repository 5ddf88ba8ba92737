"""`trl-grpo` and `trl-mt-grpo`: our episodes, and TRL's loss and updates."""

from functools import partial
from statistics import fmean
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from mtrl.trainers.base import Metrics
from mtrl.trainers.grpo import GRPO, MTGRPO
from mtrl.trainers.trl.inputs import by_token, columns_of, reward_column
from mtrl.trainers.trl.stint import largest_divisor, micro_batch_rows, run_stint
from mtrl.types import Episode

_LOSS_TYPES = {"token": "dapo", "sequence": "grpo", "constant": "dr_grpo"}
# TRL's reference would be the model from before the warm-up.
_NEITHER_TAKES = ("branching", "kl_coef", "vllm_url", "segment_turns")


class TRLGRPO(GRPO):
    """TRL finds the advantages itself. Ours, which are the same, only go to the run's log."""

    unsupported: ClassVar[tuple[str, ...]] = (*_NEITHER_TAKES, "leave_one_out", "discount")
    shares_work = False

    def _update(self, episodes: list[Episode], groups: list[list[Episode]]) -> Metrics:
        config = self.config
        gap = self._gap_on(groups[0][0])
        left_out = {n for n, episode in enumerate(episodes) if not _has_credit(episode)}
        columns = columns_of(episodes, self.policy.tokenizer.eos_token_id, left_out)
        pairs = zip(columns["prompt_ids"], columns["completion_ids"], strict=True)
        lengths = [len(prompt) + len(completion) for prompt, completion in pairs]

        tasks = len(episodes) // config.group_size
        updates = largest_divisor(len(episodes), min(config.updates_per_step, tasks))
        share = len(episodes) // updates
        rows = micro_batch_rows(share, max(lengths), config.micro_batch_tokens)
        make_trainer = partial(
            self._trainer_of(episodes),
            train_dataset=Dataset.from_dict({"prompt": [str(n) for n in range(tasks)]}),
            rollout_func=lambda prompts, trainer: columns,
            reward_funcs=[reward_column("outcome")],
        )
        logs = run_stint(
            self,
            make_trainer,
            GRPOConfig,
            max_steps=updates * config.passes,
            num_iterations=config.passes,
            num_generations=config.group_size,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=share // rows,
            generation_batch_size=len(episodes),
            shuffle_dataset=False,
            temperature=config.temperature,
            scale_rewards="group" if config.scale_rewards else "none",
            loss_type=_LOSS_TYPES[config.normalise],
            max_completion_length=self._longest_episode,
            epsilon=config.clip,
            epsilon_high=config.clip_high,
            entropy_coef=config.entropy_bonus,
            disable_dropout=True,
        )
        return {
            "ratio_gap": gap,
            "clipped": fmean(entry["clip_ratio/region_mean"] for entry in logs),
            "loss": fmean(entry["loss"] for entry in logs),
            "grad_norm": fmean(entry["grad_norm"] for entry in logs),
            "trained_tokens": sum(lengths) * config.passes,
        }

    def _trainer_of(self, episodes: list[Episode]) -> Any:
        return GRPOTrainer


class TRLMTGRPO(TRLGRPO, MTGRPO):
    unsupported = _NEITHER_TAKES

    def _trainer_of(self, episodes: list[Episode]) -> Any:
        advantages = [_token_advantages(e) if _has_credit(e) else [0.0] for e in episodes]
        return partial(_GivenAdvantages, advantages)


class _GivenAdvantages(GRPOTrainer):  # type: ignore[misc]
    """TRL's loss takes an advantage for each token, but no public hook supplies them."""

    def __init__(self, advantages: list[list[float]], **keywords: Any):
        super().__init__(**keywords)
        self._given = pad_sequence([torch.tensor(row) for row in advantages], batch_first=True)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": self._given.to(batch["advantages"])}

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **keywords: Any) -> Any:
        # TRL trims a micro-batch's padding from every tensor but this one.
        trimmed = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super().compute_loss(model, inputs | {"advantages": trimmed}, *args, **keywords)


def _has_credit(episode: Episode) -> bool:
    return any(turn.advantage is not None for turn in episode.turns)


def _token_advantages(episode: Episode) -> list[float]:
    turns = episode.turns
    return by_token(episode, lambda k: [turns[k].advantage] * len(turns[k].ids), 0.0)
