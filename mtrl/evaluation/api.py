"""`mtrl eval`: scoring a model, local or served; beside another, or over thinking budgets."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Unpack

from mtrl.arguments import Env, name_and_keys
from mtrl.config.commands import EvalConfig, merge_keys
from mtrl.config.conflicts import SERVER, conflict_in, features_of, refuse_conflicts
from mtrl.config.keywords import EvalKeywords, with_keywords
from mtrl.errors import UsageError, collected_warnings, warn_once
from mtrl.evaluation.lineage import split_by_hand, usual_keys
from mtrl.evaluation.scores import held_out_in, judge_usage, paired_scores, scores_of
from mtrl.files.atomic import DRAFT_SUFFIX, write_atomically
from mtrl.files.ledger import SPENDING, Ledger
from mtrl.rollouts.actors import Inference
from mtrl.rollouts.chat_api import ChatAPI
from mtrl.rollouts.collector import play, unless_all_failed
from mtrl.rollouts.environments import pool_of, roles_with_a_policy
from mtrl.rollouts.groups import Batch
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream
from mtrl.runs.checkpoints import needs_own_models
from mtrl.runs.episodes import episode_record
from mtrl.runs.faults import is_misleading, note_cut_off_turns, warning_about, with_warnings_logged
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.folder import (
    EPISODES,
    EVAL_CONFIG,
    JOURNALS,
    PROGRESS,
    RESULT,
    locked,
    require_empty,
    to_json,
    write_config,
)
from mtrl.runs.inputs import changes_between
from mtrl.runs.launch import MACHINE_KEYS, note_a_new_start, parse_keys, resumed, stored_keys
from mtrl.runs.trained_tasks import among, fetch_the_records, trained_on
from mtrl.runs.watch import watcher
from mtrl.runtime import launcher
from mtrl.runtime.interrupts import no_lost_interrupts
from mtrl.runtime.progress import Progress
from mtrl.types import Episode

_SERVED = {"max_turn_tokens": 2048, "parallel_episodes": 8}
_LEAST_BEFORE_STOPPING = 30


@with_keywords(EvalConfig)
def evaluate(
    env: Env,
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **keys: Unpack[EvalKeywords],
) -> dict[str, Any]:
    """Score a model on held-out tasks. `keys` and the result are those of `mtrl eval --json`.

    `env`, `data`, `rubric`, `model` and `tokenizer` may be Python objects, as for `train`.
    """
    name, settings = name_and_keys(env, keys)
    folder = Path(out) if out else None
    return with_warnings_logged(run_evaluation(name, settings, folder, resume, watcher(progress)))


@no_lost_interrupts()
def run_evaluation(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    with collected_warnings() as warnings:
        return _evaluate(env, keys, out and out.expanduser(), resume, progress, warnings)


def _evaluate(
    env: str,
    keys: dict[str, Any],
    out: Path | None,
    resume: bool,
    progress: Progress,
    warnings: list[str],
) -> dict[str, Any]:
    config = _resolve_config(env, keys, out, resume)
    if not config.base_url:
        from mtrl.models.loading import suited_to_device  # a served model needs no torch
        from mtrl.models.sources import suited_to_model

        refuse_conflicts(features_of(config, roles_with_a_policy(env, config)))
        if not config.sweep:
            config = suited_to_model(env, config, config.model_fields_set)
        config = suited_to_device(config)
    plot = Path(config.plot).expanduser() if config.plot else None
    if plot and (plot.is_dir() or not plot.parent.is_dir()):
        raise UsageError(f"plot: cannot write to {plot}")
    sides = {"score": config} | ({"against": config.rival()} if config.against else {})
    roles = roles_with_a_policy(env, config)
    features = {
        n: features_of(own, roles, needs_own_models(own, roles)) for n, own in sides.items()
    }
    for used in features.values():
        refuse_conflicts(used)
    with ExitStack() as stack:
        envs, inferences = stack.enter_context(pool_of(env, config, config.split)), {}
        tasks, trained = _tasks_to_play(config, envs)
        for name, own in sides.items():
            suits_a_server = not conflict_in({SERVER: SERVER, **features[name]})
            inferences[name] = stack.enter_context(_inference(env, own, roles, suits_a_server))
        apis = {name: own for name, own in inferences.items() if isinstance(own, ChatAPI)}
        if out:
            fingerprint = _fingerprint(config, envs, inferences)
            fingerprint.require_as_in(out)
        if out and launcher.is_first_rank():
            stack.enter_context(_claimed(out, env, config))
            _forget_stale_episodes(out, fingerprint)
            fingerprint.write(out)
            progress.started(out)
        if out:
            inferences["score"].ranks.gather(None)  # the others must not read a stale journal
            (out / JOURNALS).mkdir(parents=True, exist_ok=True)
        envs.begin_a_run(out)
        for name, api in apis.items():
            api.ledger = Ledger(out and out / SPENDING, name)
        if budgets := sorted(set(config.sweep)):
            sides = {
                f"budget {n}": config.model_copy(update={"thinking_budget": n}) for n in budgets
            }
            inferences = dict.fromkeys(sides, inferences["score"])
        played = _play_in_rounds(config, envs, tasks, sides, inferences, out, progress)

        episodes = [episode for own in played.values() for episode in own]
        result = {"env": env, "model": config.model, **_results(config, sides, played)}
        result |= judge_usage(episodes).figures() | {"trained_tasks": trained}
        if apis:
            first, *_ = served = list(apis.values())
            result["cost"] = first.ranks.once(lambda: sum(api.ledger.cost for api in served))
        result["warnings"] += warnings
        if plot and launcher.is_first_rank():
            from mtrl.runs.plots import draw_sweep  # matplotlib is slow to import

            draw_sweep(result["sweep"], plot)
        if out and launcher.is_first_rank():
            _write_results(out, played, result)
    return result


def _play_in_rounds(
    config: EvalConfig,
    envs: EnvPool,
    tasks: list[int],
    sides: dict[str, EvalConfig],
    inferences: dict[str, Inference],
    out: Path | None,
    progress: Progress,
) -> dict[str, list[Episode]]:
    """There is one round, unless it may stop once an interval is tight enough."""
    size = max(_LEAST_BEFORE_STOPPING, config.parallel_episodes) if config.within else len(tasks)
    played: dict[str, list[Episode]] = {name: [] for name in sides}
    total = len(tasks) * config.samples * len(sides)
    with progress.bar("score", total, at_once=config.parallel_episodes) as advance:
        if out and launcher.is_first_rank():
            advance = _also_counted_in(out / PROGRESS, total, advance)
        for first in range(0, len(tasks), size):
            seed = [config.seed, Stream.EVALUATION, *([first] if first else [])]
            for name, own in sides.items():
                journals = out and out / JOURNALS / f"{name.replace(' ', '-')}-{first}"
                limits, some = (
                    Limits.of(own, *inferences[name].contexts),
                    tasks[first : first + size],
                )
                batch = Batch(envs, some, own.samples, seed, limits, own.temperature)
                batch = replace(batch, journals=journals, on_finished=advance)
                for episode in play(batch, inferences[name]):
                    episode.group += first
                    played[name].append(episode)
                unless_all_failed(played[name])
                if not first:
                    note_cut_off_turns(played[name], own)
            if config.within:
                result = _results(config, sides, played)
                low, high = (result.get("difference") or {}).get(
                    "interval", result["intervals"]["success"]
                )
                if high - low <= 2 * config.within:
                    break
    return played


def _also_counted_in(path: Path, total: int, advance: Callable[..., None]) -> Callable[..., None]:
    """The episodes are stored only at the end, so until then the viewer shows this count."""
    done, draft = 0, path.with_suffix(DRAFT_SUFFIX)

    def write() -> None:  # sampling waits for this, so it is not synced to the disk
        draft.write_bytes(to_json({"episodes": min(done, total), "of": total}))
        with suppress(PermissionError):  # on Windows, while the viewer reads it
            draft.replace(path)

    def count(episodes: int = 1) -> None:
        nonlocal done
        done += episodes
        write()
        advance(episodes)

    write()
    return count


def _results(
    config: EvalConfig, sides: dict[str, EvalConfig], played: dict[str, list[Episode]]
) -> dict[str, Any]:
    scores = {name: scores_of(episodes) for name, episodes in played.items()}
    titles = {"score": "The score", "against": "The other model's score"}
    warnings = [
        warning
        for name, own in scores.items()
        for warning in warning_about(titles.get(name, f"The score at {name}"), own)
    ]
    verdict = {"misleading": any(map(is_misleading, scores.values())), "warnings": warnings}
    if config.sweep:
        sweep = [{"thinking_budget": sides[n].thinking_budget, **own} for n, own in scores.items()]
        return [*scores.values()][-1] | {"sweep": sweep} | verdict
    if config.against:
        rival = {"model": config.against, **scores["against"]}
        difference = paired_scores(played["against"], played["score"])
        return scores["score"] | {"against": rival, "difference": difference} | verdict
    return scores["score"] | verdict


@contextmanager
def _inference(
    env: str, config: EvalConfig, roles: list[str], suits_a_server: bool
) -> Iterator[Inference]:
    ranks = launcher.ALONE
    if not config.base_url or launcher.rank_count() > 1:  # else it needs no torch
        from mtrl.models.loading import pick_device
        from mtrl.models.placement import join

        ranks = join(pick_device(config.device))
    if config.base_url:
        with closing(ChatAPI(config, roles[0], ranks)) as api:
            yield api
        return
    from mtrl.models.serving.inference import SERVER_LOG, open_inference, server_for
    from mtrl.models.sources import load_policies

    server = server_for(config, ranks, suits_a_server)
    policies = load_policies(env, config, ranks=ranks)
    folder = Path(ranks.once(lambda: mkdtemp(prefix="mtrl-")) if server else "")
    with open_inference(server, config, policies, folder / "weights", folder / SERVER_LOG) as own:
        yield own
    if own.is_remote and ranks.is_first:  # after a failure the log stays: the message names it
        shutil.rmtree(folder, ignore_errors=True)


def _fingerprint(config: EvalConfig, envs: EnvPool, sides: dict[str, Inference]) -> Fingerprint:
    digests = dict(sides["score"].digests)
    if rival := sides.get("against"):
        digests |= {f"{role} against".strip(): own for role, own in rival.digests.items()}
    return Fingerprint.of({config.split: envs.by_name}, digests)


def _forget_stale_episodes(out: Path, fingerprint: Fingerprint) -> None:
    stored = Fingerprint.read(out)
    if stored and (changed := changes_between(stored.inputs, fingerprint.inputs)):
        warn_once(f"Warning: every task was played anew, since this has changed: {changed}.")
        for journal in (out / JOURNALS).iterdir():
            journal.unlink()


def _tasks_to_play(config: EvalConfig, envs: EnvPool) -> tuple[list[int], int]:
    """With them comes the number of the split's tasks that one of the models was trained on."""
    models: list[object] = [config.model, config.against, *config.models.values()]
    seen = among(envs.tasks, trained_on(models if config.base_url else fetch_the_records(models)))
    left_out = seen - split_by_hand(envs) if config.split == "test" else set()
    if seen and config.split != "train":
        share = f"the model was trained on {len(seen):,} of these {len(envs.tasks):,} tasks"
        if any(left_out.issuperset(member.numbers) for member in envs.members):
            raise UsageError(f"{share}, so none is held out; to score them anyway, use --split all")
        warn_once(f"Warning: {share}, which are {'left out' if left_out else 'scored too'}.")
    return held_out_in(envs, config.episodes, left_out), len(seen)


def _resolve_config(
    env: str, keys: Mapping[str, Any], out: Path | None, resume: bool
) -> EvalConfig:
    if out is None and resume:
        raise UsageError("resume needs out: the folder of the evaluation to go on with")
    if out is None or not (out / EVAL_CONFIG).is_file():
        served = _SERVED if keys.get("base_url") or keys.get("against_url") else {}
        keys = merge_keys(usual_keys(env, keys) | served, keys)
        if out is None:
            return EvalConfig.parse(keys, "eval")
        require_empty(out)
        note_a_new_start(out, resume)
        return parse_keys(EvalConfig, keys, "eval")
    if not resume:
        raise UsageError(f"{out} already holds an evaluation; go on with --resume, or change --out")
    return resumed(
        EvalConfig,
        out / EVAL_CONFIG,
        env,
        keys,
        MACHINE_KEYS | {"plot", "max_cost", "key_variable", "against_key_variable"},
    )


@contextmanager
def _claimed(out: Path, env: str, config: EvalConfig) -> Iterator[None]:
    with locked(out):
        write_config(out / EVAL_CONFIG, {"env": env, **stored_keys(config)})
        (out / JOURNALS).mkdir(exist_ok=True)
        yield


def _write_results(
    out: Path, played: Mapping[str, Sequence[Episode]], result: Mapping[str, Any]
) -> None:
    records = (to_json(episode_record(e, name, None)) for name, own in played.items() for e in own)
    write_atomically(out / EPISODES, b"".join(records))
    write_atomically(out / RESULT, to_json(result, indent=2))
    (out / PROGRESS).unlink(missing_ok=True)
