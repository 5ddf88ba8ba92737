"""Write docs/reference from the code: python scripts/write_reference.py

Settings and reward functions are described by their docstrings.
"""

import inspect
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin

import docstring_parser
import yaml
from pydantic import BaseModel

import mtrl
from mtrl import envs, rewards, trainers
from mtrl.auditing.accuracy import JudgeConfig
from mtrl.auditing.rubric_audit import AuditConfig
from mtrl.cli.commands import Job
from mtrl.cli.flags import app
from mtrl.comparison.config import CompareConfig, CrossplayConfig
from mtrl.config import commands as config
from mtrl.config import groups
from mtrl.config import trainers as trainer_settings
from mtrl.config.base import import_callable, owner_of
from mtrl.config.conflicts import CONFLICTS
from mtrl.envs.core.options import ChatOptions, McpServer
from mtrl.envs.tool_env import ToolOptions
from mtrl.registry import FILE, Bundle, RegistryFile
from mtrl.rewards.judges.judge import JudgeSettings
from mtrl.rewards.judges.questions import Question
from mtrl.trainers import catalog

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Edit the code, and run it again. -->"
UNDESCRIBED = "It has no description yet."
GENERAL_REWARDS = [
    *("answers:solved", "answers:answer_is_exact", "answers:answer_f1"),
    *("answers:answer_is_squad_exact", "answers:answer_squad_f1"),
    *("answers:own_score", "answers:step_reward", "form:answered", "form:turn_format"),
    "tool_use:first_tool_run",
]
Model = type[BaseModel]


def prose(text: str) -> str:
    """One line of Markdown, in which flags are code and tags are not taken for HTML."""
    pieces = " ".join(text.split()).split("`")
    for n in range(0, len(pieces), 2):
        plain = pieces[n].replace("<", "&lt;").replace("|", "&#124;")
        pieces[n] = re.sub(r'(?<!\S)--[\w.-]*\w(="[^"]*")?', r"`\g<0>`", plain)
    return "`".join(pieces)


def code(value: Any) -> str:
    if value is None or value in ((), [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *others])


def meaning_of(model: Model, name: str) -> str:
    """A subclass that only changes a field's default keeps its description."""
    for base in model.__mro__:
        declares_it = issubclass(base, BaseModel) and name in inspect.get_annotations(base)
        if declares_it and (text := cast(Model, base).model_fields[name].description):
            return prose(text)
    return UNDESCRIBED


def choices_of(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_of(inner)]


def settings(
    model: Model, but: Collection[Model] = (), defaults: dict[str, Any] | None = None
) -> str:
    """A table of the model's fields, without those that it inherits from the models in `but`."""
    rows, defaults = [], defaults or {}
    for name, field in model.model_fields.items():
        if name in defaults or not any(issubclass(other, owner_of(model, name)) for other in but):
            default = defaults.get(name, field.get_default(call_default_factory=True))
            shown = "required" if field.is_required() else code(default)
            choices = ", ".join(map(code, choices_of(field.annotation)))
            meaning = meaning_of(model, name) + (f" One of {choices}." if choices else "")
            rows.append([code(name), shown, meaning])
    return table(["Name", "Default", "Meaning"], rows)


def reward_of(score: str | Callable[..., Any]) -> str:
    summary = (inspect.getdoc(import_callable(score)) or "").partition("\n\n")[0]
    return prose(summary or UNDESCRIBED)


def settings_page() -> Iterator[str]:
    shared: list[Model] = [config.ModelConfig, groups.SamplerKeys, trainer_settings.TrainerSettings]
    yield "# Settings"
    yield (
        "A setting has one name in Python and in YAML, such as `group_size`, and its flag is "
        "`--group-size`. Credit, loss and batch settings are listed with the "
        "[trainers](trainers.md), and an environment's options with the [bundles](bundles.md). "
        "`eval` takes the first four groups, and `train` all of them."
    )
    in_groups: list[Model] = [
        group
        for group in vars(groups).values()
        if inspect.isclass(group) and issubclass(group, BaseModel)
        if group.__module__ == groups.__name__
    ]
    for group in in_groups:
        inherited = [other for other in in_groups if other in group.__bases__]
        yield from (f"## {str(group.__doc__).removesuffix('.')}", settings(group, inherited))
    sections: list[tuple[str, Model, list[Model]]] = [
        ("train", config.TrainConfig, [*shared, *in_groups]),
        ("eval", config.EvalConfig, shared),
        ("compare", CompareConfig, [config.RunKeys]),
        ("crossplay", CrossplayConfig, [config.EvalConfig]),
        ("render", config.RenderConfig, shared),
        ("audit and check", AuditConfig, shared),
        ("judge", JudgeConfig, shared),
    ]
    for title, model, inherited in sections:
        yield from (f"## {title}", settings(model, inherited))
    tiny = config.with_defaults({}, {"model": config.TINY})
    yield "## Defaults of tiny"
    yield table(["Name", "Default"], ([code(k), code(v)] for k, v in tiny.items() if k != "model"))


def trainers_page() -> Iterator[str]:
    shared = trainer_settings.RLSettings
    built_in = {n: e for n, e in catalog.trainers().items() if e.path.startswith("mtrl.")}
    yield from ("# Trainers", "## Every RL trainer", settings(shared))
    for name, entry in built_in.items():
        own = import_callable(entry.path).Settings  # type: ignore[attr-defined]
        is_rl = issubclass(own, shared)
        yield f"## {name}"
        yield " ".join(
            [prose(entry.description)]
            + [f"It needs the extra `{entry.extra}`."] * bool(entry.extra)
            + ["It takes the settings of [every RL trainer](#every-rl-trainer)."] * is_rl
        )
        if own.model_fields.keys() - (shared.model_fields if is_rl else ()):
            yield settings(own, [shared] * is_rl)
    yield "## What cannot be combined"
    yield "These pairs are refused before any model loads. Other features work in any combination."
    reasons = ([one, "; ".join(others), prose(why)] for one, others, why in CONFLICTS)
    yield table(["This", "Excludes", "Why"], reasons)


def bundles_page() -> Iterator[str]:
    text = Path(mtrl.__file__).with_name(FILE).read_text(encoding="utf-8")
    yield "# Bundles"
    yield "Give an option to `gym.make`, or on the command line as in `--options.max_turns 6`."
    yield from ("## Options of every environment", settings(ChatOptions))
    yield from ("### An MCP server", settings(McpServer))
    yield from ("## Options of a bundle with no class", settings(ToolOptions, [ChatOptions]))
    for name, bundle in RegistryFile.parse(yaml.safe_load(text), FILE).bundles.items():
        yield from (f"## {name}", prose(bundle.description), *bundle_tables(bundle))


def bundle_tables(bundle: Bundle) -> Iterator[str]:
    options = import_callable(bundle.env).Options  # type: ignore[attr-defined]
    yield settings(options, [ChatOptions], bundle.options)
    rows = []
    for name, part in bundle.rubric.items():
        judge = part.judge and (part.judge.questions or part.judge.constitution or part.judge.rank)
        meaning = reward_of(part.score) if part.score else f"A judge, with {code(judge)}."
        rows.append([code(name), part.per, code(part.weight), meaning])
    yield table(["Reward", "Per", "Weight", "Value"], rows)
    if bundle.train:
        changed = ", ".join(code(f"{k}: {json.dumps(v)}") for k, v in bundle.train.items())
        yield f"It changes these training defaults: {changed}."


def rewards_page() -> Iterator[str]:
    paths = [f"mtrl.rewards.{name}" for name in GENERAL_REWARDS]
    yield from ("# Rewards", "## Reward functions for any environment")
    yield table(["Import path", "Value"], ([code(path), reward_of(path)] for path in paths))
    yield from ("## A judge", settings(JudgeSettings))
    yield from ("## A judge's question", settings(Question))


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "Most commands also take [settings](settings.md) as flags."
    for name in (name for name in app if not name.startswith("-")):
        command, rows = app[name], []
        assert command.default_command
        summary = docstring_parser.parse(command.default_command.__doc__ or "").short_description
        yield from (f"## mtrl {name}", prose(summary or UNDESCRIBED))
        for argument in command.assemble_argument_collection(parse_docstring=True):
            is_a_setting = argument.keys and argument.field_info.name not in vars(Job())
            if (meaning := argument.parameter.help) and not (is_a_setting or argument.children):
                rows.append([" or ".join(map(code, argument.names)), prose(meaning)])
        if rows:
            yield table(["Argument", "Meaning"], rows)


def python_page() -> Iterator[str]:
    yield "# Python"
    yield "These are the names of the [public interface](../design.md#public-interface)."
    for module in (mtrl, envs, rewards, trainers):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=str.lower):
            own = getattr(module, name)
            yield f"### {name}"
            if call := signature_of(own):
                yield f"`{module.__name__}.{name}({call})`"
            text = inspect.cleandoc(own.__doc__ or "")
            if not text.startswith(f"{name}("):  # which a dataclass writes for itself
                yield from filter(None, map(prose, text.split("\n\n")))


def signature_of(own: Any) -> str:
    """Without annotations, most of which name private types. Users only read the records."""
    if own in (trainers.Episode, trainers.Turn, trainers.GRPO, envs.AgentSession, ChatOptions):
        return ""
    if isinstance(own, type) and (own is rewards.Transcript or issubclass(own, Exception)):
        return ""
    signature, empty = inspect.signature(own), inspect.Parameter.empty
    given = list(signature.parameters.values())
    if "max_turn_tokens" in signature.parameters:  # the settings have their own page
        keys = config.TrainConfig, config.EvalConfig, CompareConfig
        given = [p for p in given if not any(p.name in own.model_fields for own in keys)]
    bare = [parameter.replace(annotation=empty) for parameter in given]
    return str(signature.replace(parameters=bare, return_annotation=empty))[1:-1]


def pages() -> dict[str, str]:
    writers = settings_page, trainers_page, bundles_page, rewards_page, commands_page, python_page
    return {
        f"{write.__name__.removesuffix('_page')}.md": "\n\n".join([*write(), NOTICE]) + "\n"
        for write in writers
    }


if __name__ == "__main__":
    for file, page in pages().items():
        (FOLDER / file).write_text(page, encoding="utf-8")
