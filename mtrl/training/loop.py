"""The one training loop: score, warm up, score, train, score, export."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from mtrl.errors import UsageError, warn_once
from mtrl.evaluation.scores import (
    Scores,
    held_out_in,
    judge_usage,
    leading,
    paired_gain,
    scores_of,
)
from mtrl.files.atomic import write_atomically
from mtrl.models.export import write_models
from mtrl.models.loading import save_tensors
from mtrl.models.memory import peak_mb
from mtrl.rollouts.groups import Batch
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream, TaskSource
from mtrl.runs.checkpoints import OPEN_EPISODES, Checkpoints, RunState, read_state
from mtrl.runs.episodes import episode_record
from mtrl.runs.faults import (
    added,
    faults_in,
    is_misleading,
    note_cut_off_turns,
    warning_about,
    warning_about_training,
)
from mtrl.runs.folder import ADAPTER, EPISODES, JOURNALS, METRICS, MODEL, RESULT, RunFolder, to_json
from mtrl.runs.inputs import changes_between
from mtrl.runs.plots import draw_curve
from mtrl.runs.trackers import tracking
from mtrl.runs.trends import COLLAPSE_LOG, RECENT_STEPS, Collapse
from mtrl.runtime.progress import Progress
from mtrl.training import fallback
from mtrl.training.best import decline, keep_if_best, load_weights
from mtrl.training.broken_tools import BrokenTool, watch_tools
from mtrl.training.outlook import Stall, forecast
from mtrl.training.trainer import StepResult, Trainer
from mtrl.types import Episode, unaided

_LOG = logging.getLogger("mtrl")
Callback = Callable[[dict[str, Any]], object]


class Loop:
    """Picks up from the folder's latest checkpoint, if it has one. Making it changes no file."""

    callbacks: Sequence[Callback] = ()
    warnings: Sequence[str] = ()
    """Those given since the run was opened."""
    inputs: Mapping[str, str] = {}
    _was_stopped = False

    def __init__(
        self,
        run: RunFolder,
        trainer: Trainer,
        held_out: EnvPool,
        progress: Progress,
        validation: Sequence[int] = (),
        is_alone: bool = False,
    ):
        """`validation` are tasks of the training split that the trainer leaves alone.

        Only a run that `is_alone` gives up or falls back. A comparison must show what happened.
        """
        self._is_alone = is_alone
        self._validation, self._has_noted_cuts = validation, False
        self._run, self._trainer, self._held_out, self._progress = run, trainer, held_out, progress
        self._config, self._policy = trainer.config, trainer.trainees[0].policy
        self._checkpoints, self._last_save = Checkpoints(run), perf_counter()
        self._state = RunState(tasks_digest=self._tasks_digest())
        if latest := self._checkpoints.latest():
            self._restore(latest)
        self._was_resumed = latest is not None
        seen = set(self._policy.ranks.gather(self._state.model_dump_json()))
        if len(seen) > 1:
            raise UsageError(f"{run.path}: the ranks must all see this folder, and the same tasks")

    def run(self, export: bool = True) -> dict[str, Any]:
        state, trainees = self._state, self._trainer.trainees
        self._run.rewind_logs(state.log_sizes)
        if self._policy.ranks.once(lambda: any(state.log_sizes.values()) and self._logs_were_cut()):
            self._save()
        self._rescore_if_the_inputs_changed()
        earlier = [_held_out(0, 0, state.scores["warmup"])] if "warmup" in state.scores else []
        log_to = None if self._run.read_only else self._config.log_to
        with tracking(self._run, log_to, earlier) as self._track:
            if not state.warmup_steps:
                self._score("base", same_weights_as=None)
            self._warm_up()
            self._score("warmup", same_weights_as=None if state.warmup_steps else "base")
            for trainee in trainees:
                trainee.end_the_warmup()
            self._train()
            for trainee in trainees:
                trainee.average.apply()  # the last checkpoint keeps the weights to go on from
            self._take_the_best_on_validation()
            self._score("final", same_weights_as=self._fall_back_if_worse())
            self._track(_held_out(state.steps, state.tokens, state.scores["final"]))
        # After the last checkpoint, so that a run which is given more steps takes them back.
        self._run.append(EPISODES, _training_records(self._trainer.unlogged))

        policies = (trainee.policy for trainee in trainees if export)
        weights = [policy.placement.all_whole(policy.trainable) for policy in policies]
        return self._policy.ranks.once(partial(self._write_results, weights))

    def adopt_score(self, stage: str, score: Scores, solved: list[bool | None]) -> None:
        """It may have been measured elsewhere, on the same weights."""
        self._state.scores.setdefault(stage, score)
        self._state.solved.setdefault(stage, solved)

    def _rescore_if_the_inputs_changed(self) -> None:
        """Scores that were taken with other code must not stand beside the new ones."""
        state, trainees = self._state, self._trainer.trainees
        changed, state.inputs = changes_between(state.inputs, self.inputs), dict(self.inputs)
        if not changed:
            return
        warn_once(
            f"Warning: after step {state.steps}, this changed: {changed}. The scores were taken "
            "anew, but the metrics of earlier steps are from before."
        )
        self._policy.ranks.once(lambda: list(map(Path.unlink, self._journals("*"))))
        stages: list[fallback.Name] = [own for own in ("base", "warmup") if own in state.scores]
        state.scores, state.solved, state.tools, state.recent_success = {}, {}, {}, []
        state.best = state.chosen_steps = state.fallback = None
        # Until all are back, no checkpoint is saved, so a crash here starts this again.
        for stage in stages:
            checkpoint = fallback.checkpoint_of(stage, state, self._checkpoints)
            if (
                not checkpoint.exists()
            ):  # an earlier release kept no weights from before the warm-up
                continue
            with fallback.in_place(checkpoint, trainees):
                is_the_base = stage == "warmup" and not state.warmup_steps
                self._take_a_score(stage, "base" if is_the_base else None, is_repeated=True)
        self._save()

    def _journals(self, pattern: str) -> list[Path]:
        return list((self._run.path / JOURNALS).glob(f"{pattern}.jsonl"))

    def _write_results(self, weights: list[dict[str, Tensor]]) -> dict[str, Any]:
        state = self._state
        if weights:
            pairs = zip(self._trainer.trainees, weights, strict=True)
            trained = {trainee.folder: (trainee.policy, own) for trainee, own in pairs}
            when = fallback.in_words(state) if state.fallback else "at the end"
            folders = self._run.path / MODEL, self._run.path / ADAPTER
            write_models(trained, self._run, *folders, state.scores, when)
        unreliable = [
            warning
            for stage, score in state.scores.items()
            for warning in warning_about(f"The {stage} score", score)
        ]
        chosen = {} if state.chosen_steps is None else {"chosen_step": state.chosen_steps}
        result = {
            "trainer": self._config.trainer,
            "out": str(self._run.path),
            "steps": state.steps,
            "tokens": state.tokens,
            "scores": state.scores,
            "gain": paired_gain(state.solved["warmup"], state.solved["final"]),
            "faults": state.faults,
            "misleading": any(map(is_misleading, state.scores.values())),
            "warnings": [
                *unreliable,
                *dict.fromkeys([*state.warnings, *self.warnings]),
                *fallback.warning_about_fallback(state, self._run.path),
                *warning_about_training(state.faults),
                *decline(state, self._checkpoints, self._config),
            ],
            "best_checkpoint": str(self._checkpoints.best(state)) if state.best else None,
            **({"fallback": state.fallback.model_dump()} if state.fallback else chosen),
            "seconds": state.seconds,
            "peak_memory_mb": state.peak_memory_mb,
            **state.judging.figures(),
        }
        write_atomically(self._run.path / RESULT, to_json(result, indent=2))
        return result

    def _logs_were_cut(self) -> bool:
        return self._run.log_sizes() != self._state.log_sizes

    def _warm_up(self) -> None:
        state, steps = self._state, self._trainer.warmup_steps
        if state.warmup_steps < steps:
            with self._progress.bar("warm-up", steps, state.warmup_steps) as advance:
                while state.warmup_steps < steps:
                    self._step("warmup", state.warmup_steps + 1)
                    state.warmup_steps += 1
                    self._save_if_due(is_last=state.warmup_steps == steps)
                    advance()

    def _train(self) -> None:
        state, config = self._state, self._config
        if self._finished:
            return
        # A finished run that is given more steps keeps its model/ until the new one is whole.
        for of_the_end in (state.scores, state.solved):
            of_the_end.pop("final", None)
        state.chosen_steps = state.fallback = None
        self._stall = Stall() if self._is_alone and not state.steps else None
        self._collapse = Collapse(state.scores["warmup"].get("tool_use", 0.0))
        for _, earlier in self._run.read_log(METRICS):
            self._collapse.warnings(earlier)
        by_tokens = self._trainer.steps is None
        total, done = (
            (config.token_budget, state.tokens) if by_tokens else (self._trainer.steps, state.steps)
        )
        with self._progress.bar(config.trainer, total or 0, done) as advance:
            while not self._finished:
                self._score_midway_if_due()
                if config.validate_every and state.steps % config.validate_every == 0:
                    keep_if_best(self._validate(), state, self._trainer.trainees, self._checkpoints)
                result = self._step("train", state.steps + 1)
                state.steps, state.tokens = state.steps + 1, state.tokens + result.tokens
                for trainee in self._trainer.trainees if config.average_weights else ():
                    trainee.average.add(state.steps)
                if result.episodes and not self._finished:
                    self._look_ahead(
                        result, (total or 0) / max(1, state.tokens if by_tokens else 1)
                    )
                self._save_if_due(is_last=self._finished)
                advance(result.tokens if by_tokens else 1)

    def _look_ahead(self, result: StepResult, steps: float) -> None:
        """Say what to expect of so many `steps`, and stop a run that has nothing to learn from."""
        state, stall = self._state, self._stall
        if state.steps == 1:
            # The last weights are scored, and compared with the first.
            scorings = 1 + 2 * fallback.ROUND / max(fallback.ROUND, self._config.eval_episodes)
            scoring = state.seconds.get("scoring", 0) / (2 if state.warmup_steps else 1)
            left = (steps - 1) * state.seconds["train"] + scorings * scoring
            self._progress.tell(forecast(result.episodes, left, peak_mb(self._policy.device)))
        if not (stall and stall.is_certain(result.episodes, result.metrics)):
            return
        if stall.all_are_solved:
            self._was_stopped = True
            state.warnings.append(
                f"Training stopped after step {state.steps}, because the model solves every task "
                "already. Give it harder ones."
            )
            return
        self._save()
        raise UsageError(
            f"{stall.explained(self._config)}\nTo train on all the same, use --resume."
        )

    @property
    def _finished(self) -> bool:
        limits = (
            (self._trainer.steps, self._state.steps),
            (self._config.token_budget, self._state.tokens),
        )
        reached = (limit is not None and used >= limit for limit, used in limits)
        return self._was_stopped or any(reached)

    def _step(self, phase: str, step: int) -> StepResult:
        """Take a step, and log it."""
        started, state, trainer = perf_counter(), self._state, self._trainer
        take = partial(trainer.step, inspect=self._inspect) if phase == "train" else trainer.warm_up
        rates = self._schedule_the_rates() if phase == "train" else {}
        with state.timing(phase):
            result = take(step - 1)
        if self._config.token_budget and not result.tokens and result.episodes:
            raise UsageError(
                "no token was sampled, so token_budget is out of reach; see the token limits"
            )
        metrics = {
            "phase": phase,
            "step": step,
            **rates,
            **result.metrics,
            "seconds": perf_counter() - started,
        }
        if phase == "train":
            metrics["total_tokens"] = state.tokens + result.tokens
            state.judging += judge_usage(result.episodes)
            for warning in self._collapse.warnings(metrics):
                COLLAPSE_LOG.warning("Warning: %s.", warning)
                state.warnings.append(f"At {warning}.")
        self._run.append(EPISODES, _training_records(trainer.take_credited()))
        self._log(metrics)
        self._progress.step(metrics, result.episodes)
        if phase == "train" and self.callbacks:
            self._was_stopped = self._policy.ranks.once(partial(self._call_back, metrics))
        return result

    def _call_back(self, metrics: dict[str, Any]) -> bool:
        """Whether one of them said False, as NumPy may have spelled it."""
        answers = [callback(dict(metrics)) for callback in self.callbacks]
        return any(isinstance(answer, bool | np.bool_) and not answer for answer in answers)

    def _schedule_the_rates(self) -> dict[str, float]:
        """It returns the rate as a metric, unless that never changes."""
        config, state, trainees = self._config, self._state, self._trainer.trainees
        factor = config.learning_rate_factor(state.steps, self._trainer.steps, state.tokens)
        for trainee in trainees:
            trainee.algorithm.learning_rate_factor = factor
        is_constant = config.lr_scheduler_type == "constant" and not config.lr_warmup_steps
        return {} if is_constant else {"learning_rate": trainees[0].algorithm.learning_rate}

    def _inspect(self, batch: list[Episode]) -> None:
        """A batch measures the weights that sampled it, which the update is about to change."""
        state, collector = self._state, self._trainer.collector
        state.faults = added(state.faults, faults_in(batch))
        self._has_noted_cuts = self._has_noted_cuts or note_cut_off_turns(batch, self._config)
        try:
            watch_tools(state.tools, batch)
        except BrokenTool:
            if not (collector.slots or self._run.read_only):  # or a resumed run would replay them
                for journal in self._journals("step-*"):
                    journal.unlink()
            raise
        ended = (e for e in unaided(leading(batch)) if e.ending != "segment")
        if solved := [episode.success for episode in ended]:
            state.recent_success = [*state.recent_success, fmean(solved)][-RECENT_STEPS:]
            if not self._validation:
                # The mean alone may still rise in the step that collapses.
                score = min(fmean(state.recent_success), state.recent_success[-1])
                keep_if_best(score, state, self._trainer.trainees, self._checkpoints)

    def _validate(self) -> float:
        state, envs = self._state, self._trainer.collector.envs
        score = scores_of(self._play(envs, self._validation, "validate", Progress()))
        self._log(_held_out(state.steps, state.tokens, score) | {"phase": "validation"})
        _LOG.info("step %3d  validation success %.0f%%", state.steps, 100 * score["success"])
        return float(score["success"])

    def _take_the_best_on_validation(self) -> None:
        """The last weights win a tie. They stay out of `best`, as the run may be taken further."""
        state = self._state
        if self._validation and state.best:
            if state.chosen_steps is None:
                is_best = self._validate() >= state.best.score
                state.chosen_steps = state.steps if is_best else state.best.steps
            if state.chosen_steps != state.steps:
                load_weights(self._checkpoints.best(state), self._trainer.trainees)

    def _fall_back_if_worse(self) -> str | None:
        """It returns the stage whose score the weights for `model/` have, if they have one."""
        state, config, trainees = self._state, self._config, self._trainer.trainees
        if self._is_alone and "final" not in state.scores:
            envs, count = self._trainer.collector.envs, min(max(config.eval_episodes, 16), 96)
            # They come next in the run's order, so it has not trained on them if it can be helped.
            tasks = TaskSource(envs, config.seed, self._trainer.collector.set_aside, None).take(
                state.steps * config.tasks_per_step, count
            )

            def solve(some: Sequence[int], title: str) -> list[bool]:
                episodes = self._play(envs, some, f"check {title}", self._progress)
                return [episode.success and not episode.failure for episode in leading(episodes)]

            state.fallback = fallback.find_fallback(
                state, self._checkpoints, trainees, list(dict.fromkeys(tasks)), solve
            )
        if not state.fallback:
            return None if state.steps and state.chosen_steps != 0 else "warmup"
        name = state.fallback.weights
        load_weights(fallback.checkpoint_of(name, state, self._checkpoints), trainees)
        return None if name == "best" else name

    def _log(self, metrics: dict[str, Any]) -> None:
        self._run.append(METRICS, [metrics])
        self._track(metrics)

    def _score(self, stage: str, same_weights_as: str | None) -> None:
        if stage not in self._state.scores:
            self._take_a_score(stage, same_weights_as)
            self._save()
            if stage == "warmup":
                self._track(_held_out(0, 0, self._state.scores[stage]))

    def _take_a_score(
        self, stage: str, same_weights_as: str | None, is_repeated: bool = False
    ) -> None:
        state = self._state
        if same_weights_as:
            self.adopt_score(stage, state.scores[same_weights_as], state.solved[same_weights_as])
        else:
            episodes = self._play_held_out(f"score {stage}", self._progress)
            ends_again = stage == "final" and self._policy.ranks.once(self._has_ended_before)
            step = state.steps if ends_again or is_repeated else None
            self._run.append(EPISODES, (episode_record(e, stage, step) for e in episodes))
            if not self._has_noted_cuts and (stage != "base" or not self._trainer.warmup_steps):
                self._has_noted_cuts = note_cut_off_turns(episodes, self._config)
            if stage != "final":
                watch_tools(state.tools, episodes, stops=False)
            solved = [e.success or (None if e.failure else False) for e in leading(episodes)]
            self.adopt_score(stage, scores_of(episodes), solved)

    def _has_ended_before(self) -> bool:
        """Whether the log holds a final scoring. A run that ended with no steps has none."""
        records = self._run.read_log(EPISODES) if self._was_resumed else ()
        return any(record.get("phase") == "final" for _, record in records)

    def _score_midway_if_due(self) -> None:
        state, every = self._state, self._config.eval_every_tokens
        if every and state.tokens // every > state.scored_at // every:
            score = scores_of(self._play_held_out("score", Progress()))
            self._log(_held_out(state.steps, state.tokens, score))
            state.scored_at = state.tokens

    def _play_held_out(self, title: str, progress: Progress) -> list[Episode]:
        tasks = held_out_in(self._held_out, self._config.eval_episodes)
        return self._play(self._held_out, tasks, title, progress)

    def _play(
        self, envs: EnvPool, tasks: Sequence[int], title: str, progress: Progress
    ) -> list[Episode]:
        config, state, collector = self._config, self._state, self._trainer.collector
        name = f"score-{state.warmup_steps}-{state.steps}-{title.replace(' ', '_')}"
        journals, seed = collector.journals, [config.seed, Stream.EVALUATION]
        batch = Batch(envs, tasks, 1, seed, collector.limits, temperature=0)
        bar = progress.bar(title, len(tasks), at_once=config.parallel_episodes)
        with state.timing("scoring"), bar as advance:
            batch = replace(batch, journals=journals and journals / name, on_finished=advance)
            episodes = collector.play(batch)
        state.judging += judge_usage(episodes)
        return episodes

    def _save_if_due(self, is_last: bool) -> None:
        def is_due() -> bool:
            return perf_counter() - self._last_save >= self._config.checkpoint_seconds

        if is_last or self._policy.ranks.once(is_due):
            self._save()

    def _save(self) -> None:
        state, policy, trainer = self._state, self._policy, self._trainer
        files = trainer.state(state.steps)

        def write_files(folder: Path) -> None:
            for name, tensors in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                save_tensors(tensors, folder / name)
            if trainer.unlogged:
                RunFolder(folder).append(OPEN_EPISODES, _training_records(trainer.unlogged))

        def write() -> None:
            self._checkpoints.save(state, write_files)
            for journal in self._journals("*"):
                if not trainer.collector.still_needs(journal.name, state.steps):
                    journal.unlink()
            draw_curve(self._run, state)

        said = [*state.warnings, *self.warnings]
        state.warnings = policy.ranks.gather(list(dict.fromkeys(said)))[0]
        peaks = policy.ranks.gather(peak_mb(policy.device))
        state.peak_memory_mb = max(state.peak_memory_mb, *peaks)
        policy.ranks.once(write)
        self._last_save = perf_counter()

    def _restore(self, checkpoint: Path) -> None:
        state = read_state(checkpoint)
        if state.tasks_digest != self._state.tasks_digest:
            raise UsageError(f"{self._run.path}: its tasks have changed since the run began")
        if self._trainer.steps is not None and state.steps > self._trainer.steps:
            raise UsageError(f"{self._run.path} has taken {state.steps} steps; ask for no fewer")
        self._trainer.load(checkpoint, state.steps)
        self._state = state

    def _tasks_digest(self) -> str:
        digest = hashlib.sha256()
        for task in (*self._trainer.collector.envs.tasks, *self._held_out.tasks):
            digest.update(json.dumps([task.question, task.answers]).encode())
        return digest.hexdigest()


def _held_out(step: int, tokens: int, score: Scores) -> dict[str, Any]:
    return {"phase": "held_out", "step": step, "total_tokens": tokens, **score}


def _training_records(played: Iterable[tuple[int, Episode]]) -> Iterable[dict[str, Any]]:
    return (episode_record(episode, "train", step) for step, episode in played)
