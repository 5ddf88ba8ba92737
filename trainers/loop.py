"""The one training loop: score, warm up, score, train, score, export."""

import hashlib
import json
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor

from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_folder, remove_folder, write_atomically
from mtrl.models.memory import peak_mb
from mtrl.models.tensor_files import save_tensors
from mtrl.progress import Progress
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.checkpoints import Checkpoints, RunState, read_state
from mtrl.runs.collapse import COLLAPSE_LOG, Collapse
from mtrl.runs.curve import draw_curve
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, JOURNALS, METRICS, MODEL, RESULT, RunFolder, to_json
from mtrl.runs.trackers import tracking
from mtrl.trainers.base import Trainer
from mtrl.trainers.batch_metrics import judge_usage
from mtrl.trainers.evaluation import paired_gain
from mtrl.trainers.member import Member
from mtrl.trainers.scoring import Scoring

_RECENT_STEPS = 3


class Loop:
    """Picks up from the folder's latest checkpoint, if it has one. Making it changes no file."""

    def __init__(self, run: RunFolder, trainer: Trainer, held_out: Rollouts, progress: Progress):
        self._run, self._trainer, self._held_out, self._progress = run, trainer, held_out, progress
        self._config, self._policy = trainer.config, trainer.policy
        self._members = [Member(folder, own) for folder, own in trainer.members.items()]
        pairs = zip(self._members, trainer.members.values(), strict=True)
        self._warmups = [member.warmup for member, own in pairs if trainer.warms_up(own)]
        self._checkpoints = Checkpoints(run)
        self._last_save = perf_counter()
        self._state = RunState(tasks_digest=self._tasks_digest())
        if latest := self._checkpoints.latest():
            self._restore(latest)
        seen = set(self._policy.ranks.gather(self._state.model_dump_json()))
        if len(seen) > 1:
            raise UsageError(f"{run.path}: the ranks must all see this folder, and the same tasks")
        self.scoring = Scoring(run, self._state, trainer, held_out)

    def run(self, export: bool = True) -> dict[str, Any]:
        state = self._state
        self._run.rewind_logs(state.log_sizes)
        earlier = [self.scoring.record("warmup")] if "warmup" in state.scores else []
        log_to = None if self._run.read_only else self._config.log_to
        with tracking(self._run, log_to, earlier) as self._track:
            self._score("base", same_weights_as=None)
            self._warm_up()
            self._score("warmup", same_weights_as=None if state.warmup_steps else "base")
            for member in self._members:
                member.end_the_warmup()
            self._train()
            for member in self._members:
                member.average.apply()  # the last checkpoint keeps the weights to go on from
            self._score("final", same_weights_as=None if state.steps else "warmup")
            self._track(self.scoring.record("final"))

        policies = (member.policy for member in self._members if export)
        weights = [policy.placement.all_whole(policy.trainable) for policy in policies]
        return self._policy.ranks.once(partial(self._write_results, weights))

    def _write_results(self, weights: list[dict[str, Tensor]]) -> dict[str, Any]:
        state = self._state
        if weights:
            with atomic_folder(self._run.path / MODEL) as draft:
                for member, own in zip(self._members, weights, strict=True):
                    member.policy.export(own, draft / member.folder)
        result = {
            "trainer": self._config.trainer,
            "out": str(self._run.path),
            "steps": state.steps,
            "tokens": state.tokens,
            "scores": state.scores,
            "gain": paired_gain(state.solved["warmup"], state.solved["final"]),
            "seconds": state.seconds,
            "peak_memory_mb": state.peak_memory_mb,
            **state.judging.figures(),
        }
        write_atomically(self._run.path / RESULT, to_json(result, indent=2))
        return result

    def _warm_up(self) -> None:
        state, steps = self._state, self._warmups[0].steps
        if state.warmup_steps < steps:
            with self._progress.bar("warm-up", steps, state.warmup_steps) as advance:
                while state.warmup_steps < steps:
                    for another in self._warmups[1:]:
                        another.step(state.warmup_steps)
                    self._step("warmup", self._warmups[0], state.warmup_steps + 1)
                    state.warmup_steps += 1
                    self._save_if_due(is_last=state.warmup_steps == steps)
                    advance()

    def _train(self) -> None:
        state, config = self._state, self._config
        if self._finished:
            return
        self._discard_final_results()
        self._collapse = Collapse(state.scores["warmup"].get("tool_use", 0.0))
        for _, earlier in self._run.read_log(METRICS):
            self._collapse.warnings(earlier)
        by_tokens = self._trainer.steps is None
        total, done = (
            (config.token_budget, state.tokens) if by_tokens else (self._trainer.steps, state.steps)
        )
        with self._progress.bar(config.trainer, total or 0, done) as advance:
            while not self._finished:
                self.scoring.score_midway_if_due(self._log)
                tokens = self._step("train", self._trainer, state.steps + 1)
                state.steps, state.tokens = state.steps + 1, state.tokens + tokens
                for member in self._members if config.average_weights else ():
                    member.average.add(state.steps)
                self._save_if_due(is_last=self._finished)
                advance(tokens if by_tokens else 1)

    @property
    def _finished(self) -> bool:
        limits = (
            (self._trainer.steps, self._state.steps),
            (self._config.token_budget, self._state.tokens),
        )
        return any(limit is not None and used >= limit for limit, used in limits)

    def _step(self, phase: str, trainer: Trainer, step: int) -> int:
        """Take and log a step, and return the tokens that it spent."""
        started, state = perf_counter(), self._state
        with state.timing(phase):
            result = trainer.step(step - 1)
        if self._config.token_budget and not result.tokens and result.episodes:
            raise UsageError(
                "no token was sampled, so token_budget is out of reach; see the token limits"
            )
        metrics = {
            "phase": phase,
            "step": step,
            **result.metrics,
            "seconds": perf_counter() - started,
        }
        if phase == "train":
            metrics["total_tokens"] = state.tokens + result.tokens
            state.judging += judge_usage(result.episodes)
            for warning in self._collapse.warnings(metrics):
                COLLAPSE_LOG.warning("Warning: %s.", warning)
        self._run.append(EPISODES, (episode_record(e, phase, step) for e in result.episodes))
        self._log(metrics)
        if (success := result.metrics.get("success")) is not None:
            state.recent_success = [*state.recent_success, success][-_RECENT_STEPS:]
        self._progress.step(metrics, result.episodes)
        return result.tokens

    def _log(self, metrics: dict[str, Any]) -> None:
        self._run.append(METRICS, [metrics])
        self._track(metrics)

    def _score(self, stage: str, same_weights_as: str | None) -> None:
        if stage not in self._state.scores:
            self.scoring.score(stage, same_weights_as, self._progress)
            self._save()
            if stage == "warmup":
                self._track(self.scoring.record(stage))

    def _save_if_due(self, is_last: bool) -> None:
        def is_due() -> bool:
            return perf_counter() - self._last_save >= self._config.checkpoint_seconds

        if is_last or self._policy.ranks.once(is_due):
            self._save()

    def _discard_final_results(self) -> None:
        """A finished run that is given more steps is unfinished again."""
        self._state.scores.pop("final", None)
        self._state.solved.pop("final", None)
        if not self._run.read_only:
            (self._run.path / RESULT).unlink(missing_ok=True)
            remove_folder(self._run.path / MODEL)

    def _save(self) -> None:
        state, policy = self._state, self._policy
        files = {
            name: t for member in self._members for name, t in member.files(state.steps).items()
        }
        if state.steps and self._trainer not in self._trainer.members.values():
            files |= self._trainer.state()

        def write_tensors(folder: Path) -> None:
            for name, tensors in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                save_tensors(tensors, folder / name)

        def write() -> None:
            self._checkpoints.save(state, write_tensors)
            for journal in (self._run.path / JOURNALS).glob("*.jsonl"):
                if not self._trainer.arena.still_needs(journal.name, state.steps):
                    journal.unlink()
            draw_curve(self._run, state.scores)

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
        for member in self._members:
            member.load(checkpoint, state.steps)
        if state.steps and self._trainer not in self._trainer.members.values():
            self._trainer.load(checkpoint)
        self._state = state

    def _tasks_digest(self) -> str:
        digest = hashlib.sha256()
        for task in (*self._trainer.rollouts.env.tasks, *self._held_out.env.tasks):
            digest.update(json.dumps([task.question, task.answers]).encode())
        return digest.hexdigest()
