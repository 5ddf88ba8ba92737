"""The side that holds the hidden tests, with stand-ins for the code in the other sandbox.

Each call ends by printing a line: a request, or the results. Nothing that comes from the other side
is trusted. It arrives as plain data, or as a `Remote`, which cannot be compared or combined with
data: so no expected value reaches the agent's code by an operator.
"""

import builtins
import json
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec
from queue import SimpleQueue
from threading import Thread
from types import ModuleType
from typing import Any

from . import runners, wire

_lines: SimpleQueue[str] = SimpleQueue()
_replies: SimpleQueue[str] = SimpleQueue()
_UNARY = ("iter", "next", "len", "bool", "repr", "str", "hash", "neg")
_WITH_ARGUMENTS = ("setattr", "getitem", "setitem", "delitem")
_BINARY = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "and", "or")
_remotes: dict[int, Any] = {}
_real_output = sys.stdout  # a test runner replaces it


def begin(paths: list[str], needs_pytest: bool, remote_modules: list[str]) -> None:
    """The tests run in a thread, which waits across calls for the other sandbox's replies."""

    def run() -> None:
        try:
            results = runners.run(paths, needs_pytest, reads_config=False)
        except BaseException:  # a traceback could end on a line of the agent's choosing
            results = []
        _lines.put(json.dumps({"results": results}))

    sys.meta_path.insert(0, Importer(remote_modules))
    Thread(target=run, daemon=True).start()
    print("\n" + _lines.get())


def resume(reply: str) -> None:
    _replies.put(reply)
    print("\n" + _lines.get())


class Remote:
    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_pytest")) and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return _ask("getattr", self, name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return _ask("call", self, args, keywords)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and bool(_ask("isinstance", value, self))

    def __enter__(self) -> Any:
        return _ask("getattr", self, "__enter__")()

    def __exit__(self, *error: Any) -> None:
        _ask("getattr", self, "__exit__")(None, None, None)  # it may not swallow a failed assert


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any) -> Any:
        if name in _BINARY and not isinstance(arguments[0], Remote):
            return NotImplemented
        return _ask(f"__{name}__" if name in _BINARY else name, self, *arguments)

    return method


for _name in (*_UNARY, *_WITH_ARGUMENTS, *_BINARY):
    setattr(Remote, f"__{_name}__", _forwarded(_name))


class Importer:
    """For `sys.meta_path`. It imports these modules in the other sandbox."""

    def __init__(self, modules: Collection[str]):
        self._modules = modules

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in self._modules else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        remote = _ask("import", module.__name__)

        def attribute(name: str) -> Any:
            if name == "__all__":
                return list(filter(_shadows_nothing, _ask("dir", remote)))
            return getattr(remote, name)

        vars(module)["__getattr__"] = attribute


def _shadows_nothing(name: str) -> bool:
    taken = hasattr(builtins, name) or name in sys.stdlib_module_names
    return not (taken or name.startswith(("_", "pytest")))


def _ask(operation: str, *arguments: Any) -> Any:
    request = [operation, *(wire.encode(argument, _number_of) for argument in arguments)]
    with redirect_stdout(_real_output):
        _lines.put(json.dumps(request))
        reply = json.loads(_replies.get())
    if "raised" in reply:
        kind = _resolve(reply["raised"])
        if issubclass(kind, StopIteration) and operation != "next":  # it would end a test's map()
            kind = RuntimeError
        error = kind.__new__(kind)
        error.args = (reply["message"],)
        raise error
    if operation == "call":
        (args, keywords), (new_args, new_keywords) = arguments[1:], _decode(reply["changed"])
        pairs = zip((*args, *keywords.values()), (*new_args, *new_keywords.values()), strict=True)
        for old, new in pairs:
            _update_in_place(old, new)
    return _decode(reply["value"])


def _decode(data: Any) -> Any:
    return wire.decode(data, _resolve)


def _update_in_place(old: Any, new: Any) -> None:
    if type(old) is type(new) and isinstance(old, list | dict | set):
        old.clear()
        old.extend(new) if isinstance(old, list) else old.update(new)


def _resolve(reference: Any) -> Any:
    if isinstance(reference, list):
        number, name, parent = reference
        if parent is None:
            known = getattr(builtins, name, None)
            is_error = isinstance(known, type) and issubclass(known, Exception)
            return known if is_error else RuntimeError
        if number not in _remotes:
            _remotes[number] = type(name, (_resolve(parent),), {"_number": number})
    elif (number := reference) not in _remotes:
        _remotes[number] = Remote()
        vars(_remotes[number])["_number"] = number
    return _remotes[number]


def _number_of(value: Any) -> int:
    number: int | None = getattr(value, "__dict__", {}).get("_number")
    if number is None:
        raise TypeError(f"a hidden test can pass on data, but not its own {type(value).__name__}")
    return number
