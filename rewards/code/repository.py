"""A repository as text, and the edits that an episode made to it."""

import ast
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock

from mtrl.types import Step, Task

Files = Mapping[str, str]
"""Text by path."""

MAX_FILE_CHARS = 200_000
_TEST_MODULE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")
_TEST_SUPPORT = re.compile(r"(^|/)(tests?/|conftest\.py$)")
_parsing = Lock()  # neither the parser's depth count nor the warning filters are thread-safe


@dataclass(frozen=True, slots=True)
class CodeTask(Task):
    files: Files = field(default_factory=dict, hash=False)
    solution: Files = field(default_factory=dict, hash=False)
    """The whole repository after a fix that does just what was asked."""
    hidden: Files = field(default_factory=dict, hash=False)
    needs_pytest: bool = False


@dataclass(frozen=True, slots=True)
class Edit:
    """What the edit tool returns."""

    path: str
    text: str | None
    """None if the file is gone."""

    def __str__(self) -> str:
        return "Deleted." if self.text is None else "Edited."

    def apply(self, files: dict[str, str]) -> None:
        if self.text is None:
            del files[self.path]
        else:
            files[self.path] = self.text


@dataclass(frozen=True, slots=True)
class Reading:
    """What the read tool returns."""

    path: str
    text: str

    def __str__(self) -> str:
        return self.text.rstrip("\n") or "(empty)"


def files_after(task: CodeTask, steps: Iterable[Step]) -> dict[str, str]:
    files = dict(task.files)
    for result in (result for step in steps for result in step.results):
        if isinstance(result.value, Edit):
            result.value.apply(files)
    return files


def paths_read(steps: Iterable[Step]) -> set[str]:
    return {r.value.path for step in steps for r in step.results if isinstance(r.value, Reading)}


def stands_once(part: str, text: str) -> bool:
    """Unlike `str.count`, it sees copies that overlap."""
    return text.find(part) == text.rfind(part) >= 0


def changed_paths(before: Files, after: Files) -> list[str]:
    return sorted(path for path in {*before, *after} if before.get(path) != after.get(path))


def is_test_module(path: str) -> bool:
    return bool(_TEST_MODULE.search(path))


def is_test(path: str) -> bool:
    """Or a file that only serves the tests."""
    return is_test_module(path) or bool(_TEST_SUPPORT.search(path))


@lru_cache(maxsize=1024)
def syntax_tree(source: str) -> ast.Module | None:
    """None if it is not Python. The tree is shared, and must not be changed."""
    with _parsing, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def same_program(one: str, other: str) -> bool:
    trees = syntax_tree(one), syntax_tree(other)
    try:
        return all(trees) and len({ast.dump(tree) for tree in trees if tree}) == 1
    except (RecursionError, ValueError):
        return False


def nodes_of(source: str) -> Iterable[ast.AST]:
    tree = syntax_tree(source)
    return ast.walk(tree) if tree else ()
