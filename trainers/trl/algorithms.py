"""The `trl-` trainers: our episodes or demonstrations, and TRL's loss and updates.

Each of our steps is a short run of a TRL trainer, on our model and our optimiser. It is made anew
each time, so that a run's checkpoint holds all the state that there is.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from datasets import Dataset
from huggingface_hub import constants
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from mtrl.config.base import Settings as BaseSettings
from mtrl.config.trainers import MTGRPOSettings, ScaledSettings
from mtrl.rows import Row
from mtrl.trainers.algorithms.base import Algorithm, Metrics
from mtrl.trainers.algorithms.grpo import GRPO, MTGRPO
from mtrl.trainers.algorithms.sft import SFT
from mtrl.trainers.credit.groups import Options, outcome_only, scored_groups
from mtrl.trainers.learner import Update
from mtrl.trainers.trl.inputs import by_token, columns_of, reward_column
from mtrl.types import Episode

_LOSS_TYPES = {"token": "dapo", "sequence": "grpo", "constant": "dr_grpo"}
_NO_LABEL = -100


class TRLGRPO(GRPO):
    """TRL finds the advantages itself. Ours, which are the same, only go to the run's log."""

    Settings: ClassVar[type[BaseSettings]] = ScaledSettings

    def credit(self, group: Sequence[Episode]) -> Sequence[Sequence[float]]:
        return outcome_only(group, Options(self._options.scale))

    def update(self, episodes: list[Episode], off_policy: bool = False) -> Metrics:
        config = self.config
        if not (groups := scored_groups(episodes, config.skip_invalid_episodes)):
            return super().update(episodes)
        gap = self._gap_on(groups[0][0])
        left_out = {n for n, episode in enumerate(episodes) if not _has_credit(episode)}
        columns = columns_of(episodes, self.policy.tokenizer.eos_token_id, left_out)
        pairs = zip(columns["prompt_ids"], columns["completion_ids"], strict=True)
        lengths = [len(prompt) + len(completion) for prompt, completion in pairs]

        tasks = len(episodes) // config.group_size
        updates = largest_divisor(len(episodes), min(config.updates_per_step, tasks))
        share = len(episodes) // updates
        rows = micro_batch_rows(share, max(lengths), self.learner.max_tokens)
        make_trainer = partial(
            self._trainer_of(episodes),
            train_dataset=Dataset.from_dict({"prompt": [str(n) for n in range(tasks)]}),
            rollout_func=lambda prompts, trainer: columns,
            reward_funcs=[reward_column("outcome")],
        )
        logs = run_trl_step(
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
            scale_rewards="group" if self._options.scale else "none",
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
    Settings = MTGRPOSettings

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
        # TRL trims or pads a micro-batch in every tensor but this one.
        given, width = inputs["advantages"], inputs["completion_ids"].size(1)
        fitted = pad(given, (0, width - given.size(1)))
        return super().compute_loss(model, inputs | {"advantages": fitted}, *args, **keywords)


def _has_credit(episode: Episode) -> bool:
    return any(turn.advantage is not None for turn in episode.turns)


def _token_advantages(episode: Episode) -> list[float]:
    turns = episode.turns
    return by_token(episode, lambda k: [turns[k].advantage] * len(turns[k].ids), 0.0)


class TRLSFT(SFT):
    def _update(self, rows: list[Row], tokens: int) -> Update:
        lengths = [len(row.ids) for row in rows]
        at_once = micro_batch_rows(len(rows), max(lengths), self.learner.max_tokens)
        columns = {"input_ids": [row.ids for row in rows], "labels": list(map(_labels, rows))}
        [log] = run_trl_step(
            self,
            partial(SFTTrainer, train_dataset=Dataset.from_dict(columns)),
            SFTConfig,
            max_steps=1,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=len(rows) // at_once,
            max_length=None,  # by default TRL would cut off the last turns
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        return Update(log["loss"], log["grad_norm"], sum(lengths))


def _labels(row: Row) -> list[int]:
    trained = set(row.positions)
    return [token if at in trained else _NO_LABEL for at, token in enumerate(row.ids)]


def run_trl_step(
    ours: Algorithm,
    make_trainer: Callable[..., Any],
    make_config: Callable[..., Any],
    **arguments: Any,
) -> list[dict[str, float]]:
    """Train, and return what TRL logged for each update."""
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    policy, optimizer = ours.policy, ours.learner.optimizer
    optimizer.param_groups[0]["lr"] = ours.learning_rate
    use_cache = policy.model.config.get_text_config().to_dict().get("use_cache")
    device = policy.model.device
    # Each new trainer would report its use to the hub.
    no_telemetry = patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with TemporaryDirectory() as scratch, no_telemetry:
        config = make_config(
            output_dir=scratch,
            seed=ours.config.seed % 2**32,
            use_cpu=policy.device.type == "cpu",
            bf16=policy.bf16,
            activation_checkpointing=False,
            max_grad_norm=ours.config.max_grad_norm,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **arguments,
        )
        _keep_to_one_device(config, device)
        try:
            trainer = make_trainer(
                model=policy.model,
                processing_class=policy.tokenizer,
                args=config,
                optimizers=(optimizer, LambdaLR(optimizer, lambda _: 1.0)),
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        finally:
            vars(policy.model).pop("forward", None)  # TRL wraps it for each new trainer
            policy.model.config.get_text_config().use_cache = use_cache is not False
            policy.model.eval()
    return [entry for entry in trainer.state.log_history if "grad_norm" in entry]


def _keep_to_one_device(config: Any, device: torch.device) -> None:
    """transformers takes the first GPU, and the others for DataParallel, which TRL refuses."""
    config._n_gpu = min(config.n_gpu, 1)
    if device.type == "cuda":
        config._setup_devices = device
        torch.cuda.set_device(device)


def micro_batch_rows(rows: int, longest: int, max_tokens: int) -> int:
    """TRL's micro-batches are all of one size."""
    return largest_divisor(rows, at_most=max_tokens // longest)


def largest_divisor(number: int, at_most: int) -> int:
    return next(n for n in range(max(1, min(number, at_most)), 0, -1) if number % n == 0)
