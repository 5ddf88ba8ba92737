"""The commands. Those that need torch import it when they run."""

import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from json import dumps, loads
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter, validators

from mtrl import launcher, registry
from mtrl.auditing.accuracy import measure_judge
from mtrl.auditing.api import audit
from mtrl.auditing.config import AuditConfig, JudgeConfig
from mtrl.background import in_background
from mtrl.cli import audit_display, display
from mtrl.cli.play import play_episode
from mtrl.cli.watch import TerminalProgress
from mtrl.comparison.config import CompareConfig, CrossplayConfig
from mtrl.comparison.config import settle as settle_comparison
from mtrl.config import EnvConfig, EvalConfig, TrainConfig, merge_keys
from mtrl.contributing.contract import check
from mtrl.contributing.scaffold import write_into_the_repository, write_package
from mtrl.errors import UsageError
from mtrl.progress import Progress
from mtrl.runs.export import export_chats
from mtrl.runs.folder import read_config
from mtrl.runs.launch import settle
from mtrl.trainers.catalog import entry_of, trainers
from mtrl.view.page import write_page
from mtrl.view.server import serving
from mtrl.view.viewer import Viewer

app = App(
    name="mtrl",
    help="Train language-model agents over many turns, with credit for each turn.",
    version=lambda: version("mtrl-gym"),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)

Flags = Parameter(name="*")
Json = Annotated[bool, Parameter(negative=(), help="Print the result as JSON.")]
Switch = Annotated[bool, Parameter(negative=())]
Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]
ConfigFile = Annotated[Path | None, Parameter(help="A YAML file of these keys. Flags win over it.")]


@app.command(name="list")
def list_(*, json: Json = False) -> None:
    """List the environments and trainers."""
    listing = {
        "environments": {name: bundle.description for name, bundle in registry.BUNDLES.items()},
        "trainers": {name: entry.description for name, entry in trainers().items()},
    }
    (display.show_json if json else display.show_listing)(listing)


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
    keys = _keys(env, config, flags)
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
    keys = _keys(env, config, flags)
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
    keys = _keys(env, config, flags)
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
    config = CrossplayConfig.parse(_keys(env, None, flags), "crossplay")
    from mtrl.comparison.crossplay import run_crossplay

    result = run_crossplay(env, config, Progress())
    (display.show_json if json else display.show_crossplay)(result)


@app.command(name="audit")
def audit_(
    target: str, /, *, json: Json = False, flags: Annotated[AuditConfig | None, Flags] = None
) -> None:
    """Play cheats against a rubric, and exit with 1 if one pays; or look for cheating in a run.

    Args:
        target: An environment's name, or a run's folder.
    """
    result = audit(target, **_given(flags))
    show = audit_display.show_run_audit if "run" in result else audit_display.show_rubric_audit
    (display.show_json if json else show)(result)
    if not result.get("passed", True):
        raise SystemExit(1)


@app.command(name="check")
def check_(
    env: str, /, *, json: Json = False, flags: Annotated[AuditConfig | None, Flags] = None
) -> None:
    """Test an environment against the contract, and exit with 1 if it fails.

    Args:
        env: An environment's name.
    """
    result = check(env, **_given(flags))
    (display.show_json if json else audit_display.show_checks)(result)
    if not result["passed"]:
        raise SystemExit(1)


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


@app.command
def export(
    run: Path, /, *, out: Path, phase: str | None = None, solved: Switch = False, json: Json = False
) -> None:
    """Write episodes as chat JSON Lines.

    Args:
        run: The folder of a run or an evaluation.
        out: The new file.
        phase: By default those of training; else base, warmup or final.
        solved: Only the successes.
    """
    count = export_chats(run.expanduser(), out.expanduser(), phase, solved)
    if json:
        display.show_json({"out": str(out), "episodes": count})
    else:
        print(f"Wrote {count:,} episodes to {out}.")


@app.command
def view(*runs: Path, out: Path | None = None, port: Port = 0, browser: bool = True) -> None:
    """Read runs in the browser, as they go on.

    Args:
        runs: Folders of runs, evaluations or comparisons.
        out: Write one self-contained HTML file instead.
        port: On 127.0.0.1; by default a free one.
        browser: Open the page.
    """
    viewer = Viewer([run.expanduser() for run in runs])
    if out:
        write_page(viewer, out.expanduser())
        print(f"Wrote {out}.")
        return
    with serving(viewer, port) as (server, url):
        print(f"{url}  (Ctrl-C stops)", flush=True)
        if browser:
            in_background(webbrowser.open, url)
        server.serve_forever()


@app.command
def judge(
    env: str, /, *, json: Json = False, flags: Annotated[JudgeConfig | None, Flags] = None
) -> None:
    """Measure a rubric's judge against labels, or against a verifiable reward.

    Args:
        env: An environment's name.
    """
    result = measure_judge(env, JudgeConfig.parse(_given(flags), "judge"))
    (display.show_json if json else audit_display.show_accuracy)(result)


@app.command
def play(
    env: str,
    /,
    *,
    task: int | None = None,
    json: Json = False,
    flags: Annotated[EnvConfig | None, Flags] = None,
) -> None:
    """Be the agent for one episode.

    Args:
        env: An environment's name.
        task: The task's number; by default the seed picks one.
    """
    config = EnvConfig.parse(_given(flags), "play")
    with registry.make(env, **config.env_options()) as made:
        result = play_episode(made, config.seed, task, to_stderr=json)
    if json:
        display.show_json(result)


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


def _keys(env: str, file: Path | None, flags: EnvConfig | None) -> dict[str, Any]:
    registry.require(env)
    keys = read_config(file) if file else {}
    if (named := keys.pop("env", env)) != env:
        raise UsageError(f"{file} is a config for {named}, not {env}")
    return merge_keys(keys, _given(flags))


def _given(flags: EnvConfig | None) -> dict[str, Any]:
    """The flags that were typed, with options spelled as they would be in YAML."""
    keys = flags.model_dump(exclude_unset=True) if flags else {}
    if options := keys.get("options"):
        keys["options"] = _typed(options)
    return keys


def _typed(value: Any) -> Any:
    """A number or a boolean where that loses nothing: 3.10 stays text."""
    if isinstance(value, dict):
        return {name.replace("-", "_"): _typed(inner) for name, inner in value.items()}
    with suppress(TypeError, ValueError):
        if dumps(parsed := loads(value)) == value:
            return parsed
    return value
