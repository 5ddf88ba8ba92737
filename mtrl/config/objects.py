"""Python objects among a run's settings. A config stores a description of each, never a pickle."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from os import PathLike, fspath
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from mtrl.errors import UsageError
from mtrl.redaction import has_a_redaction

_OPENING = "<from Python: "


class Rows(list[Any]):
    """Records that were given in place of a file. Like a file, they are known by their content."""

    def __init__(self, rows: Iterable[Any]):
        super().__init__(dict(row) if isinstance(row, Mapping) else row for row in rows)
        digest = hashlib.sha256()
        for row in self:
            digest.update(json.dumps(row, default=_as_json, skipkeys=True).encode())
        self._name = f"{_OPENING}{len(self):,} rows with the digest {digest.hexdigest()[:16]}>"

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._name)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # gym.make copies its options for every environment


Source = str | Rows
"""Where records come from: a path, a hub name, or the records themselves."""


def as_source(given: Any) -> Source:
    if isinstance(given, Rows):
        return given
    if isinstance(given, str | PathLike | int):
        return str(given if isinstance(given, int) else fspath(given))
    if hasattr(given, "columns") and hasattr(given, "notna"):  # a DataFrame
        return Rows(given.astype(object).where(given.notna(), None).to_dict("records"))
    if isinstance(given, Mapping):
        raise ValueError(f"give a list of rows or one split, not a mapping of {list(given)!r:.60}")
    if not isinstance(given, Iterable) or not hasattr(given, "__len__"):
        raise ValueError(f"give a path, a list of dicts or a Dataset, not a {type(given).__name__}")
    return Rows(given)


def with_rows(options: Mapping[str, Any]) -> dict[str, Any]:
    """Records are read once here, and not by each copy of the environment."""
    given = {name: options.get(name) for name in ("data", "test_data")}
    tables = {name: table for name, table in given.items() if hasattr(table, "__len__")}
    return {**options, **{n: as_source(t) for n, t in tables.items() if not isinstance(t, Mapping)}}


def name_of(function: Any) -> str:
    """What its author called a function, a class, a partial or a callable object."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def storable(value: Any) -> Any:
    """As JSON holds it. What JSON cannot hold is described in words that stay from run to run."""
    if isinstance(value, Rows):
        return repr(value)
    if callable(value):
        kind = "class" if inspect.isclass(value) else "function"
        return f"{_OPENING}the {kind} {name_of(value)}>"
    if isinstance(value, BaseModel):
        return storable({name: field for name, field in value if field is not None})
    if isinstance(value, Mapping):
        keys = to_jsonable_python(dict.fromkeys(value))
        return dict(zip(keys, map(storable, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(storable, value))
    return _as_json(value)


def require_objects(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        for description in descriptions_in(value):
            raise UsageError(
                f"the run was given {name} from Python ({description}), and has stored no copy. "
                "Give the same again, from Python"
            )
    for name, value in {**settings, **settings.get("options", {})}.items():
        if name != "options" and has_a_redaction(value):
            raise UsageError(f"the secret in {name} was not stored; give that option again")


def descriptions_in(value: Any) -> Iterator[str]:
    """Those that `storable` left in place of objects."""
    if isinstance(value, str) and value.startswith(_OPENING):
        yield value.removeprefix(_OPENING).removesuffix(">")
    elif isinstance(value, dict | list) and not isinstance(value, Rows):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from descriptions_in(inner)


def _as_json(value: Any) -> Any:
    def described(unknown: Any) -> Any:
        if hasattr(unknown, "tolist"):  # NumPy's numbers and arrays
            return unknown.tolist()
        return f"{_OPENING}an object of the class {type(unknown).__name__}>"

    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, Iterator):  # pydantic would use it up
        return described(value)
    return to_jsonable_python(value, fallback=described, bytes_mode="hex")
