"""One step of TRL's `GRPOTrainer`, unchanged, on the same episodes' worth of work.

TRL's own tool loop goes on only after a tool call and has no limit per turn, so it cannot play
these environments. The `rollout_func` here does what that loop does: for each turn, one call of
the trainer's own generation on the token ids so far, for the episodes that have not ended.
"""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.scripted_inference import OneSampler, Request, WholeTurns
from benchmarks.speed.meter import Meter, steps_on
from mtrl.chat.renderers.choice import renderer_for
from mtrl.config.commands import TrainConfig
from mtrl.models.loading import pick_device, uses_bf16
from mtrl.models.lora import lora_config
from mtrl.models.memory import reuse_freed_memory
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.tasks import Stream, TaskSource
from mtrl.sampling.sampler import Draw
from mtrl.trainers.trl.inputs import Columns, columns_of, reward_column
from mtrl.types import Episode


def _generate(trainer: Any, requests: list[Request]) -> list[list[Draw]]:
    turns, _, _ = trainer._generate_single_turn([list(ids) for ids, _ in requests], None, {}, 1)
    return [[(token, 0.0) for token in turn] for turn in turns]


def step(env: str, config: TrainConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are keys of `GRPOConfig` that change TRL's speed and not its result."""
    device = pick_device(config.device)
    bf16 = uses_bf16(config.precision, device)
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    dtype = torch.bfloat16 if bf16 and config.lora_rank else torch.float32
    model = AutoModelForCausalLM.from_pretrained(config.model, dtype=dtype)
    renderer = renderer_for(tokenizer, model.generation_config.eos_token_id, config)
    limits = Limits(config.max_turn_tokens, context=model.config.max_position_embeddings)
    count = config.tasks_per_step * config.group_size
    micro_batches = count // settings["per_device_train_batch_size"]
    episodes: list[Episode] = []

    def roll_out(prompts: list[str], trainer: Any) -> Columns:
        number = trainer.state.global_step // config.updates_per_step
        source = TaskSource(envs, config.seed, (), None)
        tasks = source.take(number * config.tasks_per_step, config.tasks_per_step)
        seed = [config.seed, Stream.ROLLOUTS, number]
        inference = OneSampler(renderer, WholeTurns(partial(_generate, trainer)))
        episodes[:] = play(requests_for(tasks, config.group_size, seed, limits), envs, inference)
        meter.sampled()
        return columns_of(episodes, tokenizer.eos_token_id)

    class Timing(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if state.global_step % config.updates_per_step == 0:
                meter.start()

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if state.global_step == state.max_steps:
                meter.stop()

    lora = lora_config(config.lora_rank) if config.lora_rank else None
    config = config.model_copy(update={"parallel_episodes": count})
    with pool_of(env, config, "train") as envs, TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            output_dir=scratch,
            seed=config.seed,
            use_cpu=device.type == "cpu",
            bf16=bf16,
            max_steps=steps_on(device) * config.updates_per_step,
            temperature=config.temperature,
            learning_rate=config.learning_rate_of("learning_rate"),
            num_generations=config.group_size,
            steps_per_generation=micro_batches,
            gradient_accumulation_steps=micro_batches // config.updates_per_step,
            max_completion_length=limits.context,
            generation_kwargs={"max_new_tokens": limits.turn},
            activation_checkpointing=False,
            disable_dropout=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings,
        )
        trainer = GRPOTrainer(
            model=model,
            processing_class=tokenizer,
            args=arguments,
            peft_config=lora,
            train_dataset=Dataset.from_dict({"prompt": ["-"] * config.tasks_per_step}),
            rollout_func=roll_out,
            reward_funcs=[reward_column("outcome"), reward_column("turn_rewards")],
            callbacks=[Timing()],
        )
        trainer.remove_callback(PrinterCallback)
        reuse_freed_memory()  # as mtrl does for itself
        meter = Meter(model, bf16)
        trainer.train()
    return meter.report(episodes, None)
