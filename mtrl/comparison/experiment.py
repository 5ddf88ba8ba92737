"""`mtrl.compare`: which runs a comparison takes, and in what order."""

from collections.abc import Mapping, Sequence
from math import ceil
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

from mtrl.arguments import Env, name_and_keys
from mtrl.comparison.config import CompareConfig, Variant, resolve_comparison
from mtrl.comparison.report import write_report
from mtrl.comparison.summary import Entrant, Trial, summarise
from mtrl.comparison.workers import RunJob, default_workers, run_jobs
from mtrl.config.base import with_keywords
from mtrl.config.commands import RunKeys
from mtrl.config.keywords import CompareKeywords
from mtrl.errors import UsageError, collected_warnings
from mtrl.models.inference import LocalInference
from mtrl.models.loading import pick_device, suited_to_device
from mtrl.models.sources import load_policies, suited_to_model
from mtrl.rollouts.demonstrations import demonstrations_of
from mtrl.rollouts.environments import is_fixed, pool_of, roles_of
from mtrl.runs.checkpoints import RunState
from mtrl.runs.faults import is_misleading, warning_about, with_warnings_logged
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.folder import COMPARE_CONFIG, MODEL, locked, write_config
from mtrl.runs.launch import base_models_beside, stored_keys
from mtrl.runs.trackers import check_tracker
from mtrl.runs.watch import watcher
from mtrl.runtime.interrupts import no_lost_interrupts
from mtrl.runtime.progress import Progress
from mtrl.trainers.catalog import note_ignored, trainer_class, trainer_name
from mtrl.training.first_look import suited_to_behaviour, suited_to_weights
from mtrl.training.preflight import check_combination, with_a_possible_warmup

_WARM_START = "warm-start"
_RATE_STEP = 3
_SEARCH_SEED_OFFSET = 1_000_000


@with_keywords(CompareConfig)
def compare(
    env: Env,
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **keys: Unpack[CompareKeywords],
) -> dict[str, Any]:
    """Compare trainers. `keys` and the result are those of `mtrl compare --json`.

    It takes the same Python objects as `train`. It starts processes, so cloudpickle must be able to
    copy them, and a script must call it under `if __name__ == "__main__":`.
    """
    name, settings = name_and_keys(env, keys, base_models_beside(out))
    if isinstance(trainers := settings.get("trainers"), list | tuple):
        settings["trainers"] = list(map(trainer_name, trainers))
    folder = Path(out) if out else None
    return with_warnings_logged(run_comparison(name, settings, folder, resume, watcher(progress)))


@no_lost_interrupts()
def run_comparison(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    with collected_warnings() as warnings:
        folder, config = resolve_comparison(env, keys, out, resume)
        variants = list(map(Variant.parse, config.trainers))
        note_ignored(env, keys, [variant.trainer for variant in variants])
        for variant in variants:  # before a model loads, which may take minutes
            check_combination(env, variant.config(config))
            note_ignored(env, variant.keys(), [variant.trainer])
        if not (folder / COMPARE_CONFIG).is_file():
            config = _suited(env, config, keys, progress)
        experiment = _Experiment(env, config, folder.resolve(), progress)
        with locked(folder):
            write_config(folder / COMPARE_CONFIG, {"env": env, **stored_keys(config)})
            progress.started(folder)
            try:
                result = {"env": env, "out": str(folder), **experiment.run(warnings)}
            except UsageError:
                if not (folder / _WARM_START).exists():  # it stays free for a corrected command
                    (folder / COMPARE_CONFIG).unlink()
                raise
            write_report(folder, result)
    return result


def _suited(
    env: str, config: CompareConfig, keys: Mapping[str, Any], progress: Progress
) -> CompareConfig:
    """Settle the defaults that depend on the model once, so that all the runs share them."""
    config = suited_to_model(env, config, keys)
    has_a_rate = config.sft_learning_rate or not config.lora_rank
    if {"warmup", "max_turn_tokens"} <= keys.keys() and has_a_rate:
        return config
    with pool_of(env, config, "train") as envs:
        demos = demonstrations_of(envs, (), config, config.seed)
        config = with_a_possible_warmup(config, demos, is_needed="warmup" in keys)
        inference = LocalInference(load_policies(env, config))
        config = suited_to_weights(config, inference.policies.values())
        return suited_to_behaviour(config, keys, envs, inference, demos, progress)


class _Experiment:
    """Its constructor checks that an earlier start can be resumed, and writes no file."""

    def __init__(self, env: str, config: CompareConfig, folder: Path, progress: Progress):
        self._env, self._config, self._folder, self._progress = env, config, folder, progress
        self._device = pick_device(config.device)
        self._shared = {k: v for k, v in suited_to_device(config) if k in RunKeys.model_fields}
        self._variants = list(map(Variant.parse, config.trainers))
        self._rate_keys, self._rates = {}, {}
        for variant in self._variants:
            key = self._rate_keys[variant] = trainer_class(variant.trainer).learning_rate_key
            centre = variant.config(config).learning_rate_of(key)
            self._rates[variant] = _rates_around(centre, config.rates)
        check_tracker(config.log_to)
        with pool_of(env, config, "train") as train, pool_of(env, config, "test") as test:
            now = Fingerprint.of({"train": train.by_name, "test": test.by_name}, {})
        now.require_as_in(folder / _WARM_START)  # the runs that have finished are not opened again

    def run(self, warned: list[str]) -> dict[str, Any]:
        """`warned` are the warnings of this process, which every run would repeat."""
        config = self._config
        seeds = range(config.seed, config.seed + config.seeds)
        [start] = self._warm_up([config.seed], workers=1).values()
        score = start.scores["final"]
        episodes = (config.step_limit or 0) * config.tasks_per_step * config.group_size
        self._budget = config.token_budget or max(1, round(episodes * score["tokens"]))
        self._workers = config.workers or default_workers(self._device, start.peak_memory_mb)
        self._tokens = [self._budget * n / config.scorings for n in range(config.scorings + 1)]

        starts = self._warm_up([*seeds, *[self._search_seed] * (config.rates > 1)], self._workers)
        by_seed = [starts[seed].scores["final"]["success"] for seed in seeds]

        searches = self._search_rates()
        rates = {variant: _best(variant.title, searches[variant]) for variant in self._variants}
        jobs = {
            (variant, seed): RunJob(
                self._env,
                self._keys(variant, rates[variant], seed),
                self._folder / "runs" / f"{variant.folder_name}-seed-{seed}",
                base_score=(starts[seed].scores["final"], starts[seed].solved["final"]),
            )
            for seed in seeds  # seed by seed, so that a busy spell slows every trainer alike
            for variant in self._variants
        }
        self._run_all("runs", list(jobs.values()), self._workers)
        entrants = [
            Entrant(v.title, rates[v], searches[v], [Trial.read(jobs[v, s].out) for s in seeds])
            for v in self._variants
        ]
        threshold = config.threshold or (1 + fmean(by_seed)) / 2
        misleading, warnings = is_misleading(score), warning_about("The warm start's score", score)
        for entrant in entrants:
            for seed, trial in zip(seeds, entrant.trials, strict=True):
                title, final = f"{entrant.title} with seed {seed}", trial.state.scores["final"]
                misleading |= is_misleading(final)
                warnings += warning_about(f"The score of {title}", final)
                warnings += [f"{title}: {w}" for w in trial.state.warnings if w not in warned]
        return {
            "misleading": misleading,
            "warnings": [*warned, *warnings],
            "model": config.model,
            "token_budget": self._budget,
            "seeds": list(seeds),
            "threshold": threshold,
            "warm_start": score,
            **({"warm_start_success_by_seed": by_seed} if config.warm_starts else {}),
            **summarise(entrants, self._tokens, threshold),
        }

    @property
    def _search_seed(self) -> int:
        return self._config.seed + _SEARCH_SEED_OFFSET

    def _start_seed(self, seed: int) -> int:
        config = self._config
        return config.start_seed + (seed - config.seed) * config.warm_starts

    def _start_of(self, seed: int) -> Path:
        has_its_own = self._config.warm_starts and seed != self._config.seed
        return self._folder / (f"{_WARM_START}-seed-{seed}" if has_its_own else _WARM_START)

    def _warm_up(self, seeds: Sequence[int], workers: int) -> dict[int, RunState]:
        config = self._config
        keys = self._shared | {
            "trainer": "grpo" if roles_of(self._env) else "sft",  # it takes no step of either
            "steps": 0,
            "token_budget": None,
            "branching": False,
        }
        jobs = []
        for seed in seeds if config.warm_starts else [config.seed]:
            seeded = keys | {"seed": seed, "start_seed": self._start_seed(seed)}
            jobs.append(RunJob(self._env, seeded, self._start_of(seed), export=True))
        if waiting := [job for job in jobs if not job.finished]:
            self._run_all("warm start", waiting, workers)
        return {seed: Trial.read(self._start_of(seed)).state for seed in seeds}

    def _search_rates(self) -> dict[Variant, dict[float, float | None]]:
        """Each rate's mean success along its curve: on training tasks, with a seed of its own."""
        if self._config.rates == 1:
            return {variant: dict.fromkeys(rates) for variant, rates in self._rates.items()}
        seed = self._search_seed
        jobs = {
            (variant, rate): RunJob(
                self._env,
                self._keys(variant, rate, seed) | {"eval_split": "train"},
                self._folder / "search" / f"{variant.folder_name}-rate-{rate:g}",
                may_diverge=True,
            )
            for variant, rates in self._rates.items()
            for rate in rates
        }
        self._run_all("rate search", list(jobs.values()), self._workers)

        def merit(job: RunJob) -> float | None:
            if not job.finished:
                return None
            return fmean(Trial.read(job.out).curve("success", self._tokens[1:]))

        return {
            v: {rate: merit(jobs[v, rate]) for rate in rates} for v, rates in self._rates.items()
        }

    def _keys(self, variant: Variant, rate: float, seed: int) -> dict[str, Any]:
        return {
            **self._shared,
            **variant.keys(),
            "model": str(self._start_of(seed) / MODEL),
            "models": {
                role: model for role, model in self._config.models.items() if is_fixed(model)
            },
            "warmup": 0,
            "steps": None,
            "token_budget": self._budget,
            "eval_every_tokens": ceil(self._budget / self._config.scorings),
            "seed": seed,
            "start_seed": self._start_seed(seed),
            self._rate_keys[variant]: rate,
        }

    def _run_all(self, title: str, jobs: Sequence[RunJob], workers: int) -> None:
        done = sum(job.finished for job in jobs)
        with self._progress.bar(title, len(jobs), done, at_once=workers) as advance:
            run_jobs(jobs, self._device, workers, advance)


def _rates_around(centre: float, count: int) -> list[float]:
    powers = (number - (count - 1) / 2 for number in range(count))
    return [float(f"{centre * _RATE_STEP**power:.2g}") if power else centre for power in powers]


def _best(trainer: str, merits: dict[float, float | None]) -> float:
    if len(merits) == 1:
        return next(iter(merits))
    finished = {rate: merit for rate, merit in merits.items() if merit is not None}
    if not finished:
        raise UsageError(f"{trainer} diverged at every learning rate tried; lower --learning-rate")
    return max(finished, key=finished.__getitem__)
