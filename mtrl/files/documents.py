"""YAML and JSON documents, with errors that name the line."""

import json
from pathlib import Path
from typing import Any

import yaml

from mtrl.errors import UsageError
from mtrl.files.decoding import read_text

MAX_YAML_CHARS = 1_000_000
_MAX_KEYS = 10_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # YAML would silently keep the last
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """A merge copies, so merges of merges would double at each step."""
        super().flatten_mapping(node)
        if len(node.value) > _MAX_KEYS:
            problem = f"a mapping holds or merges more than {_MAX_KEYS:,} keys"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> dict[str, Any]:
    if not isinstance(document := parse_yaml(path), dict | None):
        raise UsageError(f"{path}: expected lines of the form `key: value`")
    return document or {}


def parse_yaml(path: Path) -> Any:
    text = read_text(path, MAX_YAML_CHARS)
    try:
        document = yaml.load(text, _Loader)
        size = _size(document, {})
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid YAML ({str(error).splitlines()[0]})") from None
    if size > MAX_YAML_CHARS:
        raise UsageError(f"{path}: its aliases expand to more than {MAX_YAML_CHARS:,} values")
    return document


def _size(value: Any, known: dict[int, int]) -> int:
    """With aliases expanded, as whatever copies it would. One that holds itself is too deep."""
    if not isinstance(value, dict | list):
        return 1
    if id(value) not in known:
        inner = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_size(item, known) for item in inner)
    return known[id(value)]


def parse_json(text: str, path: Path, first_line: int = 1, **options: Any) -> Any:
    try:
        return json.loads(text, strict=False, **options)
    except json.JSONDecodeError as error:
        line = first_line + text.rstrip().count("\n", 0, error.pos)
        raise UsageError(f"{path}, line {line}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path}, line {first_line}: JSON too deep or a number too long") from None
