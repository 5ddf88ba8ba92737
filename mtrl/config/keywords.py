"""The settings as typed keyword arguments, so that editors complete and check them.

Written by scripts/write_keywords.py. Edit the settings, and run it again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Path = str | PathLike[str]


class _ModelKeywords(TypedDict, total=False):
    data: Path | Collection[Any] | None
    test_data: Path | Collection[Any] | None
    split_by: str | None
    corpus: Path | None
    options: Mapping[str, Any]
    weights: Mapping[str, float | Mapping[int, float]]
    seed: int
    model: Any
    models: Mapping[str, Path]
    tool_format: Literal["auto", "native", "tags"]
    chat_template_kwargs: Mapping[str, Any]
    load_in_4bit: bool
    device: Literal["auto", "cuda", "mps", "cpu"]
    precision: Literal["auto", "fp32", "bf16"]
    prefix_tree: bool
    parallel_episodes: int
    kv_cache_gb: float | None
    max_turn_tokens: int
    max_episode_tokens: int | None
    max_context_tokens: int | None
    max_observation_tokens: int
    thinking_budget: int | None
    episode_thinking_budget: int | None
    length_cost: float
    keep_turns: int | None
    keep_results: int | None
    summarise_every: int | None
    max_episode_seconds: float | None
    max_episode_cost: float | None
    input_price: float
    output_price: float
    call_price: float
    env_workers: int
    ray_address: str | None
    tokenizer: Any
    rubric: Any


class _RunKeywords(_ModelKeywords, total=False):
    steps: int | None
    token_budget: int | None
    eval_episodes: int
    checkpoint_seconds: float
    log_to: Literal["tensorboard", "wandb"] | None
    warmup: int
    demos: Path | None
    max_demos: int | None
    start_seed: int
    sft_batch_size: int
    sft_learning_rate: float | None
    lora_rank: int
    lora_alpha: float | None
    lora_dropout: float
    lora_target_modules: Sequence[str] | str
    lr_scheduler_type: Literal["constant", "linear", "cosine"]
    lr_warmup_steps: int
    max_grad_norm: float
    micro_batch_tokens: int | None
    gradient_checkpointing: bool
    average_weights: bool
    learning_rate: float | None
    tasks_per_step: int
    task_sampler: str | Callable[..., Any] | None
    group_size: int
    updates_per_step: int
    passes: int
    temperature: float
    random_budgets: bool
    branching: bool
    imitation: float | None
    solved_prefixes: bool
    segment_turns: int | None
    straggler_seconds: float | None
    information_gain: float
    max_kl: float
    importance_cap: float
    entropy_bonus: float
    clip: float
    clip_high: float | None
    normalise: Literal["token", "sequence", "constant"]
    kl_coef: float
    skip_invalid_episodes: bool
    discount: float
    gae: Literal["token", "turn"]
    gae_lambda: float
    bootstrap: bool
    value_clip: float
    critic_learning_rate: float | None
    teacher: Path | None
    scale_rewards: bool | None
    step_coef: float
    step_discount: float
    leave_one_out: bool
    turn_coef: float


class TrainKeywords(_RunKeywords, total=False):
    learners: Sequence[str] | str
    self_play: bool
    alternate: int
    partner_pool: int
    pool_every: int
    sampler: Literal["auto", "local", "vllm", "sglang"]
    server_program: Path | None
    server_args: str | None
    server_gpus: int | None
    fsdp: bool
    vllm_url: str | None
    sglang_url: str | None
    max_staleness: int
    trainer: str | Callable[..., Any]
    eval_every_tokens: int | None
    validate_every: int | None
    eval_split: Literal["test", "train"]
    journal: bool | None


class CompareKeywords(_RunKeywords, total=False):
    trainers: Sequence[str | Callable[..., Any]]
    seeds: int
    warm_starts: bool
    rates: int
    scorings: int
    threshold: float | None
    workers: int | None


class EvalKeywords(_ModelKeywords, total=False):
    sampler: Literal["auto", "local", "vllm", "sglang"]
    server_program: Path | None
    server_args: str | None
    server_gpus: int | None
    episodes: int
    split: Literal["test", "train", "all"]
    temperature: float
    sweep: Sequence[int] | str
    plot: Path | None
    samples: int
    within: float | None
    base_url: str | None
    key_variable: str | None
    max_cost: float | None
    against: Path | None
    against_url: str | None
    against_key_variable: str | None
