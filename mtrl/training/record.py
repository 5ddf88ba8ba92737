"""What a run keeps on disk as it goes: its state, its checkpoints and its logs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import torch
from torch import Tensor

from mtrl.errors import UsageError
from mtrl.models.loading import save_tensors
from mtrl.models.memory import peak_mb
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.checkpoints import OPEN_EPISODES, WEIGHTS, Best, Checkpoints, RunState, read_state
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, JOURNALS, METRICS, RunFolder
from mtrl.runs.migrations import require_the_same_tasks
from mtrl.runs.trackers import tracking
from mtrl.trainers.algorithms.base import Files
from mtrl.training.trainer import Trainer
from mtrl.types import Episode

WeightsName = Literal["base", "warmup", "best"]


class RunRecord:
    """It picks up from the latest checkpoint, if there is one. Making it changes no file.

    Every rank calls its methods, and the first one writes.
    """

    def __init__(
        self, run: RunFolder, trainer: Trainer, held_out: EnvPool, warnings: Sequence[str]
    ):
        """`warnings` is a list that grows with those given since the run was opened."""
        self.run, self.trainer, self.ranks = run, trainer, trainer.policy.ranks
        self.checkpoints, self._last_save = Checkpoints(run), perf_counter()
        self._warnings = warnings
        self.track: Callable[[dict[str, Any]], None] = lambda metrics: None
        latest = self.checkpoints.latest()
        if len(set(self.ranks.gather(latest and latest.name))) > 1:
            raise UsageError(f"{run.path}: the ranks must all see its last checkpoint")
        self.was_resumed = latest is not None
        state = self.state = read_state(latest) if latest else RunState()
        if trainer.steps is not None and state.steps > trainer.steps:
            raise UsageError(f"{run.path} has taken {state.steps} steps; ask for no fewer")
        if latest:
            require_the_same_tasks(latest, [*trainer.collector.envs.tasks, *held_out.tasks])
            trainer.load(latest, state.steps)
        if len(set(self.ranks.gather(state.model_dump_json()))) > 1:
            raise UsageError(f"{run.path}: the ranks must all see this folder, and the same tasks")

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.state.warnings, *self._warnings]))

    def rewind_logs(self) -> None:
        """Drop what was logged after the checkpoint, since those steps are taken again."""
        sizes = self.state.log_sizes
        self.run.rewind_logs(sizes)
        if self.ranks.once(lambda: any(sizes.values()) and self.run.log_sizes() != sizes):
            self.save()

    @contextmanager
    def tracked(self, earlier: list[dict[str, Any]]) -> Iterator[None]:
        log_to = None if self.run.read_only else self.trainer.config.log_to
        with tracking(self.run, log_to, earlier) as self.track:
            yield

    def log(self, metrics: dict[str, Any]) -> None:
        self.run.append(METRICS, [metrics])
        self.track(metrics)

    def log_episodes(self, played: Iterable[tuple[int, Episode]]) -> None:
        self.run.append(EPISODES, _records_of(played))

    def delete_journals(self, is_needed: Callable[[str], bool] = lambda name: False) -> None:
        """Every rank calls it, since each machine may have a folder of its own."""
        for journal in (self.run.path / JOURNALS).glob("*.jsonl"):
            if not is_needed(journal.name):
                journal.unlink(missing_ok=True)
        self.ranks.gather(None)  # no rank begins a journal while another is deleting

    def save_if_due(self, is_last: bool) -> None:
        seconds = self.trainer.config.checkpoint_seconds
        if is_last or self.ranks.once(lambda: perf_counter() - self._last_save >= seconds):
            self.save()

    def save(self) -> None:
        state, trainer = self.state, self.trainer
        files = trainer.state(state.steps)

        def write_files(folder: Path) -> None:
            _write(files, folder)
            if trainer.unlogged:
                RunFolder(folder).append(OPEN_EPISODES, _records_of(trainer.unlogged))

        state.warnings = self.ranks.gather(self.warnings)[0]
        peaks = self.ranks.gather(peak_mb(trainer.policy.device))
        state.peak_memory_mb = max(state.peak_memory_mb, *peaks)
        self.ranks.once(lambda: self.checkpoints.save(state, write_files))
        self.delete_journals(lambda name: trainer.collector.still_needs(name, state.steps))
        self._last_save = perf_counter()

    def save_if_best(self, score: float) -> None:
        """`score` is of the weights as they are now. They are saved at once, not by the clock."""
        state = self.state
        if state.best and score <= state.best.score:
            return
        state.best = Best(steps=state.steps, score=score)
        if state.steps:  # otherwise the warm-up's checkpoint has them
            files = {str(Path(s.folder, WEIGHTS)): s.weights() for s in self.trainer.states}
            self.ranks.once(lambda: self.checkpoints.save_best(state, partial(_write, files)))

    def load_weights(self, name: WeightsName) -> None:
        for state in self.trainer.states:
            state.load_weights(self.checkpoint_of(name))

    @contextmanager
    def with_weights(self, name: WeightsName) -> Iterator[None]:
        trainable = (w for state in self.trainer.states for w in state.policy.trainable.values())
        held: list[tuple[Tensor, Tensor]] = [(w, w.detach().clone()) for w in trainable]
        try:
            self.load_weights(name)
            yield
        finally:
            with torch.no_grad():
                for weights, before in held:
                    weights.copy_(before)

    def checkpoint_of(self, name: WeightsName) -> Path:
        paths = {"base": self.checkpoints.base, "warmup": self.checkpoints.warmed_up(self.state)}
        return paths.get(name) or self.checkpoints.best(self.state)


def _write(files: Files, folder: Path) -> None:
    for name, tensors in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        save_tensors(tensors, folder / name)


def _records_of(played: Iterable[tuple[int, Episode]]) -> Iterable[dict[str, Any]]:
    return (episode_record(episode, "train", step) for step, episode in played)
