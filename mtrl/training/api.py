"""`mtrl.train`: from settings to a training loop that is ready to run."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, Unpack

from mtrl.arguments import Env, name_and_keys
from mtrl.chat.actions import THINK, message_text
from mtrl.config.commands import TINY, RunKeys, TrainConfig
from mtrl.config.conflicts import SERVER, Features, conflict_in, features_of, refuse_conflicts
from mtrl.config.keywords import TrainKeywords, with_keywords
from mtrl.envs.tasks.splits import split_keys
from mtrl.errors import NoDemonstrator, UsageError, collected_warnings, unknown, warn_once
from mtrl.evaluation.scores import held_out_tasks
from mtrl.files.atomic import DRAFT_SUFFIX
from mtrl.models.inference import LocalInference
from mtrl.models.loading import pick_device, suited_to_device
from mtrl.models.placement import join
from mtrl.models.policy import Policy
from mtrl.models.serving.inference import SERVER_LOG, ServedInference, open_inference, server_for
from mtrl.models.sources import load_policies, load_policy, suited_to_model
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.demonstrations import Demos, demonstrations_of
from mtrl.rollouts.environments import note_unshared_settings, pool_of, roles_with_a_policy
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import sampler_of
from mtrl.runs.checkpoints import needs_own_models
from mtrl.runs.faults import with_warnings_logged
from mtrl.runs.fingerprint import KEY_BYTES, Fingerprint, keys_of
from mtrl.runs.folder import JOURNALS, SERVED, RunFolder, locked
from mtrl.runs.launch import base_models_beside, resolve_config, stored_keys
from mtrl.runs.trackers import check_tracker
from mtrl.runs.trained_tasks import among, fetch_the_records, trained_on
from mtrl.runs.watch import watcher
from mtrl.runtime.interrupts import no_lost_interrupts
from mtrl.runtime.progress import Progress
from mtrl.trainers.algorithms.base import Algorithm, OnPolicy
from mtrl.trainers.catalog import config_class, note_ignored, trainer_class, trainer_name
from mtrl.training.first_look import suited_to_behaviour
from mtrl.training.information_gain import require_answers
from mtrl.training.loop import Callback, Loop
from mtrl.training.partner_pool import PartnerPool
from mtrl.training.trainer import RLTrainer, Trainer

_Keys = TypeVar("_Keys", bound=RunKeys)
_SHORT_EPISODE = 32
_VALIDATION_SHARE = 0.1


@with_keywords(TrainConfig)
def train(
    env: Env,
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    **keys: Unpack[TrainKeywords],
) -> dict[str, Any]:
    """Warm up and train a model, and score it on held-out tasks before and after.

    `env` is a registered name, a class, a function that makes an environment, or an environment;
    or for a mixture, a dict from those to their shares. `keys` are the settings of `mtrl train`,
    such as `trainer`, `model` and `steps`. `data` may also be a list of dicts or a `Dataset`,
    `rubric` a list of reward functions, and `model` and `tokenizer` loaded ones.

    Each of `callbacks` gets the metrics of every step after the warm-up, and ends training by
    returning False. The result is what `mtrl train --json` prints.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UsageError(f"callbacks must be a list of functions, not {callbacks!r:.60}")
    name, settings = name_and_keys(env, keys, base_models_beside(out))
    if "trainer" in settings:
        settings["trainer"] = trainer_name(settings["trainer"])
    folder = Path(out) if out else None
    result = run_training(name, settings, folder, resume, watcher(progress), callbacks)
    return with_warnings_logged(result)


@no_lost_interrupts()
def run_training(
    env: str,
    keys: dict[str, Any],
    out: Path | None,
    resume: bool,
    progress: Progress,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    with open_run(env, keys, out, resume, progress, is_alone=True) as loop:
        loop.callbacks = callbacks
        return {"env": env, **loop.run()}


def check_combination(env: str, config: TrainConfig) -> Features:
    roles = roles_with_a_policy(env, config)
    own_models = config.lora_rank > 0 and needs_own_models(config, roles)
    refuse_conflicts(features := features_of(config, roles, own_models))
    sampler_of(config.task_sampler)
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
    with (
        collected_warnings() as warnings,
        _opened(env, keys, out, resume, progress, is_alone) as loop,
    ):
        loop.warnings = warnings
        yield loop


@contextmanager
def _opened(
    env: str,
    keys: dict[str, Any],
    out: Path | None,
    resume: bool,
    progress: Progress,
    is_alone: bool,
) -> Iterator[Loop]:
    run, config = resolve_config(env, keys, out, resume, config_class)
    kind = trainer_class(config.trainer)
    suits_a_server = not conflict_in({SERVER: SERVER, **check_combination(env, config)})
    if is_alone:
        note_ignored(env, keys, [config.trainer])
        note_unshared_settings(env, keys)
    check_tracker(config.log_to)
    ranks, config = join(pick_device(config.device)), suited_to_device(config)
    server = server_for(config, ranks, is_alone and suits_a_server and issubclass(kind, OnPolicy))
    run = RunFolder(ranks.gather(run.path)[0], read_only=not ranks.is_first)
    with ExitStack() as stack:
        envs = stack.enter_context(pool_of(env, config, "train"))
        test = stack.enter_context(pool_of(env, config, "test"))
        validation, set_aside = _validation_tasks(envs, config)
        set_aside |= _unsound_tasks(envs, set_aside)
        for member in envs.members if config.branching else ():
            if not (member.env.stateless or member.env.has_own_hook("restore")):
                member.env.require_replays()
        if not (resume and run.is_run):
            config = suited_to_model(env, config, keys)
        demos = demonstrations_of(envs, test.tasks, config, config.seed, set_aside)
        imitates = "warmup" in keys or not issubclass(kind, OnPolicy)
        config = with_a_possible_warmup(config, demos, imitates)
        _require_what_the_trainer_reads(config, kind, envs)
        policies = load_policies(env, config, config.lora_rank, ranks)

        def claim_the_folder() -> None:
            stack.enter_context(locked(run.path))
            if not resume:  # another process may have taken the folder while the model loaded
                run.require_unused()

        ranks.once(claim_the_folder)
        envs.begin_a_run(run.path)
        fingerprint = _fingerprint(config, envs, test, policies, demos)
        fingerprint.require_as_in(run.path)
        collecting = stack.enter_context(ExitStack())  # closed only once the server is
        # The log is a draft until the folder holds a run, so a failed start leaves it unused.
        log = run.path / (SERVER_LOG if run.is_run else SERVER_LOG + DRAFT_SUFFIX)
        copies = kind.later_copies + bool(config.kl_coef) + config.average_weights
        inference = stack.enter_context(
            open_inference(server, config, policies, run.path / SERVED, log, copies)
        )
        if not (resume and run.is_run):
            is_sft = not issubclass(kind, OnPolicy)
            config = suited_to_behaviour(config, keys, envs, inference, demos, progress, is_sft)
        if is_alone:
            _note_what_will_not_do(config, kind, policies, demos)
        collector = collecting.enter_context(closing(Collector(config, envs, inference, set_aside)))
        _note_unused_staleness(keys, config, collector)
        trainer = _make_trainer(env, config, kind, inference, collector, demos)
        for trainee in trainer.trainees:
            stack.enter_context(trainee.algorithm.opened(env))
        held_out = test if config.eval_split == "test" else envs
        loop = Loop(run, trainer, held_out, progress, validation, is_alone)
        loop.inputs = fingerprint.inputs
        stored = {"env": env, **stored_keys(config), "steps": trainer.steps}
        ranks.once(lambda: run.write_config(stored))
        ranks.once(lambda: fingerprint.write(run.path))
        if isinstance(inference, ServedInference) and inference.process and ranks.is_first:
            inference.process.move_log(run.path / SERVER_LOG)
        is_long = envs.max_turns > _SHORT_EPISODE or bool(config.segment_turns)
        if is_long if config.journal is None else config.journal:
            collector.journals = run.path / JOURNALS
            collector.journals.mkdir(parents=True, exist_ok=True)
        progress.started(run.path)
        yield loop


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


def _require_what_the_trainer_reads(
    config: TrainConfig, kind: type[Algorithm], envs: EnvPool
) -> None:
    """A missing answer or expert is found now, and not after the scoring and the warm-up."""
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


def _validation_tasks(envs: EnvPool, config: TrainConfig) -> tuple[list[int], set[int]]:
    """Those that are scored, and those that belong on their side, which are not trained on."""
    scored, set_aside = list[int](), set[int]()
    for member in envs.members if config.validate_every else ():
        tasks = member.env.tasks
        keys = split_keys(tasks, member.env.split_rule.key)
        count = min(config.eval_episodes, ceil(len(tasks) * _VALIDATION_SHARE))
        if member.env.split_rule.key:  # a tenth of the tasks might touch every value
            values = sorted(set(keys))
            taken = set(values[: ceil(len(values) * _VALIDATION_SHARE)])
            own = held_out_tasks(tasks, count, {n for n, k in enumerate(keys) if k not in taken})
        else:
            own = held_out_tasks(tasks, count)
            taken = {keys[number] for number in own}
        if taken == set(keys):
            raise UsageError(
                "validate_every needs more training tasks, so that some can be set aside"
            )
        scored += (member.numbers[number] for number in own)
        set_aside.update(n for n, key in zip(member.numbers, keys, strict=True) if key in taken)
    return scored, set_aside


def _unsound_tasks(envs: EnvPool, set_aside: set[int]) -> set[int]:
    unsound = envs.unsound_tasks()
    if any(set(member.numbers) <= unsound | set_aside for member in envs.members):
        raise UsageError("on every training task, a wrong answer can earn the reward")
    if unsound:
        warn_once(
            f"Note: {len(unsound):,} of the {len(envs.tasks):,} training tasks are not trained on, "
            "because a wrong answer can earn their reward."
        )
    return unsound


def _fingerprint(
    config: TrainConfig,
    envs: EnvPool,
    test: EnvPool,
    policies: Mapping[str, Policy],
    demos: Demos,
) -> Fingerprint:
    # tiny differs between machines, and without a LoRA a checkpoint holds all of it.
    models = {} if config.model == TINY and not config.lora_rank else policies
    digests = {role: policy.digest for role, policy in models.items()}
    fingerprint = Fingerprint.of({"train": envs.by_name, "test": test.by_name}, digests)
    earlier = trained_on(fetch_the_records([config.model, *config.models.values()]))
    if config.eval_split == "test" and (seen := among(test.tasks, earlier)):
        warn_once(
            f"Warning: the model has been trained on {len(seen):,} of the {len(test.tasks):,} "
            "test tasks, so these scores are not held out. Use the data and the split of its run."
        )
    imitated = {key[:KEY_BYTES].hex() for key in demos.questions}
    fingerprint.trained_on = sorted(earlier | imitated | keys_of(t.question for t in envs.tasks))
    return fingerprint


def _make_trainer(
    env: str,
    config: TrainConfig,
    kind: type[Algorithm],
    inference: LocalInference,
    collector: Collector,
    demos: Demos,
) -> Trainer:
    policies = inference.policies
    if not issubclass(kind, OnPolicy):
        return Trainer(config, kind, policies, collector, demos)
    collector.asks_the_expert = kind.asks_the_expert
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
