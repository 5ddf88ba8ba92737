"""What `model` may name besides a hub model or a model's folder: a run, a checkpoint, tiny."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

from mtrl.chat.renderers.base import Renderer
from mtrl.chat.renderers.choice import renderer_for
from mtrl.config.commands import LORA_SHAPE, TINY, ModelConfig, RunKeys, TrainConfig
from mtrl.config.objects import descriptions_in
from mtrl.errors import UsageError, warn_once
from mtrl.models.loading import digest_of, end_ids_of, load_tokenizer
from mtrl.models.lora import Adapter
from mtrl.models.policy import Policy
from mtrl.models.tiny.pretraining import tiny_folder
from mtrl.rollouts.demonstrations import demonstrations_of
from mtrl.rollouts.environments import pool_of, roles_of, roles_with_a_policy
from mtrl.runs.checkpoints import STATE, WEIGHTS, folders_of, run_of
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.folder import CONFIG, RunFolder
from mtrl.runtime.launcher import ALONE, Ranks

_Config = TypeVar("_Config", bound=ModelConfig)
_log = logging.getLogger("mtrl")
_TOKENS_TO_THINK = 2048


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
    shape: RunKeys | None = None,
) -> Policy:
    """`shape` holds the settings of the LoRA, where they are not those of `config`."""
    config, checkpoint = _located(env, config, role)
    if not checkpoint:
        policy = Policy(config, lora_rank, config.seed, ranks=ranks, shape=shape)
        for other in beside:
            policy.share_frozen_weights(other)
        return policy

    run, start, trained = _start_of(checkpoint, config, role)
    if lora_rank is not None and bool(lora_rank) != bool(trained.lora_rank):
        plain = {"device": "cpu", "precision": "fp32", "prefix_tree": False, "kv_cache_gb": None}
        scored = load_policy(env, config.model_copy(update=plain), role=role)
        start = start.model_copy(update={"model": scored.source})
        return Policy(
            start, lora_rank, config.seed, ranks=ranks, weights=scored.merged().state_dict()
        )
    if isinstance(config, RunKeys) and lora_rank and _shape_of(config) != _shape_of(trained):
        warn_once(f"Note: the LoRA of {checkpoint} is trained further, so it keeps its own shape.")
    policy = load_policy(env, start, trained.lora_rank, ranks, role, beside, trained)
    stored = Fingerprint.read(run.path)
    if trained.lora_rank and stored and stored.models.get(role, policy.digest) != policy.digest:
        raise UsageError(
            f"{checkpoint} is a LoRA on {start.model}, whose weights have changed since that run"
        )
    policy.placement.load_into(policy.trainable, Path(folders_of(config.model, role)[1], WEIGHTS))
    policy.digest = digest_of(policy.trainable.values(), policy.digest)
    return policy


def load_renderer(env: str, config: ModelConfig, role: str = "") -> Renderer:
    """The renderer that the policy would have. No weights are loaded."""
    config, checkpoint = _located(env, config, role)
    if checkpoint:
        return load_renderer(env, _start_of(checkpoint, config, role)[1], role)
    base = adapter.base if (adapter := Adapter.at(config.model)) else config.model
    return renderer_for(load_tokenizer(config.model, base), end_ids_of(base), config)


def suited_to_model(env: str, config: _Config, given: Collection[str]) -> _Config:
    """Defaults that follow the model, for the settings of a new run that were not `given`.

    A chat template that cannot be used is refused here, before any weights load.
    """
    roles = roles_with_a_policy(env, config)
    run = None if isinstance(config, RunKeys) else run_of(config.model)
    if run and "max_turn_tokens" not in given:  # so that it scores as it did in that run
        limit = {"max_turn_tokens": config_of(run)[1].max_turn_tokens}
        config, given = config.model_copy(update=limit), {*given, *limit}
    if all(config.models.get(role, config.model) == TINY for role in roles):
        return config
    renderers = [load_renderer(env, config, role) for role in roles]
    suited: dict[str, Any] = {}
    if all(renderer.thinks for renderer in renderers):
        if config.thinking_budget is None and config.episode_thinking_budget is None:
            suited["max_turn_tokens"] = max(_TOKENS_TO_THINK, config.max_turn_tokens)
        if isinstance(config, RunKeys) and config.warmup and not config.demos:
            suited["warmup"] = 0  # the expert hardly thinks, and the model would learn that
    suited = {key: value for key, value in suited.items() if key not in given}
    if suited:
        settings = " and ".join(f"{key} is {value}" for key, value in suited.items())
        _log.warning("Note: the model thinks before it acts, so %s.", settings)
    if isinstance(config, RunKeys):
        located, checkpoint = _located(env, config, roles[0])
        inherited: dict[str, Any] = {}
        if checkpoint:
            inherited = _start_of(checkpoint, located, roles[0])[2].model_dump(
                include={*LORA_SHAPE, "load_in_4bit"}
            )
        elif (adapter := Adapter.at(located.model)) and adapter.is_a_plain_lora:
            inherited = {"lora_rank": adapter.config.r}
        suited |= {key: value for key, value in inherited.items() if key not in given}
        if len(formats := {renderer.tool_format for renderer in renderers}) == 1:
            suited["tool_format"] = formats.pop()  # it is stored, so `auto` is decided once
    return config.model_copy(update=suited)


def config_of(run: RunFolder) -> tuple[str, TrainConfig]:
    """A run's environment and settings, without those that a user's trainer added."""
    saved = run.read_config()
    shared = {key: saved[key] for key in saved.keys() & TrainConfig.model_fields.keys()}
    return saved.get("env", ""), TrainConfig.parse(shared, str(run.path / CONFIG))


def _located(env: str, config: _Config, role: str) -> tuple[_Config, Path | None]:
    """A config whose `model` is the role's own, and the checkpoint if that is one.

    A run's model keeps the format that it was trained in.
    """
    name = config.models.get(role, config.model)
    path, of_role = folders_of(str(_tiny(env, config)) if name == TINY else name, role)
    checkpoint = path if (path / STATE).is_file() else None
    update: dict[str, Any] = {
        "model": str(checkpoint or of_role) if path.exists() else name,
        "models": {},
    }
    if run := run_of(path):
        saved = run.read_config()
        if config.tool_format == "auto":
            update["tool_format"] = saved.get("tool_format", "auto")
        update["chat_template_kwargs"] = (
            saved.get("chat_template_kwargs", {}) | config.chat_template_kwargs
        )
    return config.model_copy(update=update), checkpoint


def _start_of(
    checkpoint: Path, config: _Config, role: str
) -> tuple[RunFolder, _Config, TrainConfig]:
    """The checkpoint's run, `config` with the run's starting model, and the run's config."""
    run = RunFolder.existing(checkpoint.resolve().parent.parent)
    env, trained = config_of(run)
    start = trained.models.get(role, trained.model)
    if start == TINY:  # the objects that the run was given are not stored, but may be here again
        again = {k: v for k, v in config if any(descriptions_in(getattr(trained, k, None)))}
        start = str(_tiny(env, trained.model_copy(update=again)))
    return (
        run,
        config.model_copy(update={"model": start, "load_in_4bit": trained.load_in_4bit}),
        trained,
    )


def _shape_of(config: RunKeys) -> list[Any]:
    return [getattr(config, key) for key in LORA_SHAPE]


def _tiny(env: str, config: ModelConfig) -> Path:
    if not isinstance(config, RunKeys):  # it is made from the expert, whatever is being shown
        config = config.model_copy(update={"demos": None})
    if roles_of(env):  # it learns every role
        config = config.model_copy(update={"models": {}, "summarise_every": None})
    with pool_of(env, config, "train") as train, pool_of(env, config, "test") as test:
        seed = getattr(config, "start_seed", 0)
        return tiny_folder(demonstrations_of(train, test.tasks, config, seed), seed)
