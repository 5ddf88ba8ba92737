"""The one training loop: score, warm up, score, train, score, export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from mtrl.errors import UsageError
from mtrl.evaluation.scores import Scores, judge_usage, leading, paired_gain
from mtrl.files.atomic import write_atomically
from mtrl.models.export import write_models
from mtrl.models.memory import peak_mb
from mtrl.models.policy import Policy
from mtrl.runs import faults
from mtrl.runs.folder import ADAPTER, METRICS, MODEL, RESULT, to_json
from mtrl.runs.plots import draw_curve
from mtrl.runs.trends import COLLAPSE_LOG, RECENT_STEPS, Collapse
from mtrl.runtime.progress import Progress
from mtrl.trainers.algorithms.base import Metrics
from mtrl.training import selection
from mtrl.training.health import (
    BrokenTool,
    Stall,
    forecast,
    step_metrics,
    training_success,
    watch_tools,
)
from mtrl.training.record import RunRecord
from mtrl.training.scoring import Scorer
from mtrl.training.trainer import RLTrainer
from mtrl.types import Episode

Callback = Callable[[dict[str, Any]], object]


@dataclass
class Loop:
    record: RunRecord
    scorer: Scorer
    progress: Progress
    inputs: Mapping[str, str]
    """Digests of the user's code and files."""
    validation: Sequence[int] = ()
    """Tasks of the training split that the trainer leaves alone."""
    callbacks: Sequence[Callback] = ()
    is_alone: bool = False
    """Only such a run gives up or falls back. One in a comparison must show what happened."""

    def __post_init__(self) -> None:
        self._state, self._trainer = self.record.state, self.record.trainer
        self._config, self._was_stopped = self._trainer.config, False

    def run(self, export: bool = True) -> dict[str, Any]:
        record, scorer, state, trainer = self.record, self.scorer, self._state, self._trainer
        record.rewind_logs()
        scorer.rescore_if_changed(self.inputs)
        start = {"phase": "held_out", "step": 0, "total_tokens": 0}
        with record.tracked([start | state.scores["warmup"]] if "warmup" in state.scores else []):
            if not state.warmup_steps:
                scorer.score("base")
            self._warm_up()
            scorer.score("warmup", same_weights_as=None if state.warmup_steps else "base")
            self._train()
            scorer.score("final", same_weights_as=self._choose_the_weights())
            record.track(scorer.as_metrics(state.scores["final"]))
        # After the last checkpoint, so that a run which is given more steps takes them back.
        record.log_episodes(trainer.unlogged)
        weights = {each.folder: (each.policy, each.weights()) for each in trainer.states if export}
        return record.ranks.once(partial(self._write_results, weights))

    def adopt_score(self, stage: str, score: Scores, solved: list[bool | None]) -> None:
        """For a score that was measured elsewhere, on the same weights."""
        self.scorer.adopt(stage, score, solved)

    def _rl_step(self, trainer: RLTrainer) -> tuple[Metrics, list[Episode]]:
        started = perf_counter()
        batch = trainer.collect(self._state.steps)
        self._inspect(batch.episodes)
        collected = perf_counter()
        credited = trainer.give_credit(batch)
        metrics = trainer.update(batch, credited)
        timing = {
            "rollout_seconds": collected - started,
            "update_seconds": perf_counter() - collected,
        }
        self.record.log_episodes(trainer.take_credited())
        return step_metrics(batch.episodes, batch.by_role, metrics) | timing, batch.episodes

    def _warm_up(self) -> None:
        state, steps = self._state, self._trainer.warmup_steps
        if state.warmup_steps >= steps:
            return
        with self.progress.bar("warm-up", steps, state.warmup_steps) as advance:
            while state.warmup_steps < steps:
                started = perf_counter()
                with state.timing("warmup"):
                    metrics = self._trainer.warm_up(state.warmup_steps)
                state.warmup_steps += 1
                self._log_step("warmup", state.warmup_steps, metrics, started)
                self.record.save_if_due(is_last=state.warmup_steps == steps)
                advance()

    def _train(self) -> None:
        state, config, trainer = self._state, self._config, self._trainer
        for each in () if state.steps else trainer.states:
            each.end_the_warmup()
        if self._finished:
            return
        # A finished run that is given more steps keeps its model/ until the new one is whole.
        for of_the_end in (state.scores, state.solved):
            of_the_end.pop("final", None)
        state.chosen_steps = state.fallback = None
        stall = Stall() if self.is_alone and not state.steps else None
        collapse = Collapse(state.scores["warmup"].get("tool_use", 0.0))
        for _, earlier in self.record.run.read_log(METRICS):
            collapse.warnings(earlier)
        by_tokens = trainer.steps is None
        total = (config.token_budget if by_tokens else trainer.steps) or 0
        with self.progress.bar(
            config.trainer, total, state.tokens if by_tokens else state.steps
        ) as advance:
            while not self._finished:
                self.scorer.score_midway_if_due()
                if config.validate_every and state.steps % config.validate_every == 0:
                    self.record.save_if_best(
                        selection.validate(self.record, self.scorer, self.validation)
                    )
                metrics, tokens, episodes = self._step(collapse)
                if episodes and not self._finished:
                    if state.steps == 1:
                        self._forecast(episodes, total / max(1, tokens if by_tokens else 1))
                    if stall and stall.is_certain(episodes, metrics):
                        self._give_up(stall)
                self.record.save_if_due(is_last=self._finished)
                advance(tokens if by_tokens else 1)

    def _step(self, collapse: Collapse) -> tuple[Metrics, int, list[Episode]]:
        """With its metrics and episodes come the tokens that it sampled, or imitated."""
        started, state, trainer = perf_counter(), self._state, self._trainer
        rate, episodes = self._schedule_the_rate(), list[Episode]()
        with state.timing("train"):
            if isinstance(trainer, RLTrainer):
                metrics, episodes = self._rl_step(trainer)
                tokens = sum(episode.sampled_tokens for episode in episodes)
            else:
                metrics, tokens = trainer.imitate(state.steps)
        if self._config.token_budget and episodes and not tokens:
            raise UsageError(
                "no token was sampled, so token_budget is out of reach; see the token limits"
            )
        state.steps, state.tokens = state.steps + 1, state.tokens + tokens
        state.judging += judge_usage(episodes)
        state.imitated_groups += int(metrics.get("imitated_groups") or 0)
        state.imitated_tokens += int(metrics.get("imitated_tokens") or 0)
        for each in trainer.states if self._config.average_weights else ():
            each.average.add(state.steps)
        metrics = rate | metrics | {"total_tokens": state.tokens}
        logged = self._log_step("train", state.steps, metrics, started, episodes)
        for warning in collapse.warnings(logged):
            COLLAPSE_LOG.warning("Warning: %s.", warning)
            state.warnings.append(f"At {warning}.")
        if self.callbacks:
            self._was_stopped = self.record.ranks.once(partial(self._call_back, logged))
        return metrics, tokens, episodes

    @property
    def _finished(self) -> bool:
        limits = (
            (self._trainer.steps, self._state.steps),
            (self._config.token_budget, self._state.tokens),
        )
        reached = (limit is not None and used >= limit for limit, used in limits)
        return self._was_stopped or any(reached)

    def _schedule_the_rate(self) -> Metrics:
        """It returns the rate as a metric, unless that never changes."""
        config, state, states = self._config, self._state, self._trainer.states
        factor = config.learning_rate_factor(state.steps, self._trainer.steps, state.tokens)
        for each in states:
            each.algorithm.learning_rate_factor = factor
        is_constant = config.lr_scheduler_type == "constant" and not config.lr_warmup_steps
        return {} if is_constant else {"learning_rate": states[0].algorithm.learning_rate}

    def _inspect(self, batch: list[Episode]) -> None:
        """A batch measures the weights that sampled it, which the update is about to change."""
        state = self._state
        state.faults = faults.added(state.faults, faults.faults_in(batch))
        self.scorer.note_cut_off_turns(batch)
        try:
            watch_tools(state.tools, batch)
        except BrokenTool:  # a resumed run must not replay the batch's journals
            self.record.delete_journals(is_needed=lambda name: not name.startswith("step-"))
            raise
        if (success := training_success(leading(batch))) is not None:
            state.recent_success = [*state.recent_success, success][-RECENT_STEPS:]
            if not self.validation:
                # The mean alone may still rise in the step that collapses.
                self.record.save_if_best(min(fmean(state.recent_success), state.recent_success[-1]))

    def _log_step(
        self,
        phase: str,
        step: int,
        metrics: Metrics,
        started: float,
        episodes: Sequence[Episode] = (),
    ) -> dict[str, Any]:
        line = {"phase": phase, "step": step, **metrics, "seconds": perf_counter() - started}
        self.record.log(line)
        self.progress.step(line, episodes)
        return line

    def _call_back(self, metrics: dict[str, Any]) -> bool:
        """Whether one of them said False, as NumPy may have spelled it."""
        answers = [callback(dict(metrics)) for callback in self.callbacks]
        return any(isinstance(answer, bool | np.bool_) and not answer for answer in answers)

    def _forecast(self, first_batch: list[Episode], steps: float) -> None:
        state = self._state
        # The last weights are scored, and compared with the first.
        scorings = 1 + 2 * selection.ROUND / max(selection.ROUND, self._config.eval_episodes)
        scoring = state.seconds.get("scoring", 0) / (2 if state.warmup_steps else 1)
        left = (steps - 1) * state.seconds["train"] + scorings * scoring
        self.progress.tell(forecast(first_batch, left, peak_mb(self._trainer.policy.device)))

    def _give_up(self, stall: Stall) -> None:
        if not stall.all_are_solved:
            self.record.save()
            raise UsageError(
                f"{stall.explained(self._config)}\nTo train on all the same, use --resume."
            )
        self._was_stopped = True
        self._state.warnings.append(
            f"Training stopped after step {self._state.steps}, because the model solves every "
            "task already. Give it harder ones."
        )

    def _choose_the_weights(self) -> str | None:
        """It loads those for `model/`, and returns the stage that has scored them, if one has."""
        state = self._state
        for each in self._trainer.states:
            each.average.apply()  # the last checkpoint keeps the weights to go on from
        selection.take_the_best_on_validation(self.record, self.scorer, self.validation)
        if self.is_alone and "final" not in state.scores:
            state.fallback = selection.find_fallback(self.record, self.scorer)
        if not state.fallback:
            return None if state.steps and state.chosen_steps != 0 else "warmup"
        self.record.load_weights(name := state.fallback.weights)
        return None if name == "best" else name

    def _write_results(
        self, weights: dict[str, tuple[Policy, dict[str, Tensor]]]
    ) -> dict[str, Any]:
        state, record, run = self._state, self.record, self.record.run
        draw_curve(run, state)
        if weights:
            folders = run.path / MODEL, run.path / ADAPTER
            write_models(weights, run, *folders, state.scores, selection.in_words(state))
        unreliable = [
            warning
            for stage, score in state.scores.items()
            for warning in faults.warning_about(f"The {stage} score", score)
        ]
        chosen = {} if state.chosen_steps is None else {"chosen_step": state.chosen_steps}
        result = {
            "trainer": self._config.trainer,
            "out": str(run.path),
            "steps": state.steps,
            "tokens": state.tokens,
            "imitated": {"groups": state.imitated_groups, "tokens": state.imitated_tokens},
            "scores": state.scores,
            "gain": paired_gain(state.solved["warmup"], state.solved["final"]),
            "faults": state.faults,
            "misleading": any(map(faults.is_misleading, state.scores.values())),
            "warnings": [
                *unreliable,
                *record.warnings,
                *selection.warning_about_fallback(record),
                *faults.warning_about_training(state.faults),
                *selection.warning_about_decline(record),
            ],
            "best_checkpoint": str(record.checkpoint_of("best")) if state.best else None,
            **({"fallback": state.fallback.model_dump()} if state.fallback else chosen),
            "seconds": state.seconds,
            "peak_memory_mb": state.peak_memory_mb,
            **state.judging.figures(),
        }
        write_atomically(run.path / RESULT, to_json(result, indent=2))
        return result
