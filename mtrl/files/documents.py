"""YAML and JSON documents, with errors that name the line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from mtrl.errors import BadRow, UsageError
from mtrl.files.decoding import MAX_LINE_CHARS, open_text, read_text

MAX_YAML_CHARS = 1_000_000
MAX_DOCUMENT_CHARS = 2_000_000_000
_MAX_KEYS = 10_000
_CHUNK_CHARS = 1 << 16
_ROW_OF_ITS_OWN = re.compile(r"[^\[\]},\n].*+(?=\s*\Z|\n+\{)")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # files joined end to end keep their marks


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


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise _invalid_json(error, path, first_line) from None


def json_values(path: Path, **options: Any) -> Iterator[tuple[int, Any]]:
    """Stream a file's values with their lines. A document has one, and JSON Lines has many.

    A broken object with a line of its own comes as a `BadRow`, and reading goes on below it.
    """
    decode = json.JSONDecoder(strict=False, **options).raw_decode
    text, end, line, is_first, long_line = "", 0, 1, True, 0
    first_error: BadRow | None = None
    with open_text(path) as stream:
        while True:
            start = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
            line += text.count("\n", end, start)
            try:
                value, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                text, end = text[start:], 0
                limit = MAX_DOCUMENT_CHARS if is_first else MAX_LINE_CHARS
                if len(text) > limit:
                    raise UsageError(
                        f"{path}, line {line}: longer than {limit:,} characters"
                    ) from None
                if _ran_out(error) and (more := stream.read(_CHUNK_CHARS + 4 * len(text))):
                    text += more + stream.readline(limit)  # whole lines, so that no number is cut
                    continue
                if not text:
                    return
                # In JSON Lines, a broken line shows only in the next.
                value = _invalid_json(error, path, line, start if is_first else None)
                first_error = value if is_first else first_error
                text += stream.readline(limit)
                if not (row := _ROW_OF_ITS_OWN.match(text)):
                    raise first_error or value from None
                value, start, end = _invalid_json(error, path, line, None), 0, row.end()
            # A long first value is a document, unless another follows it.
            long_line = long_line or (line if end - start > MAX_LINE_CHARS else 0)
            if long_line and not is_first:
                raise UsageError(
                    f"{path}, line {long_line}: longer than {MAX_LINE_CHARS:,} characters"
                )
            yield line, value
            line, is_first = line + text.count("\n", start, end), False


def _ran_out(error: Exception) -> bool:
    """Whether more text might mend it."""
    return isinstance(error, json.JSONDecodeError) and (
        error.pos == len(error.doc) or error.msg.startswith("Unterminated string")
    )


def _invalid_json(error: Exception, path: Path, line: int, start: int | None = 0) -> BadRow:
    """The value begins on `line`. With its `start` in the text, the error's own line is named."""
    if not isinstance(error, json.JSONDecodeError):
        return BadRow(f"{path}, line {line}: JSON too deep or a number too long")
    if start is not None:
        line += error.doc.rstrip().count("\n", start, error.pos)
    return BadRow(f"{path}, line {line}: not valid JSON ({error.msg})")
