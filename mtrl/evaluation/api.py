"""`mtrl eval`: scoring a model, local or served; beside another, and over thinking budgets."""

import logging
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from mtrl.arguments import Env, name_and_keys
from mtrl.config.base import with_keywords
from mtrl.config.commands import EvalConfig
from mtrl.config.groups import SamplerKeys
from mtrl.config.keywords import EvalKeywords
from mtrl.errors import UsageError, collected_warnings, warn_once
from mtrl.evaluation import folder
from mtrl.evaluation.candidates import Candidate, check_combination, configs_of
from mtrl.evaluation.lineage import split_by_hand
from mtrl.evaluation.rounds import play_in_rounds, results_of
from mtrl.evaluation.scores import held_out_in, judge_usage
from mtrl.files.ledger import SPENDING, Ledger
from mtrl.rollouts.chat_api import ChatAPI
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.faults import with_warnings_logged
from mtrl.runs.trained_tasks import among, fetch_the_records, trained_on
from mtrl.runs.watch import watcher
from mtrl.runtime import launcher
from mtrl.runtime.interrupts import no_lost_interrupts
from mtrl.runtime.progress import Progress

_log = logging.getLogger("mtrl")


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
    path = Path(out) if out else None
    return with_warnings_logged(run_evaluation(name, settings, path, resume, watcher(progress)))


@no_lost_interrupts()
def run_evaluation(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    out = out and out.expanduser()
    with collected_warnings() as warnings, ExitStack() as stack:
        config = folder.resolve_config(env, keys, out, resume)
        for candidate_config in configs_of(config).values():
            check_combination(env, candidate_config)
        config = _suited_to_the_model(env, config)
        plot = Path(config.plot).expanduser() if config.plot else None
        if plot and (plot.is_dir() or not plot.parent.is_dir()):
            raise UsageError(f"plot: cannot write to {plot}")

        envs = stack.enter_context(pool_of(env, config, config.split))
        tasks, trained = _tasks_to_play(config, envs)
        candidates = [Candidate(env, *named, stack) for named in configs_of(config).items()]
        candidates[0].start_server()  # if that fails, the folder is still unused
        if out:
            stack.enter_context(folder.claimed(out, env, envs, candidates, progress))
        envs.begin_a_run(out)
        apis = {c.name: c.inference for c in candidates if isinstance(c.inference, ChatAPI)}
        for name, api in apis.items():
            api.ledger = Ledger(out and out / SPENDING, name)
        played = play_in_rounds(candidates, envs, tasks, out, progress)

        result = {"env": env, "model": config.model, **results_of(config, played)}
        usage = judge_usage(episode for episodes in played.values() for episode in episodes)
        result |= usage.figures() | {"trained_tasks": trained}
        if apis:
            ranks = candidates[0].inference.ranks
            result["cost"] = ranks.once(lambda: sum(api.ledger.cost for api in apis.values()))
        result["warnings"] += warnings
        if plot and launcher.is_first_rank():
            from mtrl.runs.plots import draw_sweep  # matplotlib is slow to import

            draw_sweep(result["sweep"], plot)
        if out and launcher.is_first_rank():
            folder.write_results(out, played, result)
    return result


def _suited_to_the_model(env: str, config: EvalConfig) -> EvalConfig:
    if config.base_url:
        unused = {"load_in_4bit", *SamplerKeys.model_fields}
        for key in config.model_dump(include=unused, exclude_defaults=True):
            _log.warning("Note: %s has no effect, because base_url names a running server.", key)
        return config
    from mtrl.models.loading import suited_to_device  # a served model needs no torch
    from mtrl.models.sources import suited_to_model

    if not config.sweep:
        config = suited_to_model(env, config, config.model_fields_set)
    return suited_to_device(config)


def _tasks_to_play(config: EvalConfig, envs: EnvPool) -> tuple[list[int], int]:
    """The tasks to score, and how many of the split's tasks one of the models was trained on."""
    models: list[object] = [config.model, config.against, *config.models.values()]
    seen = among(envs.tasks, trained_on(models if config.base_url else fetch_the_records(models)))
    left_out = seen - split_by_hand(envs) if config.split == "test" else set()
    if seen and config.split != "train":
        share = f"the model was trained on {len(seen):,} of these {len(envs.tasks):,} tasks"
        if any(left_out.issuperset(member.numbers) for member in envs.members):
            raise UsageError(f"{share}, so none is held out; to score them anyway, use --split all")
        warn_once(f"Warning: {share}, which are {'left out' if left_out else 'scored too'}.")
    return held_out_in(envs, config.episodes, left_out), len(seen)
