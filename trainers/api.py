"""`mtrl.train`: from settings to a training loop that is ready to run."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl.actions import THINK, message_text
from mtrl.config import TINY, TrainConfig
from mtrl.errors import UsageError, unknown, warn_once
from mtrl.evaluation.faults import with_warnings_logged
from mtrl.evaluation.lineage import among, trained_on
from mtrl.evaluation.scores import held_out_tasks
from mtrl.files.atomic import DRAFT_SUFFIX
from mtrl.models.inference import LocalInference
from mtrl.models.loading import pick_device, suited_to_device
from mtrl.models.placement import join
from mtrl.models.policy import Policy
from mtrl.models.serving.inference import SERVER_LOG, ServedInference, open_inference, server_for
from mtrl.models.sources import load_policies, load_policy, suited_to_model
from mtrl.progress import Progress
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.conflicts import SERVER, Features, conflict_in, features_of, refuse_conflicts
from mtrl.rollouts.demonstrations import Demonstrations
from mtrl.rollouts.environments import EnvPool, name_and_keys, pool_of, roles_with_a_policy
from mtrl.runs.checkpoints import needs_own_models
from mtrl.runs.fingerprint import Fingerprint, keys_of
from mtrl.runs.folder import JOURNALS, SERVED, RunFolder, locked
from mtrl.runs.launch import resolve_config, stored_keys
from mtrl.runs.trackers import check_tracker
from mtrl.trainers.algorithms.base import Algorithm
from mtrl.trainers.algorithms.policy_gradient import PolicyGradient
from mtrl.trainers.catalog import config_class, note_ignored, trainer_class
from mtrl.trainers.loop import Loop
from mtrl.trainers.partner_pool import PartnerPool
from mtrl.trainers.trainer import RLTrainer, Trainer
from mtrl.types import Task

_SHORT_EPISODE = 32
_VALIDATION_SHARE = 0.1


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
    return with_warnings_logged(
        run_training(name, keys, Path(out) if out else None, resume, Progress())
    )


def run_training(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    with open_run(env, keys, out, resume, progress, is_alone=True) as loop:
        return {"env": env, **loop.run()}


def check_combination(env: str, config: TrainConfig) -> Features:
    roles = roles_with_a_policy(env, config)
    own_models = config.lora_rank > 0 and needs_own_models(config, roles)
    refuse_conflicts(features := features_of(config, roles, own_models))
    for role in config.learners:
        if role not in roles:
            raise UsageError(f"learners: {unknown('role', role, roles)}")
    return features


@contextmanager
def open_run(
    env: str,
    keys: dict[str, Any],
    out: Path | None,
    resume: bool,
    progress: Progress,
    is_alone: bool = False,
) -> Iterator[Loop]:
    """Only a run that `is_alone`, and so no part of a comparison, may start a server unasked."""
    run, config = resolve_config(env, keys, out, resume, config_class)
    kind = trainer_class(config.trainer)
    suits_a_server = not conflict_in({SERVER: SERVER, **check_combination(env, config)})
    if is_alone:
        note_ignored(env, keys, [config.trainer])
    check_tracker(config.log_to)
    ranks, config = join(pick_device(config.device)), suited_to_device(config)
    server = server_for(
        config, ranks, is_alone and suits_a_server and issubclass(kind, PolicyGradient)
    )
    run = RunFolder(ranks.gather(run.path)[0], read_only=not ranks.is_first)
    with ExitStack() as stack:
        envs = stack.enter_context(pool_of(env, config, "train"))
        test = stack.enter_context(pool_of(env, config, "test"))
        validation, set_aside = _validation_tasks(envs.env.tasks, config)
        if not (resume and run.is_run):
            config = suited_to_model(env, config, keys)
        demos = Demonstrations(envs.wrapped, test.env.tasks, config.demos, config.seed, set_aside)
        if config.warmup:
            demos.take(0, 1)  # an environment with no demonstrator fails now, not after scoring
        policies = load_policies(env, config, config.lora_rank, ranks)
        if is_alone:
            _note_what_will_not_do(config, kind, policies, demos)

        def claim_the_folder() -> None:
            stack.enter_context(locked(run.path))
            if not resume:  # another process may have taken the folder while the model loaded
                run.require_unused()

        ranks.once(claim_the_folder)
        fingerprint = _fingerprint(config, envs, test, policies, demos)
        fingerprint.require_as_in(run.path)
        collecting = stack.enter_context(ExitStack())  # closed only once the server is
        # The log is a draft until the folder holds a run, so a failed start leaves it unused.
        log = run.path / (SERVER_LOG if run.is_run else SERVER_LOG + DRAFT_SUFFIX)
        copies = kind.later_copies + bool(config.kl_coef) + config.average_weights
        inference = stack.enter_context(
            open_inference(server, config, policies, run.path / SERVED, log, copies)
        )
        collector = collecting.enter_context(closing(Collector(config, envs, inference, set_aside)))
        _note_unused_staleness(keys, config, collector)
        trainer = _make_trainer(env, config, kind, inference, collector, demos)
        held_out = test if config.eval_split == "test" else envs
        loop = Loop(run, trainer, held_out, progress, validation)
        stored = {"env": env, **stored_keys(config), "steps": trainer.steps}
        ranks.once(lambda: run.write_config(stored))
        ranks.once(lambda: fingerprint.write(run.path))
        if isinstance(inference, ServedInference) and inference.process and ranks.is_first:
            inference.process.move_log(run.path / SERVER_LOG)
        is_long = envs.env.options.max_turns > _SHORT_EPISODE or bool(config.segment_turns)
        if is_long if config.journal is None else config.journal:
            collector.journals = run.path / JOURNALS
            collector.journals.mkdir(parents=True, exist_ok=True)
        progress.started(run.path)
        yield loop


def _validation_tasks(tasks: Sequence[Task], config: TrainConfig) -> tuple[list[int], set[int]]:
    """Those that are scored, and those with the same questions, which are not trained on."""
    if not config.validate_every:
        return [], set()
    scored = held_out_tasks(tasks, min(config.eval_episodes, ceil(len(tasks) * _VALIDATION_SHARE)))
    set_aside = among(tasks, keys_of(tasks[number].question for number in scored))
    if len(set_aside) == len(tasks):
        raise UsageError("validate_every needs more training tasks, so that some can be set aside")
    return scored, set_aside


def _fingerprint(
    config: TrainConfig,
    envs: EnvPool,
    test: EnvPool,
    policies: Mapping[str, Policy],
    demos: Demonstrations,
) -> Fingerprint:
    # tiny differs between machines, and without a LoRA a checkpoint holds all of it.
    models = {} if config.model == TINY and not config.lora_rank else policies
    digests = {role: policy.digest for role, policy in models.items()}
    fingerprint = Fingerprint.of({"train": envs.env, "test": test.env}, digests)
    earlier = trained_on([config.model, *config.models.values()])
    if config.eval_split == "test" and (seen := among(test.env.tasks, earlier)):
        warn_once(
            f"Warning: the model has been trained on {len(seen):,} of the {len(test.env.tasks):,} "
            "test tasks, so these scores are not held out. Use the data and the split of its run."
        )
    questions = [*(task.question for task in envs.env.tasks), *demos.questions]
    fingerprint.trained_on = sorted(earlier | keys_of(questions))
    return fingerprint


def _make_trainer(
    env: str,
    config: TrainConfig,
    kind: type[Algorithm],
    inference: LocalInference,
    collector: Collector,
    demos: Demonstrations,
) -> Trainer:
    policies = inference.policies
    if not issubclass(kind, PolicyGradient):
        return Trainer(config, kind, policies, collector, demos)
    trainer = RLTrainer(config, kind, policies, collector, demos)
    if config.partner_pool:
        learners = {role: policies[role] for role in config.learners or policies}
        snapshots = {
            role: load_policy(env, config, config.lora_rank, inference.ranks, role, [policy])
            for role, policy in learners.items()
        }
        trainer.pool = PartnerPool(learners, snapshots, config.partner_pool)
    return trainer


def _note_what_will_not_do(
    config: TrainConfig,
    kind: type[Algorithm],
    policies: Mapping[str, Policy],
    demos: Demonstrations,
) -> None:
    imitates = config.warmup or not issubclass(kind, PolicyGradient)
    for key in ("lora_alpha", "lora_dropout", "lora_target_modules"):
        if getattr(config, key) and not config.lora_rank:
            warn_once(f"Note: {key} has no effect, because lora_rank is 0.")
    if config.lora_dropout and config.lora_rank and not imitates:
        warn_once("Note: lora_dropout has no effect, because no step of this run is supervised.")
    thinks = any(policy.renderer.thinks for policy in policies.values())
    if imitates and thinks and not any(THINK in message_text(m) for m in demos.take(0, 1)[0]):
        warn_once(
            "Warning: the demonstrations hold no thoughts, so they teach this model to skip its "
            "thinking. Give --warmup 0, or --demos with thoughts."
        )


def _note_unused_staleness(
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
