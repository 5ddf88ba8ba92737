"""Commands that need a model. They import torch only when they run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from mtrl import launcher
from mtrl.cli import display
from mtrl.cli.flags import ConfigFile, Flags, Json, Switch, app, keys_of
from mtrl.cli.watch import TerminalProgress
from mtrl.comparison.config import CompareConfig, CrossplayConfig
from mtrl.comparison.config import settle as settle_comparison
from mtrl.config import EvalConfig, TrainConfig
from mtrl.errors import UsageError
from mtrl.progress import Progress
from mtrl.runs.launch import settle
from mtrl.trainers.catalog import entry_of


@app.command
def train(
    env: str,
    /,
    *,
    out: Path | None = None,
    resume: Switch = False,
    config: ConfigFile = None,
    json: Json = False,
    flags: Annotated[TrainConfig | None, Flags] = None,
) -> None:
    """Warm up, train, and score on held-out tasks before and after.

    Args:
        env: An environment's name.
        out: The run's folder; by default a new one under runs/.
        resume: Continue the run in that folder.
    """
    keys = keys_of(env, config, flags)
    _, settled = settle(env, keys, out, resume)  # a mistake shows before torch's slow import
    entry_of(settled.trainer)
    from mtrl.trainers.api import run_training

    with _resumable(f"train {env}") as progress:
        result = run_training(env, keys, out, resume, _on_the_first_rank(progress))
    if launcher.is_first_rank():
        (display.show_json if json else display.show_training)(result)


@app.command
def compare(
    env: str,
    /,
    *,
    out: Path | None = None,
    resume: Switch = False,
    config: ConfigFile = None,
    json: Json = False,
    flags: Annotated[CompareConfig | None, Flags] = None,
) -> None:
    """Compare trainers from one warm start, on one budget of tokens, over several seeds.

    Args:
        env: An environment's name.
        out: The comparison's folder; by default a new one under runs/.
        resume: Continue the comparison in that folder.
    """
    keys = keys_of(env, config, flags)
    settle_comparison(env, keys, out, resume)
    from mtrl.comparison.experiment import run_comparison

    with _resumable(f"compare {env}") as progress:
        result = run_comparison(env, keys, out, resume, progress)
    (display.show_json if json else display.show_comparison)(result)


@app.command(name="eval")
def eval_(
    env: str,
    /,
    *,
    out: Path | None = None,
    resume: Switch = False,
    config: ConfigFile = None,
    json: Json = False,
    flags: Annotated[EvalConfig | None, Flags] = None,
) -> None:
    """Score a model on held-out tasks.

    Args:
        env: An environment's name.
        out: A folder for the episodes, which are then journalled turn by turn.
        resume: Continue the evaluation in that folder.
    """
    keys = keys_of(env, config, flags)
    from mtrl.trainers.eval_run import run_evaluation

    with _resumable(f"eval {env}") as progress:
        result = run_evaluation(env, keys, out, resume, _on_the_first_rank(progress))
    if launcher.is_first_rank():
        (display.show_json if json else display.show_evaluation)(result)


@app.command
def crossplay(
    env: str, /, *, json: Json = False, flags: Annotated[CrossplayConfig | None, Flags] = None
) -> None:
    """Score each run's first role of a game with each run's second.

    Args:
        env: A game's name.
    """
    config = CrossplayConfig.parse(keys_of(env, None, flags), "crossplay")
    from mtrl.comparison.crossplay import run_crossplay

    result = run_crossplay(env, config, Progress())
    (display.show_json if json else display.show_crossplay)(result)


@contextmanager
def _resumable(command: str) -> Iterator[TerminalProgress]:
    progress = TerminalProgress()
    try:
        yield progress
    except BaseException as error:
        if progress.run is not None and not isinstance(error, UsageError):
            error.add_note(f"To continue: mtrl {command} --resume --out {progress.run}")
        raise


def _on_the_first_rank(progress: Progress) -> Progress:
    return progress if launcher.is_first_rank() else Progress()
