"""What `model` may name besides a hub model or a model's folder: a run, a checkpoint, tiny."""

from collections.abc import Iterable
from pathlib import Path

from mtrl.config import TINY, ModelConfig, RunKeys, TrainConfig
from mtrl.errors import UsageError
from mtrl.launcher import ALONE, Ranks
from mtrl.models.loading import digest_of
from mtrl.models.policy import Policy
from mtrl.models.tiny.pretraining import tiny_folder
from mtrl.rollouts.demonstrations import Demonstrations
from mtrl.rollouts.environments import pool_of, roles_of, roles_with_a_policy
from mtrl.runs.checkpoints import STATE, WEIGHTS, folders_of
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.folder import CONFIG, RunFolder


def load_policies(
    env: str, config: ModelConfig, lora_rank: int | None = None, ranks: Ranks = ALONE
) -> dict[str, Policy]:
    """One for each role that a model plays. LoRAs on the same model share its weights."""
    first, *others = roles_with_a_policy(env, config)
    policies = {first: load_policy(env, config, lora_rank, ranks, first)}
    for role in others:
        if isinstance(config, TrainConfig) and config.self_play:
            policies[role] = policies[first]
        else:
            policies[role] = load_policy(env, config, lora_rank, ranks, role, policies.values())
    return policies


def load_policy(
    env: str,
    config: ModelConfig,
    lora_rank: int | None = None,
    ranks: Ranks = ALONE,
    role: str = "",
    beside: Iterable[Policy] = (),
) -> Policy:
    name = config.models.get(role, config.model)
    path, own = folders_of(str(_tiny(env, config)) if name == TINY else name, role)
    if not (path / STATE).is_file():
        config = config.model_copy(update={"model": str(own) if path.exists() else name})
        policy = Policy(config, lora_rank, config.seed, ranks=ranks)
        for other in beside:
            policy.share_frozen_weights(other)
        return policy

    run = RunFolder.existing(path.resolve().parent.parent)
    if lora_rank is not None:
        raise UsageError(
            f"{path} is a checkpoint, which can be scored but not trained from; "
            f"finish its run with --resume --out {run.path}"
        )
    saved = run.read_config()
    shared = {key: saved[key] for key in saved.keys() & TrainConfig.model_fields.keys()}
    trained = TrainConfig.parse(shared, str(run.path / CONFIG))  # its trainer may have had more
    start = trained.models.get(role, trained.model)
    start = str(_tiny(saved.get("env", env), trained)) if start == TINY else start
    config = config.model_copy(update={"model": start, "models": {}})
    policy = load_policy(env, config, trained.lora_rank, ranks, role, beside)
    stored = Fingerprint.read(run.path)
    if trained.lora_rank and stored and stored.models.get(role, policy.digest) != policy.digest:
        raise UsageError(f"{path} is a LoRA on {start}, whose weights have changed since that run")
    policy.placement.load_into(policy.trainable, own / WEIGHTS)
    policy.digest = digest_of(policy.trainable.values(), policy.digest)
    return policy


def _tiny(env: str, config: ModelConfig) -> Path:
    source = config.demos if isinstance(config, RunKeys) else None
    if roles_of(env):  # it learns every role
        config = config.model_copy(update={"models": {}, "summarise_every": None})
    with pool_of(env, config, "train") as train, pool_of(env, config, "test") as test:
        return tiny_folder(Demonstrations(train.wrapped, test.env.tasks, source, seed=0))
