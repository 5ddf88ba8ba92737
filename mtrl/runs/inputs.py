"""Digests of the user's code and files, by which a resume tells that its old scores are stale."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from mtrl.config.base import import_callable
from mtrl.envs.core.chat_env import ChatEnv

_SCRIPTS = (".py", ".js", ".mjs", ".ts", ".sh", ".rb")
_RUNS = {"train", "evaluate", "compare"}
_MOST_BYTES_READ = 1 << 26
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def inputs_of(envs: Mapping[str, ChatEnv]) -> dict[str, str]:
    """By what the user would call each, such as "the tool search"."""
    return {
        title + f" of {name}" * bool(name): hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
        for name, env in envs.items()
        for title, parts in _inputs_of(env)
        if parts
    }


def changes_between(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The titles of the inputs that both sides have and that differ, with commas between."""
    return ", ".join(title for title, digest in before.items() if now.get(title, digest) != digest)


def _inputs_of(env: ChatEnv) -> Iterator[tuple[str, list[Any]]]:
    options = dict(env.options)
    makers = [*type(env).__mro__, getattr(env.spec and env.spec.entry_point, "make", None)]
    yield "the environment", [part for make in filter(callable, makers) for part in _code_of(make)]
    for name, tool in env.offered_tools.items():
        yield f"the tool {name}", _code_of(tool.function)
    for name in filter(options.get, ("agent", "describe")):
        with suppress(ValueError):  # a class may give the option a meaning of its own
            yield f"the option {name}", _code_of(import_callable(options[name]))
    for name, part in env.rubric.parts.items():
        judge = vars(part.judge) if part.judge else {}
        paths = [judge.get(key) for key in ("questions", "constitution")]
        paths += [] if judge.get("base_url") else [judge.get("model")]
        code = _code_of(import_callable(part.score)) if part.score else []
        yield f"the reward {name}", code + _contents_of(paths)
    commands = [options.get("command"), *(server.command for server in env.options.mcp_servers())]
    words = (word for argv in commands if isinstance(argv, list | tuple) for word in argv)
    yield "a program", _contents_of([word for word in words if str(word).endswith(_SCRIPTS)])
    yield "the corpus", _contents_of([options.get("corpus")])
    values = (getattr(task, field.name) for task in env.tasks for field in fields(task))
    yield "a task's file", _contents_of(sorted({v for v in values if isinstance(v, Path)}))


def _code_of(function: Any) -> list[Any]:
    """Its own instructions, its file, and the user's files that this imports."""
    bound: list[Any] = []
    while isinstance(function, partial):
        given = (*function.args, *function.keywords.values())
        bound, function = [arg for arg in given if isinstance(arg, int | float)], function.func
    function = inspect.unwrap(function)
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = type(function)
    if (name := getattr(function, "__module__", None) or "").partition(".")[0] == "mtrl":
        return []
    members = vars(function).values() if inspect.isclass(function) else [function]
    codes = [_instructions(member.__code__) for member in members if hasattr(member, "__code__")]
    if inspect.isclass(function) and not _file_of(name) and name != "__main__":
        return []  # a base class from a library
    return [*bound, *codes, *(_syntax_of(file) for file in sorted(_files_from(name, set())))]


def _instructions(code: Any) -> Any:
    """Those of a code object, which has the code of its inner functions among its constants."""
    if isinstance(code, CodeType):
        return [code.co_code, code.co_names, list(map(_instructions, code.co_consts))]
    # A set's order differs between processes.
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def _file_of(module: str) -> Path | None:
    """A module's source file, unless that belongs to mtrl or to an installed package."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_theirs = not file.startswith(_INSTALLED) and module.partition(".")[0] != "mtrl"
    return Path(file) if is_theirs and file.endswith(".py") and Path(file).is_file() else None


def _files_from(module: str, found: set[Path]) -> set[Path]:
    if (file := _file_of(module)) and file not in found:
        found.add(file)
        package = getattr(sys.modules[module], "__package__", None) or ""
        for node in ast.walk(_tree_of(file)):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                above = package.rsplit(".", node.level - 1)[0] if node.level else None
                source = ".".join(filter(None, [above, node.module]))
                names = [source, *(f"{source}.{alias.name}" for alias in node.names)]
            else:
                continue
            # One that a function imports may not have been loaded yet.
            for name in names if node.col_offset == 0 else ():
                _files_from(name, found)
    return found


def _tree_of(file: Path) -> ast.Module:
    with suppress(SyntaxError):  # it has been edited since it was imported
        return ast.parse(file.read_bytes())
    return ast.Module([], [])


def _syntax_of(file: Path) -> str:
    """Comments do not count, and nor do the settings of a run, such as a new `resume=True`."""
    for node in ast.walk(tree := _tree_of(file)):
        called = getattr(node, "func", None)
        if (
            isinstance(node, ast.Call)
            and getattr(called, "attr", getattr(called, "id", "")) in _RUNS
        ):
            node.args, node.keywords = [], []
    return ast.dump(tree)


def _contents_of(paths: list[Any]) -> list[Any]:
    """A file that is too large to read at every start is known by its size and time."""
    contents: list[Any] = []
    for path in (Path(given).expanduser() for given in paths if isinstance(given, str | Path)):
        files = sorted(filter(Path.is_file, [path, *path.rglob("*")])) if path.exists() else []
        stats = [file.stat() for file in files]
        if sum(stat.st_size for stat in stats) > _MOST_BYTES_READ:
            contents += [(stat.st_size, int(stat.st_mtime)) for stat in stats]
        else:
            contents += [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return contents
