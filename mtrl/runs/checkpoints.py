"""Checkpoints: folders that appear whole, and that hold no pickles."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

from pydantic import BaseModel

from mtrl.config.commands import ModelConfig
from mtrl.errors import UsageError, warn_once
from mtrl.files.atomic import atomic_folder, remove_folder, write_atomically
from mtrl.runs.folder import CHECKPOINTS, MODEL, RunFolder, read_as, to_json
from mtrl.runs.migrations import unmarked_best
from mtrl.types import Usage

WEIGHTS, OPTIMIZER, STATE = "weights.safetensors", "optimizer.safetensors", "state.json"
AVERAGE, REFERENCE = "average.safetensors", "reference.safetensors"
CRITIC, CRITIC_OPTIMIZER = "critic.safetensors", "critic-optimizer.safetensors"
SEGMENTS, POOL = "segments.safetensors", "partner-pool.safetensors"
ATTEMPTS, TRUST_REGION = "attempts.safetensors", "trust-region.safetensors"
IMITATION_OPTIMIZER = "imitation-optimizer.safetensors"
OPEN_EPISODES = "open-episodes.jsonl"
_KEEP_LATEST = 2
_FOLDERS_UP = 4  # as in RUN/checkpoints/STEP/ROLE


class Best(BaseModel):
    steps: int
    score: float
    """Its success on the validation tasks; without those, in the last few training batches."""


class Fallback(BaseModel):
    """Earlier weights that `model/` holds, because those of the end were clearly worse."""

    weights: Literal["base", "warmup", "best"]
    tasks: int
    solved: int
    solved_at_the_end: int


class ToolRecord(BaseModel):
    returned: int = 0
    raised: int = 0
    streak: int = 0
    """The exceptions since the last batch in which it returned. They are not among `raised`."""


class RunState(BaseModel):
    """How far a run has come. Random streams derive from step numbers, so none is stored."""

    warmup_steps: int = 0
    steps: int = 0
    tokens: int = 0
    """The tokens sampled so far, which count against `token_budget`."""
    imitated_groups: int = 0
    imitated_tokens: int = 0
    """Those of the demonstrations that failed groups got."""
    scored_at: int = 0
    """`tokens` at the last scoring between steps."""
    scores: dict[str, dict[str, Any]] = {}
    solved: dict[str, list[bool | None]] = {}
    """For each scoring, whether each held-out task was solved; None if its episode failed."""
    recent_success: list[float] = []
    best: Best | None = None
    chosen_steps: int | None = None
    """With validation, at the end: the steps that the weights in `model/` have had."""
    fallback: Fallback | None = None
    warnings: list[str] = []
    """Those of the first start and of every resume."""
    inputs: dict[str, str] = {}
    """Digests of the code and files that `scores` were taken with."""
    tools: dict[str, ToolRecord] = {}
    faults: dict[str, list[dict[str, Any]]] = {}
    """The commonest causes of each kind of fault in the training episodes."""
    seconds: dict[str, float] = {}
    judging: Usage = Usage()
    peak_memory_mb: float = 0.0
    log_sizes: dict[str, int] = {}

    @property
    def steps_of_the_model(self) -> int:
        """Those that the weights in `model/`, and so the final score, have had."""
        if self.fallback:
            return self.best.steps if self.fallback.weights == "best" and self.best else 0
        return self.steps if self.chosen_steps is None else self.chosen_steps

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + perf_counter() - started


def read_state(checkpoint: Path) -> RunState:
    if not (path := checkpoint / STATE).exists():
        raise UsageError(f"{path} is missing; remove that checkpoint's folder")
    return read_as(RunState, path)


class Checkpoints:
    def __init__(self, run: RunFolder):
        self._run, self._folder = run, run.path / CHECKPOINTS

    def latest(self) -> Path | None:
        return next(reversed(self.all()), None)

    def latest_state(self) -> RunState:
        """Before the first checkpoint, one with no steps and no scores."""
        return read_state(latest) if (latest := self.latest()) else RunState()

    def save(self, state: RunState, write_files: Callable[[Path], None]) -> None:
        state.log_sizes = self._run.log_sizes()
        name = f"step-{state.steps:06}" if state.steps else f"warmup-{state.warmup_steps:06}"
        if (self._folder / name).exists():  # the same weights: only scores can be new
            write_atomically(self._folder / name / STATE, to_json(state.model_dump()))
        else:
            _write(self._folder / name, state, write_files)
        self._prune(state)

    def save_best(self, state: RunState, write_weights: Callable[[Path], None]) -> None:
        """The best checkpoint has no optimiser, so it can be scored but not resumed from."""
        _write(self.best(state), state, write_weights)
        self._prune(state)

    def best(self, state: RunState) -> Path:
        steps = state.best.steps if state.best else 0
        return self._folder / f"best-{steps:06}" if steps else self.warmed_up(state)

    def warmed_up(self, state: RunState) -> Path:
        return self._folder / f"warmup-{state.warmup_steps:06}"

    @property
    def base(self) -> Path:
        """The weights that the run began with."""
        return self._folder / f"warmup-{0:06}"

    def named(self, name: str) -> Path:
        """The checkpoint that is called best, last or warmup, or that of a step."""
        if not (latest := self.latest()):
            raise UsageError(f"the run {self._run.path} has no checkpoint yet")
        state = read_state(latest)
        paths = (*self._folder.glob("best-[0-9]*"), *self.all())
        by_step = {read_state(path).steps: path for path in paths}
        kept = {str(step): by_step[step] for step in sorted(by_step)}
        best = self.best(state) if state.best else self._unmarked_best() or latest
        if state.chosen_steps == state.steps:  # validation chose the last weights
            best = latest
        kept |= {"best": best, "last": latest, "warmup": self.warmed_up(state)}
        if name not in kept:
            raise UsageError(
                f"{self._run.path} has kept no checkpoint {name}, only {', '.join(kept)}"
            )
        return kept[name]

    def all(self) -> list[Path]:
        return [
            path
            for phase in ("warmup", "step")
            for path in sorted(self._folder.glob(f"{phase}-[0-9]*"), key=_natural)
        ]

    def _prune(self, state: RunState) -> None:
        """A resumed run goes on from the latest checkpoint, so the best that it names stays too."""
        every = self.all()
        bests = self.best(state), self.best(self.latest_state()), self._unmarked_best()
        keep = {*every[-_KEEP_LATEST:], self.base, self.warmed_up(state), *bests}
        for path in (*every, *self._folder.glob("best-[0-9]*")):
            if path not in keep:
                remove_folder(path)

    def _unmarked_best(self) -> Path | None:
        states = {path: read_state(path) for path in self.all()}
        return unmarked_best({p: s.recent_success for p, s in states.items() if not s.best})


def _write(folder: Path, state: RunState, write_files: Callable[[Path], None]) -> None:
    with atomic_folder(folder) as draft:
        write_files(draft)
        (draft / STATE).write_bytes(to_json(state.model_dump()))


def run_of(model: object) -> RunFolder | None:
    """The run that a model is, or that holds it."""
    path = Path(str(model)).expanduser()
    folders = [path.resolve(), *path.resolve().parents][:_FOLDERS_UP] if path.is_dir() else []
    return next((run for run in map(RunFolder, folders) if run.is_run), None)


def needs_own_models(config: ModelConfig, roles: Iterable[str]) -> bool:
    """Whether the roles start from different weights."""
    return len({folders_of(config.models.get(role, config.model), role)[1] for role in roles}) > 1


def folders_of(model: str, role: str) -> tuple[Path, Path]:
    """A model's folder, and the role's own: a game's later roles have one within it.

    A finished run gives its `model/`, and an unfinished one its latest checkpoint.
    """
    path = Path(model).expanduser()
    if (run := RunFolder(path)).is_run:
        latest = Checkpoints(run).latest()
        found = path / MODEL if (path / MODEL).is_dir() else latest
        if found is None:
            raise UsageError(f"the run {path} has no checkpoint yet")
        if found.name == MODEL and latest and "final" not in read_state(latest).scores:
            warn_once(f"Warning: {path} was given more steps, and its model/ is from before those.")
        path = found
    return path, path / role if (path / role).is_dir() else path


def _natural(path: Path) -> tuple[int, str]:
    return len(path.name), path.name
