"""What is settled, refused or remarked on before a run's first step."""

import logging
from collections.abc import Mapping
from math import ceil
from typing import Any, TypeVar

from mtrl.chat.actions import THINK, message_text
from mtrl.config.commands import TINY, RunKeys, TrainConfig
from mtrl.config.conflicts import Features, features_of, refuse_conflicts
from mtrl.config.groups import GameSettings
from mtrl.envs.tasks.splits import split_keys
from mtrl.errors import EnvFailure, NoDemonstrator, UsageError, unknown, warn_once
from mtrl.evaluation.scores import held_out_tasks
from mtrl.models.policy import Policy
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.demonstrations import Demos, demonstrations_of
from mtrl.rollouts.environments import roles_with_a_policy
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.task_samplers import SKIP_SOLVED
from mtrl.rollouts.tasks import sampler_of
from mtrl.runs.checkpoints import needs_own_models
from mtrl.trainers.algorithms.base import Algorithm, OnPolicy
from mtrl.training.information_gain import require_answers

_Keys = TypeVar("_Keys", bound=RunKeys)
_VALIDATION_SHARE = 0.1
_NEEDS_WHOLE_EPISODES = "it needs whole episodes of one role"


def without_idle_game_settings(env: str, config: TrainConfig) -> TrainConfig:
    """They take a game with models in two or more roles."""
    if len(roles_with_a_policy(env, config)) > 1:
        return config
    idle = [name for name in ("self_play", "alternate", "partner_pool") if getattr(config, name)]
    for name in idle:
        warn_once(f"Note: {name} has no effect, because only one role has a local model.")
    return config.model_copy(update={name: getattr(GameSettings(), name) for name in idle})


def check_combination(env: str, config: TrainConfig) -> Features:
    roles = roles_with_a_policy(env, config)
    own_models = config.lora_rank > 0 and needs_own_models(config, roles)
    refuse_conflicts(features := features_of(config, roles, own_models))
    sampler_of(config.task_sampler)
    for role in config.learners:
        if role not in roles:
            raise UsageError(f"learners: {unknown('role', role, roles)}")
    return features


def with_a_possible_warmup(config: _Keys, demos: Demos, is_needed: bool) -> _Keys:
    """One that is needed, and has no demonstrator, fails now and not after the scoring."""
    try:
        if config.warmup:
            _try_each_source(demos)
    except NoDemonstrator as error:
        if is_needed:
            raise
        warn_once(f"Note: there is no warm-up, because {error.fact}.")
        return config.model_copy(update={"warmup": 0})
    return config


def with_a_possible_imitation(
    config: TrainConfig,
    kind: type[Algorithm],
    policies: Mapping[str, Policy],
    demos: Demos,
    is_alone: bool,
) -> TrainConfig:
    """For a new run. It turns a default imitation off where that cannot work, or would do harm."""
    if not kind.imitation_share(config):
        return config
    is_whole, is_default = has_whole_episodes(config, policies), config.imitation is None
    # An expert has no thoughts to speak of, and would teach a model to skip its own.
    thinks = any(policy.renderer.thinks for policy in policies.values())
    # In a comparison, one side alone would have the expert.
    suits = is_alone and (config.warmup or config.demos or not thinks)
    if is_default and not (suits and is_whole and (config.warmup or not _lack_of(demos))):
        return config.model_copy(update={"imitation": 0.0})
    if not is_default and (cause := _lack_of(demos) if is_whole else _NEEDS_WHOLE_EPISODES):
        warn_once(f"Note: imitation has no effect, because {cause}.")
    return config


def with_a_task_sampler(
    config: TrainConfig, kind: type[Algorithm], policies: Mapping[str, Policy], is_alone: bool
) -> TrainConfig:
    """For a new run. The sides of a comparison meet the same tasks, and no game stays won."""
    if kind.skips_solved_tasks and is_alone and len(policies) == 1 and not config.task_sampler:
        return config.model_copy(update={"task_sampler": SKIP_SOLVED})
    return config


def has_whole_episodes(config: TrainConfig, policies: Mapping[str, Policy]) -> bool:
    return not config.segment_turns and len(policies) == 1


def _lack_of(demos: Demos) -> str | None:
    """Why there are none. In a mixture, one expert is enough."""
    for part in demos.parts:
        try:
            part.take(0, 1)
        except (NoDemonstrator, EnvFailure) as error:
            cause = error.fact if isinstance(error, NoDemonstrator) else str(error)
        else:
            return None
    return cause


def require_what_the_trainer_reads(
    config: TrainConfig, kind: type[Algorithm], envs: EnvPool
) -> None:
    """What is missing is found now, and not after the scoring and the warm-up."""
    for member in envs.members if config.branching else ():
        if not (member.env.stateless or member.env.has_own_hook("restore")):
            member.env.require_replays()
    if not issubclass(kind, OnPolicy):
        return
    if config.information_gain:
        require_answers(envs.tasks)
    if not (kind.asks_the_expert or config.solved_prefixes):
        return
    try:
        _try_each_source(demonstrations_of(envs, (), config.model_copy(update={"demos": None}), 0))
    except NoDemonstrator as error:
        needed_by = config.trainer if kind.asks_the_expert else "solved_prefixes"
        raise UsageError(f"{needed_by} asks an expert for its turns, but {error.fact}") from None


def _try_each_source(demos: Demos) -> None:
    for part in demos.parts:
        part.take(0, 1)


def validation_tasks(envs: EnvPool, config: TrainConfig) -> tuple[list[int], set[int]]:
    """Those that are scored, and those that belong on their side, which are not trained on."""
    scored, set_aside = list[int](), set[int]()
    for member in envs.members if config.validate_every else ():
        tasks = member.env.tasks
        keys = split_keys(tasks, member.env.split_rule.key)
        count = min(config.eval_episodes, ceil(len(tasks) * _VALIDATION_SHARE))
        if member.env.split_rule.key:  # a tenth of the tasks might touch every value
            values = sorted(set(keys))
            taken = set(values[: ceil(len(values) * _VALIDATION_SHARE)])
            chosen = held_out_tasks(tasks, count, {n for n, k in enumerate(keys) if k not in taken})
        else:
            chosen = held_out_tasks(tasks, count)
            taken = {keys[number] for number in chosen}
        if taken == set(keys):
            raise UsageError(
                "validate_every needs more training tasks, so that some can be set aside"
            )
        scored += (member.numbers[number] for number in chosen)
        set_aside.update(n for n, key in zip(member.numbers, keys, strict=True) if key in taken)
    return scored, set_aside


def unsound_tasks(envs: EnvPool, set_aside: set[int]) -> set[int]:
    unsound = envs.unsound_tasks()
    if any(set(member.numbers) <= unsound | set_aside for member in envs.members):
        raise UsageError("on every training task, a wrong answer can earn the reward")
    if unsound:
        warn_once(
            f"Note: {len(unsound):,} of the {len(envs.tasks):,} training tasks are not trained on, "
            "because a wrong answer can earn their reward."
        )
    return unsound


def note_what_will_not_do(
    config: TrainConfig,
    kind: type[Algorithm],
    policies: Mapping[str, Policy],
    demos: Demos,
) -> None:
    imitates = config.warmup or not issubclass(kind, OnPolicy)
    for key in ("lora_alpha", "lora_dropout", "lora_target_modules"):
        if getattr(config, key) and not config.lora_rank:
            warn_once(f"Note: {key} has no effect, because lora_rank is 0.")
    if config.lora_dropout and config.lora_rank and not imitates:
        warn_once("Note: lora_dropout has no effect, because no step of this run is supervised.")
    uses_tiny = TINY in (config.model, *config.models.values())
    if config.start_seed and not (uses_tiny or config.max_demos):
        warn_once("Note: start_seed has no effect without the model tiny or max_demos; use seed.")
    thinks = any(policy.renderer.thinks for policy in policies.values())
    if imitates and thinks and not any(THINK in message_text(m) for m in demos.take(0, 1)[0]):
        warn_once(
            "Warning: the demonstrations hold no thoughts, so they teach this model to skip its "
            "thinking. Give --warmup 0, or --demos with thoughts."
        )


def note_unused_staleness(
    keys: Mapping[str, Any], config: TrainConfig, collector: Collector
) -> None:
    if "max_staleness" not in keys or collector.max_staleness == config.max_staleness:
        return
    if collector.inference.can_run_ahead:
        reason = "sampling cannot run ahead with segment_turns or partner_pool"
    elif collector.inference.is_remote:
        reason = "the server takes turns with the trainer on the same GPU"
    elif config.max_staleness > 1:  # a stored config always names the default
        reason = "the built-in sampler does not run ahead of training"
    else:
        return
    logging.getLogger("mtrl").warning("Note: max_staleness has no effect, because %s.", reason)
