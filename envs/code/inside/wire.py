"""Values between hidden tests and the code under test. Data is copied; other objects stay put.

It is not pickle, since reading a pickle runs what its writer chooses.
"""

from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from importlib import import_module
from typing import Any

_SEQUENCES: dict[str, Any] = {t.__name__: t for t in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {t.__name__: t for t in (Counter, OrderedDict, dict)}
_RANGES: dict[str, Any] = {"range": range, "slice": slice}
_TYPES = {t.__name__: t for t in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}
_BY_TEXT = {
    "Decimal": "decimal",
    "Fraction": "fractions",
    "PosixPath": "pathlib",
    "date": "datetime",
    "datetime": "datetime",
    "time": "datetime",
}
_SCALARS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "type": _TYPES.__getitem__,
    "timedelta": lambda *parts: import_module("datetime").timedelta(*parts),
}


def encode(value: Any, refer: Callable[[Any], Any]) -> Any:
    """`refer` gives a name to what is not data."""

    def each(values: Any) -> list[Any]:
        return [encode(item, refer) for item in values]

    kind = type(value)
    name, module = kind.__name__, kind.__module__.partition(".")[0]
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # decimal text has a length limit
    if isinstance(value, float):
        return ["float", repr(float(value))]
    if isinstance(value, complex):
        return ["complex", str(value)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["record", list(value._fields), each(value)]
    for tag, base in (_SEQUENCES | _MAPPINGS).items():
        if isinstance(value, base):
            return [tag, each(value.items() if tag in _MAPPINGS else value)]
    if kind is type and value in _TYPES.values():
        return ["type", value.__name__]
    if kind in _RANGES.values():
        return [name, each((value.start, value.stop, value.step))]
    if _BY_TEXT.get(name) == module:
        return [name, str(value)]
    if (name, module) == ("timedelta", "datetime"):
        return [name, value.days, value.seconds, value.microseconds]
    if module == "numpy" and hasattr(value, "tolist"):
        return ["numpy", encode(value.tolist(), refer)]
    return ["object", refer(value)]


def decode(data: Any, resolve: Callable[[Any], Any]) -> Any:
    if not isinstance(data, list):
        return data
    tag, *parts = data
    if tag == "object":
        return resolve(parts[0])
    if tag in _SCALARS:
        return _SCALARS[tag](*parts)
    if tag in _BY_TEXT:
        kind = getattr(import_module(_BY_TEXT[tag]), tag)
        return getattr(kind, "fromisoformat", kind)(parts[0])
    if tag == "numpy":
        return import_module("numpy").array(decode(parts[0], resolve))[()]
    items = [decode(item, resolve) for item in parts[-1]]
    if tag == "record":
        return namedtuple("Record", parts[0])(*items)
    if tag in _RANGES:
        return _RANGES[tag](*items)
    return _MAPPINGS[tag](dict(items)) if tag in _MAPPINGS else _SEQUENCES[tag](items)
