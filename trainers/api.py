"""`mtrl.train` and `mtrl.evaluate`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl.config import OWN_KEYS, TrainConfig, merge_keys
from mtrl.errors import UsageError
from mtrl.files.atomic import DRAFT_SUFFIX
from mtrl.models.loading import pick_device, suited_to_device
from mtrl.models.ranks import join
from mtrl.progress import Progress
from mtrl.runs.folder import JOURNALS, SERVED, RunFolder, locked
from mtrl.runs.launch import settle, stored_keys
from mtrl.runs.trackers import check_tracker
from mtrl.trainers.base import Trainer
from mtrl.trainers.catalog import trainer_class
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.eval_run import run_evaluation
from mtrl.trainers.loop import Loop
from mtrl.trainers.model_sources import load_cast, load_policy, sharing
from mtrl.trainers.on_policy import OnPolicy
from mtrl.trainers.ppo import PPO
from mtrl.trainers.segment_arena import SegmentArena
from mtrl.trainers.served_arena import ServedArena
from mtrl.trainers.serving import SERVER_LOG, SEVERAL_MODELS, served_arena, server_for
from mtrl.trainers.splits import CONTEXT_WRAPPERS, roles_with_a_policy, rollouts_of
from mtrl.trainers.team import Team, check_team

_SHORT_EPISODE = 32


def train(
    env: str | gym.Env[Any, Any],
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Warm up and train a model, and score it on held-out tasks before and after.

    `env` is a registered name, or what `gym.make` returned. `keys` are those of `mtrl train`,
    such as `trainer`, `model` and `steps`. The result is what `mtrl train --json` prints.
    """
    name, keys = name_and_keys(env, keys)
    return run_training(name, keys, Path(out) if out else None, resume, Progress())


def evaluate(
    env: str | gym.Env[Any, Any],
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Score a model on held-out tasks. `keys` and the result are those of `mtrl eval --json`."""
    return run_evaluation(*name_and_keys(env, keys), Path(out) if out else None, resume, Progress())


def run_training(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    with open_run(env, keys, out, resume, progress, owns_the_gpus=True) as loop:
        return {"env": env, **loop.run()}


@contextmanager
def open_run(
    env: str,
    keys: dict[str, Any],
    out: Path | None,
    resume: bool,
    progress: Progress,
    owns_the_gpus: bool = False,
) -> Iterator[Loop]:
    """The sampler `auto` starts a server only for a run that `owns_the_gpus`."""
    run, config = settle(env, keys, out, resume)
    make_trainer = trainer_class(config.trainer)
    make_trainer.check(config)
    roles = roles_with_a_policy(env, config)
    check_team(config, roles, make_trainer)
    check_tracker(config.log_to)
    ranks = join(pick_device(config.device))
    config = suited_to_device(config)
    obstacle = _obstacle_to_a_server(config, roles, make_trainer)
    choice = server_for(
        config, ranks, obstacle, owns_the_gpus and issubclass(make_trainer, OnPolicy)
    )
    run = RunFolder(ranks.gather(run.path)[0], read_only=not ranks.is_first)
    with ExitStack() as stack:
        rollouts = stack.enter_context(rollouts_of(env, config, "train"))
        test = stack.enter_context(rollouts_of(env, config, "test"))
        demos = Demonstrations(rollouts.wrapped, test.env.tasks, config.demos, config.seed)
        if config.warmup:
            demos.take(0, 1)  # an environment with no demonstrator fails now, not after scoring
        cast = load_cast(env, config, config.lora_rank, ranks)
        made = {p: make_trainer(config, p, rollouts, demos) for p in dict.fromkeys(cast.values())}
        policy, trainer = next(iter(made.items()))
        if len(cast) > 1:
            trainer = Team(
                {role: made[own] for role, own in cast.items()},
                lambda role: sharing(load_policy(env, config, config.lora_rank, role=role), made),
            )

        def claim_the_folder() -> None:
            stack.enter_context(locked(run.path))
            if not resume:  # another process may have taken the folder while the model loaded
                run.require_unused()

        ranks.once(claim_the_folder)
        served = None
        if choice:
            # The log is a draft until the folder holds a run, so a failed start leaves it unused.
            log = run.path / (SERVER_LOG if run.is_run else SERVER_LOG + DRAFT_SUFFIX)
            served = stack.enter_context(
                served_arena(choice, config, policy, run.path / SERVED, log, _later_copies(trainer))
            )
        if "max_staleness" in keys:
            _note_unused_staleness(config, served)
        if served:
            trainer.arena = served
        elif config.segment_turns:
            trainer.arena = SegmentArena(config, policy, rollouts)
        is_long = rollouts.env.options.max_turns > _SHORT_EPISODE or bool(config.segment_turns)
        if is_long if config.journal is None else config.journal:
            trainer.arena.journals = run.path / JOURNALS
        loop = Loop(run, trainer, test if config.eval_split == "test" else rollouts, progress)
        stored = {"env": env, **stored_keys(config), "steps": trainer.steps}
        ranks.once(lambda: run.write_config(stored))
        if served and served.process and ranks.is_first:
            served.process.move_log(run.path / SERVER_LOG)
        if trainer.arena.journals:
            trainer.arena.journals.mkdir(exist_ok=True)
        progress.started(run.path)
        yield loop


def _obstacle_to_a_server(config: TrainConfig, roles: list[str], kind: type[Trainer]) -> str | None:
    if "vllm_url" in kind.unsupported:
        return f"the trainer {config.trainer} does not support it"
    if config.segment_turns:
        return "segment_turns needs the built-in sampler"
    return SEVERAL_MODELS if len(roles) > 1 else None


def _later_copies(trainer: Trainer) -> int:
    """AdamW's two moments, a critic with its own two, the reference, and the average."""
    config = trainer.config
    return 2 + 3 * isinstance(trainer, PPO) + bool(config.kl_coef) + config.average_weights


def _note_unused_staleness(config: TrainConfig, served: ServedArena | None) -> None:
    if served and served.takes_turns and config.max_staleness:
        reason = "the server takes turns with the trainer on the same GPU"
    elif not served and config.max_staleness > 1:  # a stored config always names the default
        reason = "the built-in sampler does not run ahead of training"
    else:
        return
    logging.getLogger("mtrl").warning("Note: max_staleness has no effect, because %s.", reason)


def name_and_keys(env: str | gym.Env[Any, Any], keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A batch needs many copies of an environment, so an instance is turned back into its spec."""
    if isinstance(env, str):
        return env.removeprefix("mtrl:"), keys
    spec = env.spec
    key_of = {f"{w.__module__}:{w.__name__}": key for key, w in CONTEXT_WRAPPERS.items()}
    wrappers = spec.additional_wrappers if spec else ()
    if spec is None or spec.max_episode_steps or any(w.entry_point not in key_of for w in wrappers):
        raise UsageError(
            "give a registered name, or what gym.make returned with no wrapper but a context policy"
        )
    keys = {
        key_of[w.entry_point]: size for w in wrappers for size in (w.kwargs or {}).values()
    } | keys
    defaults = gym.spec(spec.id).kwargs
    options = {key: value for key, value in spec.kwargs.items() if value != defaults.get(key)}
    for unused in ("split", "render_mode"):
        options.pop(unused, None)
    own: dict[str, Any] = {key: options.pop(key) for key in OWN_KEYS if key in options}
    return spec.id, merge_keys({**own, "options": options}, keys)
