"""The side that holds the agent's code. It does what the hidden tests ask, and never sees them."""

import io
import json
import operator
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any

from . import wire

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (getattr, setattr, iter, next, len, dir, repr, hash, isinstance)},
    "bool": bool,
    "str": str,
    "import": import_module,
    "call": lambda function, args, keywords: function(*args, **keywords),
}
_objects: dict[int, Any] = {}


def serve(request: str) -> None:
    """The reply is the last line of output."""
    name, *encoded = json.loads(request)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            arguments = [wire.decode(argument, _objects.__getitem__) for argument in encoded]
            value = (_OPERATIONS.get(name) or getattr(operator, name))(*arguments)
            changed = arguments[1:] if name == "call" else None
            reply = {"value": wire.encode(value, _refer), "changed": wire.encode(changed, _refer)}
        except BaseException as error:
            reply = {"raised": _refer(type(error)), "message": str(error)[:1000]}
    print("\n" + json.dumps(reply))


def _refer(value: Any) -> Any:
    """A number; for a class of errors, also its name and its parent, so that it can be caught."""
    _objects[id(value)] = value
    if not (isinstance(value, type) and issubclass(value, BaseException)):
        return id(value)
    parent = next((base for base in value.__bases__ if issubclass(base, BaseException)), None)
    return [id(value), value.__name__, None if value.__module__ == "builtins" else _refer(parent)]
