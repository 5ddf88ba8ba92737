"""One of our steps as a short run of a TRL trainer, on our model and our optimiser.

The trainer is made anew each time, so that a run's checkpoint holds all the state that there is.
"""

import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import constants
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback

from mtrl.trainers.base import Trainer


def run_stint(
    ours: Trainer,
    make_trainer: Callable[..., Any],
    make_config: Callable[..., Any],
    **arguments: Any,
) -> list[dict[str, float]]:
    """Train, and return what TRL logged for each update."""
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    policy, optimizer = ours.policy, ours.learner.optimizer
    optimizer.param_groups[0]["lr"] = ours.config.rate(ours.rate_key)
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
