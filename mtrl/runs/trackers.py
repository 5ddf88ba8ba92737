"""Copies of a run's metrics for TensorBoard and Weights & Biases. `metrics.jsonl` is the record."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any
from uuid import uuid4

from mtrl.config.base import require_extra
from mtrl.errors import UsageError
from mtrl.files.atomic import remove_folder, write_atomically
from mtrl.runs.folder import METRICS, RunFolder

_Metrics = Mapping[str, Any]
Track = Callable[[_Metrics], None]
_TENSORBOARD, _WANDB_ID = "tensorboard", "wandb-id.txt"


def check_tracker(name: str | None) -> None:
    if name:
        require_extra(name, f"log_to {name}")


@contextmanager
def tracking(run: RunFolder, name: str | None, earlier: Sequence[_Metrics]) -> Iterator[Track]:
    """Yield a function that takes a record. `earlier` are past ones that the log does not hold."""
    if name is None:
        yield lambda record: None
    else:
        with _tensorboard(run, earlier) if name == "tensorboard" else _wandb(run) as track:
            yield track


@contextmanager
def _tensorboard(run: RunFolder, earlier: Sequence[_Metrics]) -> Iterator[Track]:
    from tensorboard.summary import Writer

    def track(record: _Metrics) -> None:
        for name, value in _scalars(record).items():
            writer.add_scalar(name, value, record["step"])
        writer.flush()

    # Written anew, so that steps taken again after a checkpoint do not show twice.
    remove_folder(run.path / _TENSORBOARD)
    with closing(Writer(str(run.path / _TENSORBOARD))) as writer:
        for record in chain(earlier, (record for _, record in run.read_log(METRICS))):
            track(record)
        yield track


@contextmanager
def _wandb(run: RunFolder) -> Iterator[Track]:
    import wandb

    id_file = run.path / _WANDB_ID
    if not id_file.exists():
        write_atomically(id_file, uuid4().hex.encode())
    try:
        remote = wandb.init(
            id=id_file.read_text().strip(),
            resume="allow",
            name=run.path.name,
            dir=run.path,
            config=run.read_config(),
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UsageError(f"log_to wandb: {error}") from error
    with remote:
        for phase in ("warmup", "train", "held_out", "validation"):
            remote.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
        yield lambda record: remote.log(
            {**_scalars(record), f"{record['phase']}/step": record["step"]}
        )


def _scalars(record: _Metrics) -> dict[str, float]:
    members = record.get("by_env", {}).items()
    flat = {**record, **{f"{env}/{name}": v for env, score in members for name, v in score.items()}}
    numbers = {name: value for name, value in flat.items() if isinstance(value, int | float)}
    return {f"{record['phase']}/{name}": v for name, v in numbers.items() if name != "step"}
