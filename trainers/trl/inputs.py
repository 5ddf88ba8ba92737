"""An environment as what TRL's `GRPOTrainer` takes: a dataset, a rollout function and rewards."""

from collections.abc import Callable, Collection, Sequence
from math import gcd
from typing import Any

from mtrl.arguments import Env, name_and_keys
from mtrl.config.base import require_extra
from mtrl.config.commands import ModelConfig
from mtrl.errors import UsageError
from mtrl.models.inference import LocalInference
from mtrl.models.policy import Policy
from mtrl.registry import members_of
from mtrl.rollouts.collector import play, unless_all_failed
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.types import Episode

Columns = dict[str, list[Any]]


def for_trl(env: Env, **keys: Any) -> dict[str, Any]:
    """Keywords for `trl.GRPOTrainer`, which then trains on an environment's training tasks.

    `keys` are those that `train` and `evaluate` share, such as `data` and `max_turn_tokens`.
    There are two reward functions: the outcome, and the sum of the turns' rewards.
    """
    require_extra("trl", "for_trl")
    from datasets import Dataset

    name, keys = name_and_keys(env, keys)
    if members_of(name):
        raise UsageError("for_trl takes no mixture, because TRL would not keep to its shares")
    rollouts = _LiveRollouts(name, ModelConfig.parse(keys, "for_trl"))
    return {
        "train_dataset": Dataset.from_dict({"prompt": list(rollouts.task_of)}),
        "rollout_func": rollouts,
        "reward_funcs": [reward_column("outcome"), reward_column("turn_rewards")],
    }


def reward_column(name: str) -> Callable[..., list[float | None]]:
    def reward(**columns: Any) -> list[float | None]:
        return list(columns[name])

    reward.__name__ = name  # TRL names its metrics after the function
    return reward


def columns_of(episodes: Sequence[Episode], filler: int, left_out: Collection[int] = ()) -> Columns:
    """A row for each episode. One that failed or is `left_out` has no reward and no loss."""
    rows = [
        _row(episode)
        if episode.turns and not episode.failure and n not in left_out
        else _blank(filler)
        for n, episode in enumerate(episodes)
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


def by_token(episode: Episode, of_turn: Callable[[int], list[Any]], other: Any) -> list[Any]:
    """A value for each token after the opening prompt: `of_turn(k)` for turn k, `other` between."""
    values: list[Any] = []
    for k, turn in enumerate(episode.turns):
        values += [other] * len(turn.prompt_ids) if k else []
        sampled = dict(zip(turn.positions(0), of_turn(k), strict=True))
        values += [sampled.get(position, other) for position in range(len(turn.spoken))]
    return values


def _row(episode: Episode) -> dict[str, Any]:
    first, *later = turns = episode.turns
    if any(turn.new_context for turn in later):
        raise UsageError(
            "TRL takes an episode as one sequence, but this environment rewrites its chat"
        )
    if any(turn.grammar for turn in turns):
        raise UsageError("TRL cannot train on turns that were sampled under a grammar; use grpo")
    return {
        "prompt_ids": first.prompt_ids,
        "completion_ids": first.spoken
        + [token for turn in later for token in turn.prompt_ids + turn.spoken],
        "logprobs": by_token(episode, lambda k: turns[k].logprobs, 0.0),
        "env_mask": by_token(episode, lambda k: [1] * len(turns[k].ids), 0),
        "outcome": episode.outcome_reward,
        "turn_rewards": sum(turn.reward for turn in turns),
    }


def _blank(filler: int) -> dict[str, Any]:
    tokens = {
        "prompt_ids": [filler],
        "completion_ids": [filler],
        "logprobs": [0.0],
        "env_mask": [0],
    }
    return tokens | {"outcome": None, "turn_rewards": None}


class _LiveRollouts:
    """Plays TRL's prompts with TRL's model, through our sampler."""

    def __init__(self, env: str, config: ModelConfig):
        self._config, self._envs = config, pool_of(env, config, "train").__enter__()
        # TRL passes on the prompt alone, and two tasks may ask the same question.
        self.task_of = {f"{n}: {t.question}": n for n, t in enumerate(self._envs.tasks)}
        self._policy: Policy | None = None
        self._calls = 0

    def __call__(self, prompts: list[str], trainer: Any) -> Columns:
        model = trainer.accelerator.unwrap_model(trainer.model)
        was_training = model.training
        # Prompts arrive repeated, and a rank may hold only a part of a group.
        repeats = trainer.num_generations if was_training else trainer.num_generations_eval
        size = gcd(repeats, len(prompts))
        self._calls += 1
        seed = [
            trainer.args.seed,
            trainer.args.process_index,
            trainer.state.global_step,
            self._calls,
        ]
        try:
            policy = self._policy_of(model.eval(), trainer)
            tasks = [self.task_of[prompt] for prompt in prompts[::size]]
            limits = Limits.of(self._config, policy.max_positions)
            step = trainer.state.global_step if was_training else None
            requests = requests_for(tasks, size, seed, limits, temperature=trainer.args.temperature)
            inference = LocalInference({"": policy})
            episodes = unless_all_failed(play(requests, self._envs, inference, step))
        finally:
            model.train(was_training)
        return columns_of(episodes, policy.tokenizer.eos_token_id)

    def _policy_of(self, model: Any, trainer: Any) -> Policy:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        if self._policy is None or self._policy.model is not model:
            placed = {
                "device": model.device.type,
                "precision": "bf16" if trainer.args.bf16 else "fp32",
            }
            tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
            self._policy = Policy(self._config.model_copy(update=placed), loaded=(tokenizer, model))
        return self._policy
