"""The one training loop: score, warm up, score, train, score, export."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_folder, remove_folder, write_atomically
from mtrl.progress import Progress
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.checkpoints import AVERAGE, OPTIMIZER, WEIGHTS, Checkpoints, RunState, read_state
from mtrl.runs.curve import draw_curve
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, METRICS, MODEL, RESULT, RunFolder, to_json
from mtrl.trainers.averaging import WeightAverage
from mtrl.trainers.base import Trainer
from mtrl.trainers.evaluation import paired_gain, play_sample, scores_of
from mtrl.trainers.sft import Warmup

_RECENT_STEPS = 3
_COUNTERS = {"warmup": "warmup_steps", "train": "steps"}


class Loop:
    """Picks up from the folder's latest checkpoint, if it has one. Making it changes no file."""

    def __init__(self, run: RunFolder, trainer: Trainer, held_out: Rollouts, progress: Progress):
        self._run, self._trainer, self._held_out, self._progress = run, trainer, held_out, progress
        self._config, self._policy = trainer.config, trainer.policy
        self._warmup = Warmup(trainer.config, trainer.policy, trainer.rollouts, trainer.demos)
        if trainer.continues_warmup:
            self._warmup.learner = trainer.learner
        self._average = WeightAverage(self._policy.trainable)
        self._checkpoints = Checkpoints(run)
        self._last_save = perf_counter()
        self._state = RunState(tasks_digest=self._tasks_digest())
        if latest := self._checkpoints.latest():
            self._restore(latest)

    def run(self) -> dict[str, Any]:
        state = self._state
        self._run.rewind_logs(state.log_sizes)
        self._score("base", same_weights_as=None)
        self._train("warmup", self._warmup)
        self._score("warmup", same_weights_as=None if state.warmup_steps else "base")
        if not self._trainer.continues_warmup:
            self._warmup.learner.forget()
        self._train("train", self._trainer)
        self._average.apply()  # the last checkpoint keeps the weights to go on from
        self._score("final", same_weights_as=None if state.steps else "warmup")

        with atomic_folder(self._run.path / MODEL) as draft:
            self._policy.export(draft)
        result = {
            "trainer": self._config.trainer,
            "out": str(self._run.path),
            "steps": state.steps,
            "scores": state.scores,
            "gain": paired_gain(state.solved["warmup"], state.solved["final"]),
            "seconds": state.seconds,
        }
        write_atomically(self._run.path / RESULT, to_json(result, indent=2))
        return result

    def _train(self, phase: str, trainer: Trainer) -> None:
        state, counter = self._state, _COUNTERS[phase]
        done = getattr(state, counter)
        if done >= trainer.steps:
            return
        self._discard_final_results()
        title = "warm-up" if phase == "warmup" else self._config.trainer
        with self._progress.bar(title, trainer.steps, done) as advance:
            for step in range(done + 1, trainer.steps + 1):
                started = perf_counter()
                with self._timed(phase):
                    result = trainer.step(step - 1)
                if phase == "train" and self._config.average_weights:
                    self._average.add(step)
                seconds = perf_counter() - started
                metrics = {"phase": phase, "step": step, **result.metrics, "seconds": seconds}
                self._run.append(
                    EPISODES, (episode_record(e, phase, step) for e in result.episodes)
                )
                self._run.append(METRICS, [metrics])
                setattr(state, counter, step)
                if (success := result.metrics.get("success")) is not None:
                    state.recent_success = [*state.recent_success, success][-_RECENT_STEPS:]
                due = perf_counter() - self._last_save >= self._config.checkpoint_seconds
                if due or step == trainer.steps:
                    self._save()
                self._progress.step(metrics, result.episodes)
                advance()

    def _score(self, name: str, same_weights_as: str | None) -> None:
        state = self._state
        if name in state.scores:
            return
        if same_weights_as:
            state.scores[name] = state.scores[same_weights_as]
            state.solved[name] = state.solved[same_weights_as]
        else:
            config, count, title = self._config, self._config.eval_episodes, f"score {name}"
            with self._timed("scoring"):
                episodes = play_sample(
                    config, self._policy, self._held_out, count, 0, self._progress, title
                )
            self._run.append(EPISODES, (episode_record(e, name, None) for e in episodes))
            state.scores[name] = scores_of(episodes)
            state.solved[name] = [None if e.failure else e.success for e in episodes]
        self._save()

    def _discard_final_results(self) -> None:
        """A finished run that is given more steps is unfinished again."""
        self._state.scores.pop("final", None)
        self._state.solved.pop("final", None)
        (self._run.path / RESULT).unlink(missing_ok=True)
        remove_folder(self._run.path / MODEL)

    def _save(self) -> None:
        def write_tensors(folder: Path) -> None:
            self._policy.save_trainable(folder / WEIGHTS)
            self._phase_of(self._state).learner.save(folder / OPTIMIZER)
            self._average.save(folder / AVERAGE)

        self._checkpoints.save(self._state, write_tensors)
        draw_curve(self._run, self._state.scores)
        self._last_save = perf_counter()

    def _restore(self, checkpoint: Path) -> None:
        state = read_state(checkpoint)
        if state.tasks_digest != self._state.tasks_digest:
            raise UsageError(f"{self._run.path}: its tasks have changed since the run began")
        if state.steps > self._trainer.steps:
            raise UsageError(f"{self._run.path} has taken {state.steps} steps; ask for no fewer")
        self._policy.load_trainable(checkpoint / WEIGHTS)
        self._phase_of(state).learner.load(checkpoint / OPTIMIZER)
        if state.steps and self._config.average_weights:
            self._average.load(checkpoint / AVERAGE)
        self._state = state

    def _phase_of(self, state: RunState) -> Trainer:
        return self._trainer if state.steps else self._warmup

    def _tasks_digest(self) -> str:
        digest = hashlib.sha256()
        for task in (*self._trainer.rollouts.env.tasks, *self._held_out.env.tasks):
            digest.update(json.dumps([task.question, task.answers]).encode())
        return digest.hexdigest()

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started, seconds = perf_counter(), self._state.seconds
        yield
        seconds[phase] = seconds.get(phase, 0.0) + perf_counter() - started
