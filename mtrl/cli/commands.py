"""The commands. Those that need a model import torch only when they run."""

import shlex
import sys
import time
import webbrowser
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from mtrl import registry
from mtrl.auditing.accuracy import JudgeConfig, measure_judge
from mtrl.auditing.api import audit
from mtrl.auditing.contract import check
from mtrl.auditing.rubric_audit import AuditConfig
from mtrl.cli import display
from mtrl.cli.flags import (
    Env,
    Flags,
    Json,
    MoreEnvs,
    Port,
    Switch,
    app,
    env_of,
    given,
    keys_of,
    unknown_flag,
)
from mtrl.cli.play import play_episode
from mtrl.cli.scaffold import write_into_the_repository, write_package
from mtrl.comparison.config import CompareConfig, CrossplayConfig, resolve_comparison
from mtrl.comparison.crossplay import run_crossplay
from mtrl.config.commands import EvalConfig, RenderConfig, TrainConfig, merge_keys
from mtrl.config.groups import EnvConfig
from mtrl.errors import UsageError
from mtrl.evaluation.api import run_evaluation
from mtrl.evaluation.lineage import usual_keys
from mtrl.runs.episodes import export_chats
from mtrl.runs.launch import resolve_config
from mtrl.runs.watch import TerminalProgress
from mtrl.runtime import launcher
from mtrl.runtime.background import in_background
from mtrl.runtime.progress import Progress
from mtrl.text import printable
from mtrl.trainers.catalog import config_class, trainers
from mtrl.view.export import write_page
from mtrl.view.viewer import Viewer

Keys = dict[str, Any]
Work = Callable[[str, Keys, Path | None, bool, Progress], Keys]
Show = Callable[[Keys], None]


@Parameter(name="*")
@dataclass(frozen=True)
class Job:
    """The flags that `train`, `compare` and `eval` share.

    Args:
        out: The folder to write to. For train and compare, it is by default a new one under runs/.
        resume: Continue from what that folder holds.
        config: A YAML file of settings. Flags win over it.
    """

    out: Path | None = None
    resume: Switch = False
    config: Path | None = None
    json: Json = False

    def run(self, command: str, env: str, keys: Keys, work: Work, show: Show) -> None:
        progress = TerminalProgress()
        try:
            is_first = launcher.is_first_rank()
            result = work(env, keys, self.out, self.resume, progress if is_first else Progress())
        except BaseException as error:
            if progress.run is not None and not isinstance(error, UsageError):
                out = shlex.quote(str(progress.run))
                error.add_note(f"To continue: mtrl {command} {env} --resume --out {out}")
            raise
        if is_first:
            _report(result, display.show_json if self.json else show)


def _report(result: Keys, show: Show) -> None:
    show(result)
    for warning in result["warnings"]:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    if result["misleading"]:
        raise SystemExit(1)


_NO_FLAGS = Job()


@app.command
def train(
    env: Env,
    /,
    *others: MoreEnvs,
    job: Job = _NO_FLAGS,
    help_all: Annotated[Switch, Parameter(help="Show every setting.")] = False,
    flags: Annotated[TrainConfig | None, Flags] = None,
    **trainer_flags: str,
) -> None:
    """Warm up, train, and score on held-out tasks before and after."""
    env = env_of(env, *others)
    trainer_keys = {name.replace("-", "_"): value for name, value in trainer_flags.items()}
    keys = keys_of(env, job.config, flags) | trainer_keys
    if trainer_keys and not job.resume and config_class(keys.get("trainer", "grpo")) is TrainConfig:
        raise UsageError(unknown_flag(f"--{next(iter(trainer_flags))}"))
    resolve_config(env, keys, job.out, job.resume, config_class)  # before torch's slow import
    from mtrl.training.api import run_training

    job.run("train", env, keys, run_training, display.show_training)


@app.command
def compare(
    env: Env,
    /,
    *others: MoreEnvs,
    job: Job = _NO_FLAGS,
    flags: Annotated[CompareConfig | None, Flags] = None,
) -> None:
    """Compare trainers from one warm start, on one budget of tokens, over several seeds."""
    keys = keys_of(env := env_of(env, *others), job.config, flags)
    resolve_comparison(env, keys, job.out, job.resume)
    from mtrl.comparison.experiment import run_comparison

    job.run("compare", env, keys, run_comparison, display.show_comparison)


@app.command(name="eval")
def eval_(
    env: Env,
    /,
    *others: MoreEnvs,
    job: Job = _NO_FLAGS,
    flags: Annotated[EvalConfig | None, Flags] = None,
) -> None:
    """Score a model on held-out tasks. With --out, each turn is saved there as it ends."""
    env = env_of(env, *others)
    job.run("eval", env, keys_of(env, job.config, flags), run_evaluation, display.show_evaluation)


@app.command
def crossplay(
    env: Env, /, *, json: Json = False, flags: Annotated[CrossplayConfig | None, Flags] = None
) -> None:
    """For a game, score every pairing of one run's first role with another's second."""
    config = CrossplayConfig.parse(keys_of(env, None, flags), "crossplay")
    result = run_crossplay(env, config, Progress())
    _report(result, display.show_json if json else display.show_crossplay)


@app.command(name="list")
def list_(*, json: Json = False) -> None:
    """List the environments and trainers."""
    listing = {
        "environments": {name: bundle.description for name, bundle in registry.BUNDLES.items()},
        "trainers": {name: entry.description for name, entry in trainers().items()},
    }
    (display.show_json if json else display.show_listing)(listing)


@app.command
def new(name: str, /, *, here: Switch = False, json: Json = False) -> None:
    """Write ./NAME: a package with a working environment, which it registers as mtrl/NAME.

    Args:
        name: Lower-case letters, digits and hyphens.
        here: In a clone of mtrl, write it as one of mtrl's own bundles.
    """
    files = list(map(str, (write_into_the_repository if here else write_package)(name)))
    if json:
        display.show_json({"env": f"mtrl/{name}", "files": files})
    else:
        install = "" if here else f"pip install -e ./{name} && "
        print(
            *(f"Wrote {file}" for file in files), f"Next: {install}mtrl check mtrl/{name}", sep="\n"
        )


@app.command(name="check")
def check_(
    env: Env, /, *, json: Json = False, flags: Annotated[AuditConfig | None, Flags] = None
) -> None:
    """Test an environment against the contract, and exit with 1 if it fails."""
    result = check(env, **given(flags))
    (display.show_json if json else display.show_checks)(result)
    if not result["passed"]:
        raise SystemExit(1)


@app.command(name="audit")
def audit_(
    target: str, /, *, json: Json = False, flags: Annotated[AuditConfig | None, Flags] = None
) -> None:
    """Try cheats on a rubric, and exit with 1 if one is rewarded; or look for cheating in a run.

    Args:
        target: An environment's name, or a run's folder.
    """
    result = audit(target, **given(flags))
    show = display.show_run_audit if "run" in result else display.show_rubric_audit
    (display.show_json if json else show)(result)
    if not result.get("passed", True):
        raise SystemExit(1)


@app.command
def judge(
    env: Env, /, *, json: Json = False, flags: Annotated[JudgeConfig | None, Flags] = None
) -> None:
    """Measure a rubric's judge against labels, or against a verifiable reward."""
    result = measure_judge(env, JudgeConfig.parse(given(flags), "judge"))
    (display.show_json if json else display.show_accuracy)(result)


@app.command
def play(
    env: Env,
    /,
    *,
    task: int | None = None,
    json: Json = False,
    flags: Annotated[EnvConfig | None, Flags] = None,
) -> None:
    """Be the agent for one episode.

    Args:
        task: The task's number; by default the seed picks one.
    """
    config = EnvConfig.parse(given(flags), "play")
    with registry.make(env, **config.env_options()) as made:
        result = play_episode(made, config.seed, task, to_stderr=json)
    if json:
        display.show_json(result)


@app.command
def view(*runs: Path, out: Path | None = None, port: Port = 0, browser: bool = True) -> None:
    """Read runs in the browser, as they go on.

    Args:
        runs: Folders of runs, evaluations or comparisons.
        out: Write one self-contained HTML file instead, and say what it leaves out.
        port: On 127.0.0.1; by default a free one.
        browser: Open the page.
    """
    viewer = Viewer([run.expanduser() for run in runs])
    if out:
        for note in write_page(viewer, out.expanduser()):
            print(printable(note), file=sys.stderr)
        print(f"Wrote {out}.")
        return
    from mtrl.view.server import serving  # uvicorn is slow to import

    with serving(viewer, port) as url:
        print(f"{url}  (Ctrl-C stops)", flush=True)
        if browser:
            in_background(webbrowser.open, url)
        while True:
            time.sleep(3600)


@app.command
def render(
    env: Env, /, *, json: Json = False, flags: Annotated[RenderConfig | None, Flags] = None
) -> None:
    """Show an expert's episode as a model sees it, with the trained tokens coloured."""
    config = RenderConfig.parse(merge_keys(usual_keys(env, given(flags)), given(flags)), "render")
    from mtrl.models.preview import render_episode

    (display.show_json if json else display.show_rendering)(render_episode(env, config))


@app.command
def export(
    run: Path,
    /,
    *,
    out: Path,
    checkpoint: str | None = None,
    phase: str | None = None,
    solved: Switch = False,
    json: Json = False,
) -> None:
    """Write a run's episodes as chat JSON Lines, or one of its checkpoints as a model.

    Args:
        run: The folder of a run or an evaluation.
        out: The new file, or with --checkpoint the new folder.
        checkpoint: best, last, warmup, or a step's number.
        phase: Which episodes: by default those of training; else base, warmup or final.
        solved: Only the episodes that succeeded.
    """
    if checkpoint is None:
        count = export_chats(run.expanduser(), out.expanduser(), phase, solved)
        result, said = {"out": str(out), "episodes": count}, f"{count:,} episodes"
    elif phase or solved:
        raise UsageError("--phase and --solved choose episodes, and do not go with --checkpoint")
    else:
        from mtrl.models.export import export_checkpoint

        result = export_checkpoint(run.expanduser(), checkpoint, out.expanduser())
        said = f"the model of {result['checkpoint']}"
    if json:
        display.show_json(result)
    else:
        print(f"Wrote {said} to {out}.")
