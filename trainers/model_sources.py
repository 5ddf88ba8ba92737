"""What `model` may name besides a hub model or a model's folder: a run, a checkpoint, tiny."""

from collections.abc import Iterable
from pathlib import Path

from mtrl.config import TINY, ModelConfig, RunKeys, TrainConfig
from mtrl.errors import UsageError
from mtrl.models.policy import Policy
from mtrl.models.ranks import ALONE, Ranks
from mtrl.runs.checkpoints import STATE, WEIGHTS, Checkpoints
from mtrl.runs.folder import CONFIG, MODEL, RunFolder
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.splits import roles_of, roles_with_a_policy, rollouts_of
from mtrl.trainers.tiny.cache import tiny_folder


def load_cast(
    env: str, config: ModelConfig, lora_rank: int | None = None, ranks: Ranks = ALONE
) -> dict[str, Policy]:
    """A policy for each role that has one. LoRAs on the same model share its weights."""
    cast: dict[str, Policy] = {}
    if len(roles := roles_with_a_policy(env, config)) > 1 and config.summarise_every:
        raise UsageError("summarise_every works with one role only")
    for role in roles:
        if cast and isinstance(config, TrainConfig) and config.self_play:
            cast[role] = next(iter(cast.values()))
        else:
            cast[role] = sharing(load_policy(env, config, lora_rank, ranks, role), cast.values())
    return cast


def sharing(policy: Policy, others: Iterable[Policy]) -> Policy:
    for other in others:
        if policy.lora_rank and (policy.source, policy.lora_rank) == (
            other.source,
            other.lora_rank,
        ):
            policy.share_frozen_weights(other)
    return policy


def load_policy(
    env: str,
    config: ModelConfig,
    lora_rank: int | None = None,
    ranks: Ranks = ALONE,
    role: str = "",
) -> Policy:
    """A finished run gives its `model/`, an unfinished one its latest checkpoint.

    In either, a game's later roles have a folder of their own.
    """
    config = config.model_copy(
        update={"model": config.models.get(role, config.model), "models": {}}
    )
    path = _tiny(env, config) if config.model == TINY else Path(config.model).expanduser()
    if RunFolder(path).is_run:
        found = path / MODEL if (path / MODEL).is_dir() else Checkpoints(RunFolder(path)).latest()
        if found is None:
            raise UsageError(f"the run {path} has no checkpoint yet")
        path = found
    own = path / role if (path / role).is_dir() else path
    if not (path / STATE).is_file():
        source = str(own) if path.exists() else config.model
        config = config.model_copy(update={"model": source})
        return Policy(config, lora_rank, config.seed, ranks=ranks)

    run = RunFolder.existing(path.resolve().parent.parent)
    if lora_rank is not None:
        raise UsageError(
            f"{path} is a checkpoint, which can be scored but not trained from; "
            f"finish its run with --resume --out {run.path}"
        )
    saved = run.read_config()
    trained_on = saved.pop("env", env)
    trained = TrainConfig.parse(saved, str(run.path / CONFIG))
    start = trained.models.get(role, trained.model)
    start = str(_tiny(trained_on, trained)) if start == TINY else start
    policy = load_policy(
        env, config.model_copy(update={"model": start}), trained.lora_rank, ranks, role
    )
    policy.placement.load_into(policy.trainable, own / WEIGHTS)
    return policy


def _tiny(env: str, config: ModelConfig) -> Path:
    source = config.demos if isinstance(config, RunKeys) else None
    if roles_of(env):  # it learns every role
        config = config.model_copy(update={"models": {}, "summarise_every": None})
    with rollouts_of(env, config, "train") as train, rollouts_of(env, config, "test") as test:
        return tiny_folder(Demonstrations(train.wrapped, test.env.tasks, source, seed=0))
