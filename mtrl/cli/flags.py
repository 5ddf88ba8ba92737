"""The command, the flags that its subcommands share, and how they become keys."""

from collections import defaultdict
from contextlib import suppress
from importlib.metadata import version
from json import dumps, loads
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter, validators
from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel
from rich.console import Console, ConsoleOptions

from mtrl import registry
from mtrl.config.base import by_group
from mtrl.config.commands import TrainConfig, merge_keys
from mtrl.config.groups import EnvConfig
from mtrl.errors import UsageError, unknown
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
Env = Annotated[str, Parameter(help="An environment's name, from mtrl list.")]
MoreEnvs = Annotated[
    str, Parameter(help="More environments, for a mixture. NAME=3 gives one a larger share.")
]
_COMMON = {
    "Model and data": ("model", "data", "lora_rank", "max_turn_tokens", "sampler"),
    "Training": ("trainer", "warmup", "steps", "learning_rate", "tasks_per_step", "group_size"),
    "The run": ("out", "resume", "config", "json", "seed", "help_all"),
}


def env_of(*words: str) -> str:
    if len(words) == 1 and "=" not in words[0]:
        return words[0]
    shares = {name: share or 1 for name, _, share in (word.partition("=") for word in words)}
    if len(shares) < len(words):
        raise UsageError("the mixture names an environment twice; give it a share, as in NAME=2")
    return registry.mixture_name(shares)


def keys_of(env: str, file: Path | None, flags: EnvConfig | None) -> dict[str, Any]:
    registry.require(env)
    keys = read_config(file) if file else {}
    if (named := keys.pop("env", env)) != env:
        raise UsageError(f"{file} is a config for {named}, not {env}")
    return merge_keys(keys, given(flags))


def given(flags: EnvConfig | None) -> dict[str, Any]:
    """The flags that were typed, with options spelled as they would be in YAML."""
    keys = flags.model_dump(exclude_unset=True) if flags else {}
    for name in keys.keys() & {"options", "chat_template_kwargs"}:
        keys[name] = _typed(keys[name])
    return keys


def _typed(value: Any) -> Any:
    """A number or a boolean where that loses nothing: 3.10 stays text."""
    if isinstance(value, dict):
        return {name.replace("-", "_"): _typed(inner) for name, inner in value.items()}
    with suppress(TypeError, ValueError):
        if dumps(parsed := loads(value)) == value:
            return parsed
    return value


class GroupedHelp(DefaultFormatter):
    """For `mtrl train`: the common settings, or with `--help-all` every one."""

    def __init__(self, show_all: bool):
        super().__init__()
        self._groups = {**_COMMON, **(by_group(TrainConfig) if show_all else {})}

    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        if panel.title != "Parameters":
            return super().__call__(console, options, panel)
        entries: dict[str, list[HelpEntry]] = defaultdict(list)
        for entry in panel.entries:
            name = entry.names[0].removeprefix("--").partition(".")[0].replace("-", "_")
            title = next((title for title, names in self._groups.items() if name in names), "")
            entries[title].append(entry)
        for title in self._groups:
            super().__call__(console, options, panel.copy(title=title, entries=entries[title]))
        return None


def unknown_flag(flag: str) -> str:
    """`mtrl train` lets any flag through the parser, since a user's trainer may add its own."""
    names = (*TrainConfig.model_fields, *_COMMON["The run"])
    return unknown("flag", flag, (f"--{name.replace('_', '-')}" for name in names))
