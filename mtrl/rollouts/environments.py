"""Making a run's environments from its settings."""

from collections.abc import Collection
from contextlib import ExitStack, closing
from typing import Any

from mtrl import registry
from mtrl.config.base import require_extra
from mtrl.config.commands import OWN_LIMITS, ModelConfig, merge_keys
from mtrl.config.objects import with_rows
from mtrl.envs.games.game import SCRIPTED, roles_in
from mtrl.errors import UsageError, unknown, warn_once
from mtrl.files.records import is_url
from mtrl.rollouts.pool import EnvPool, Member
from mtrl.rollouts.recipes import CONTEXT_WRAPPERS, EnvRecipe


def pool_of(env: str, config: ModelConfig, split: str) -> closing[EnvPool]:
    if "split" in config.options:
        raise UsageError("split is not an option here: train and eval split the tasks themselves")
    if not (shares := registry.members_of(env)):
        only = _placed(env, config, config.env_options(), split)
        return closing(EnvPool(only, config.parallel_episodes))
    members = (_member(name, shares, config, split) for name in shares)
    with ExitStack() as unless_all_are_made:
        pool = EnvPool(next(members), config.parallel_episodes)
        unless_all_are_made.callback(pool.close)
        for member in members:
            pool.add(member)
        unless_all_are_made.pop_all()
    return closing(pool)


def note_unshared_settings(env: str, given: Collection[str]) -> None:
    """A mixture has one trainer, which cannot follow every bundle's advice."""
    taken = {*registry.require(env).train, *OWN_LIMITS, *given}
    for name in registry.members_of(env):
        if left := [key for key in registry.require(name).train if key not in taken]:
            warn_once(
                f"Note: the mixture does not use the settings {', '.join(left)} of {name}, because "
                "its other environments do not share them. Give them yourself to use them."
            )


def roles_of(env: str) -> tuple[str, ...]:
    for name in registry.members_of(env):
        if roles_of(name):
            raise UsageError(f"a mixture cannot hold {name}, because that is a game with roles")
    return roles_in(registry.require(env).env)


def roles_with_a_policy(env: str, config: ModelConfig) -> list[str]:
    """An ordinary environment has one role, with no name."""
    roles = roles_of(env)
    for role in config.models:
        if role not in roles:
            raise UsageError(f"models: {unknown('role', role, roles)}")
    return [role for role in roles if role not in _partners(config)] if roles else [""]


def is_fixed(player: str) -> bool:
    """The environment plays such a role itself."""
    return player == SCRIPTED or is_url(player)


def _partners(config: ModelConfig) -> dict[str, str]:
    fixed = {role: player for role, player in config.models.items() if is_fixed(player)}
    return {**config.options.get("partners", {}), **fixed}


def _member(name: str, shares: dict[str, float], config: ModelConfig, split: str) -> Member:
    """Options under its name are its own, and the others are for every member."""
    shared, specific = config.env_options(), dict[str, Any]()
    for key in list(shared):
        # A flag's hyphens have become underscores.
        owners = [n for n in shares if n.replace("-", "_") == key.replace("-", "_")]
        if "/" in key and not owners:
            raise UsageError(f"options: {unknown('environment', key, shares)}")
        if owners and not isinstance(options := shared.pop(key), dict):
            raise UsageError(f"options: {key} takes options of its own, as in {key}.max_turns")
        specific |= options if name in owners else {}
    limits = {k: v for k, v in registry.require(name).train.items() if k in OWN_LIMITS}
    limits |= {key: specific.pop(key) for key in OWN_LIMITS if key in specific}
    prices = config.model_dump(include={"input_price", "output_price", "call_price"})
    checked = ModelConfig.parse(prices | limits, f"options of {name}")
    limits = {key: getattr(checked, key) for key in limits}
    options = with_rows(merge_keys(shared, specific))
    config = config.model_copy(update=limits)
    try:
        return _placed(name, config, options, split, name, shares[name], limits)
    except UsageError as error:
        raise type(error)(f"{name}: {error}") from error


def _placed(
    name: str, config: ModelConfig, options: dict[str, Any], split: str, *fields: Any
) -> Member:
    """`fields` are those of a member of a mixture."""
    partners = {"partners": _partners(config)} if roles_of(name) else {}
    context = {key: size for key in CONTEXT_WRAPPERS if (size := getattr(config, key))}
    recipe = EnvRecipe(name, options | partners | {"split": split}, context)
    if not config.env_workers:
        if config.ray_address:
            warn_once("Note: ray_address has no effect without env_workers.")
        return Member(recipe, *fields)
    require_extra("ray", "env_workers")
    from mtrl.rollouts.remote.member import RemoteMember

    return RemoteMember(recipe, *fields, count=config.env_workers, address=config.ray_address)
