"""The command, the flags that its subcommands share, and how they become keys."""

from contextlib import suppress
from importlib.metadata import version
from json import dumps, loads
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter, validators

from mtrl import registry
from mtrl.config import EnvConfig, merge_keys
from mtrl.errors import UsageError
from mtrl.runs.folder import read_config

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


def keys_of(env: str, file: Path | None, flags: EnvConfig | None) -> dict[str, Any]:
    registry.require(env)
    keys = read_config(file) if file else {}
    if (named := keys.pop("env", env)) != env:
        raise UsageError(f"{file} is a config for {named}, not {env}")
    return merge_keys(keys, given(flags))


def given(flags: EnvConfig | None) -> dict[str, Any]:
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
