"""Write mtrl/config/keywords.py from the settings: python scripts/write_keywords.py"""

import ast
import inspect
import re
from pathlib import Path

from mtrl.comparison.config import CompareConfig
from mtrl.config.base import Settings, owner_of
from mtrl.config.commands import EvalConfig, ModelConfig, RunKeys, TrainConfig

FILE = Path(__file__).resolve().parents[1] / "mtrl" / "config" / "keywords.py"
HEADER = '''"""The settings as typed keyword arguments, so that editors complete and check them.

Written by scripts/write_keywords.py. Edit the settings, and run it again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Path = str | PathLike[str]
'''
CLASSES: dict[str, tuple[type[Settings], str]] = {
    "_ModelKeywords": (ModelConfig, "TypedDict"),
    "_RunKeywords": (RunKeys, "_ModelKeywords"),
    "TrainKeywords": (TrainConfig, "_RunKeywords"),
    "CompareKeywords": (CompareConfig, "_RunKeywords"),
    "EvalKeywords": (EvalConfig, "_ModelKeywords"),
}
FROM_PYTHON = {
    "model": "Any",
    "trainer": "str | Callable[..., Any]",
    "trainers": "Sequence[str | Callable[..., Any]]",
}
"""The settings that also take Python objects."""
ACCEPTED_FOR = {
    r"Annotated\[(list\[\w+\]), Commas\]": r"\1 | str",
    r"Annotated\[(\w+), .*\)\]": r"\1",
    r"\bdict\[": "Mapping[",
    r"\blist\[": "Sequence[",
    "PathText": "Path",
    "DataSource": "Path | Collection[Any]",
    "NameOrFunction": "str | Callable[..., Any]",
    "NonNegativeInt": "int",
    "Weight": "float | Mapping[int, float]",
    "'": '"',
}


def type_of(config: type[Settings], name: str) -> str:
    body = ast.walk(ast.parse(inspect.getsource(owner_of(config, name))))
    fields = {ast.unparse(n.target): n.annotation for n in body if isinstance(n, ast.AnnAssign)}
    text = ast.unparse(fields[name])
    for declared, accepted in ACCEPTED_FOR.items():
        text = re.sub(declared, accepted, text)
    return FROM_PYTHON.get(name, text)


def source() -> str:
    classes = []
    for title, (config, base) in CLASSES.items():
        inherited = CLASSES[base][0].model_fields if base in CLASSES else {}
        types = {n: type_of(config, n) for n in config.model_fields if n not in inherited}
        types |= {} if inherited else {"tokenizer": "Any", "rubric": "Any"}
        lines = "".join(f"    {name}: {text}\n" for name, text in types.items())
        classes.append(f"class {title}({base}, total=False):\n{lines}")
    return "\n\n".join([HEADER, *classes])


if __name__ == "__main__":
    FILE.write_text(source(), encoding="utf-8")
