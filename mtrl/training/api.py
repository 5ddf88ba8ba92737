"""`mtrl.train`: from settings to a training loop that is ready to run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from mtrl.arguments import Env, name_and_keys
from mtrl.config.base import with_keywords
from mtrl.config.commands import TINY, TrainConfig
from mtrl.config.conflicts import SERVER, conflict_in
from mtrl.config.keywords import TrainKeywords
from mtrl.errors import UsageError, collected_warnings, warn_once
from mtrl.files.atomic import DRAFT_SUFFIX
from mtrl.models.inference import LocalInference
from mtrl.models.loading import pick_device, suited_to_device
from mtrl.models.placement import join
from mtrl.models.policy import Policy
from mtrl.models.serving.inference import SERVER_LOG, ServedInference, open_inference, server_for
from mtrl.models.sources import load_policies, load_policy, suited_to_model
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.demonstrations import Demos, demonstrations_of
from mtrl.rollouts.environments import note_unshared_settings, pool_of
from mtrl.rollouts.imitation import Imitation
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.faults import with_warnings_logged
from mtrl.runs.fingerprint import Fingerprint, keys_of, stored_key
from mtrl.runs.folder import JOURNALS, SERVED, RunFolder, locked
from mtrl.runs.launch import agree_on_resuming, base_models_beside, resolve_config, stored_keys
from mtrl.runs.trackers import check_tracker
from mtrl.runs.trained_tasks import among, fetch_the_records, trained_on
from mtrl.runs.watch import watcher
from mtrl.runtime.interrupts import no_lost_interrupts
from mtrl.runtime.progress import Progress
from mtrl.trainers.algorithms.base import Algorithm, OnPolicy
from mtrl.trainers.algorithms.sft import SFT
from mtrl.trainers.catalog import config_class, note_ignored, trainer_class, trainer_name
from mtrl.training import preflight
from mtrl.training.first_look import suited_to_behaviour, suited_to_weights
from mtrl.training.loop import Callback, Loop
from mtrl.training.partner_pool import PartnerPool
from mtrl.training.record import RunRecord
from mtrl.training.scoring import Scorer
from mtrl.training.trainer import RLTrainer, Trainer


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
    with open_run(env, keys, out, resume, progress, is_alone=True, callbacks=callbacks) as loop:
        return {"env": env, **loop.run()}


@contextmanager
def open_run(
    env: str,
    keys: dict[str, Any],
    out: Path | None,
    resume: bool,
    progress: Progress,
    is_alone: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Iterator[Loop]:
    """Only a run that `is_alone`, and so no part of a comparison, may start a server unasked."""
    with collected_warnings() as warnings, ExitStack() as stack:
        run, config = resolve_config(env, keys, out, resume, config_class)
        config, kind = (
            preflight.without_idle_game_settings(env, config),
            trainer_class(config.trainer),
        )
        suits_a_server = not conflict_in(
            {SERVER: SERVER, **preflight.check_combination(env, config)}
        )
        if is_alone:
            note_ignored(env, keys, [config.trainer])
            note_unshared_settings(env, keys)
        check_tracker(config.log_to)
        ranks, config = join(pick_device(config.device)), suited_to_device(config)
        server = server_for(
            config, ranks, is_alone and suits_a_server and issubclass(kind, OnPolicy)
        )
        run = RunFolder(ranks.gather(run.path)[0], read_only=not ranks.is_first)
        agree_on_resuming(run.path, resume and run.is_run, ranks, run.require_unused)

        envs = stack.enter_context(pool_of(env, config, "train"))
        test = stack.enter_context(pool_of(env, config, "test"))
        validation, set_aside = preflight.validation_tasks(envs, config)
        set_aside |= preflight.unsound_tasks(envs, set_aside)
        if not (resume and run.is_run):
            config = suited_to_model(env, config, keys)
        demos = demonstrations_of(envs, test.tasks, config, config.seed, set_aside)
        imitates = "warmup" in keys or not issubclass(kind, OnPolicy)
        config = preflight.with_a_possible_warmup(config, demos, imitates)
        preflight.require_what_the_trainer_reads(config, kind, envs)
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
        copies += SFT.later_copies * bool(kind.imitation_share(config))
        inference = stack.enter_context(
            open_inference(server, config, policies, run.path / SERVED, log, copies)
        )
        if not (resume and run.is_run):
            is_sft = not issubclass(kind, OnPolicy)
            config = suited_to_weights(config, policies.values())
            config = suited_to_behaviour(config, keys, envs, inference, demos, progress, is_sft)
            config = preflight.with_a_possible_imitation(config, kind, policies, demos, is_alone)
            config = preflight.with_a_task_sampler(config, kind, policies, is_alone)
        if is_alone:
            preflight.note_what_will_not_do(config, kind, policies, demos)
        asks_the_expert = issubclass(kind, OnPolicy) and kind.asks_the_expert
        imitation = None
        if kind.imitation_share(config) and preflight.has_whole_episodes(config, policies):
            [policy], context = policies.values(), Limits.of(config, *inference.contexts).context
            imitation = Imitation(config, demos, envs, policy.renderer, context)
        collector = Collector(
            config, envs, inference, set_aside, asks_the_expert, run.path / JOURNALS, imitation
        )
        collecting.callback(collector.close)
        preflight.note_unused_staleness(keys, config, collector)
        trainer = _make_trainer(env, config, kind, inference, collector, demos)
        for state in trainer.states:
            stack.enter_context(state.algorithm.opened(env))
        held_out = test if config.eval_split == "test" else envs
        record = RunRecord(run, trainer, held_out, warnings)
        stored = {"env": env, **stored_keys(config), "steps": trainer.steps}
        ranks.once(lambda: run.write_config(stored))
        ranks.once(lambda: fingerprint.write(run.path))
        if isinstance(inference, ServedInference) and inference.process and ranks.is_first:
            inference.process.move_log(run.path / SERVER_LOG)
        if collector.journals:
            collector.journals.mkdir(parents=True, exist_ok=True)
        progress.started(run.path)
        scorer = Scorer(record, held_out, progress)
        yield Loop(record, scorer, progress, fingerprint.inputs, validation, callbacks, is_alone)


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
    imitated = set(map(stored_key, demos.questions))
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
    trainer = RLTrainer(config, kind, policies, collector, demos)
    if config.partner_pool:
        learners = {role: policies[role] for role in config.learners or policies}
        snapshots = {
            role: load_policy(env, config, config.lora_rank, inference.ranks, role, [policy])
            for role, policy in learners.items()
        }
        trainer.pool = PartnerPool(learners, snapshots, config.partner_pool)
    return trainer
