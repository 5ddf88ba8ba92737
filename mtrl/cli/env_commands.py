"""Commands about an environment and its rubric."""

from typing import Annotated

from mtrl import registry
from mtrl.auditing.accuracy import JudgeConfig, measure_judge
from mtrl.auditing.api import audit
from mtrl.auditing.rubric_audit import AuditConfig
from mtrl.cli import audit_display, display
from mtrl.cli.flags import Flags, Json, Switch, app, given
from mtrl.cli.play import play_episode
from mtrl.config import EnvConfig
from mtrl.contributing.contract import check
from mtrl.contributing.scaffold import write_into_the_repository, write_package
from mtrl.trainers.catalog import trainers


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
    env: str, /, *, json: Json = False, flags: Annotated[AuditConfig | None, Flags] = None
) -> None:
    """Test an environment against the contract, and exit with 1 if it fails.

    Args:
        env: An environment's name.
    """
    result = check(env, **given(flags))
    (display.show_json if json else audit_display.show_checks)(result)
    if not result["passed"]:
        raise SystemExit(1)


@app.command(name="audit")
def audit_(
    target: str, /, *, json: Json = False, flags: Annotated[AuditConfig | None, Flags] = None
) -> None:
    """Play cheats against a rubric, and exit with 1 if one pays; or look for cheating in a run.

    Args:
        target: An environment's name, or a run's folder.
    """
    result = audit(target, **given(flags))
    show = audit_display.show_run_audit if "run" in result else audit_display.show_rubric_audit
    (display.show_json if json else show)(result)
    if not result.get("passed", True):
        raise SystemExit(1)


@app.command
def judge(
    env: str, /, *, json: Json = False, flags: Annotated[JudgeConfig | None, Flags] = None
) -> None:
    """Measure a rubric's judge against labels, or against a verifiable reward.

    Args:
        env: An environment's name.
    """
    result = measure_judge(env, JudgeConfig.parse(given(flags), "judge"))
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
    config = EnvConfig.parse(given(flags), "play")
    with registry.make(env, **config.env_options()) as made:
        result = play_episode(made, config.seed, task, to_stderr=json)
    if json:
        display.show_json(result)
