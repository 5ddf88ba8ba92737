"""A repository as text, and the edits that an episode made to it."""

import ast
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import lru_cache
from threading import Lock

from mtrl.types import Step, Task

Files = Mapping[str, str]
"""Text by path."""

MAX_FILE_CHARS = 200_000
_MAX_PAIRS_OF_LINES = 25_000_000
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
class FileText:
    """What the read tool returns."""

    path: str
    text: str

    def __str__(self) -> str:
        return self.text.rstrip("\n") or "(empty)"


@dataclass(frozen=True)
class Hunk:
    """The lines from `start` to before `end`, counted from 0, and what replaces them."""

    start: int
    end: int
    removed: list[str]
    added: list[str]

    @property
    def size(self) -> int:
        """Blank lines are free, and a rewritten line counts once."""
        return max(sum(bool(line.strip()) for line in side) for side in (self.removed, self.added))


def hunks(before: str, after: str) -> list[Hunk]:
    old, new = before.split("\n"), after.split("\n")
    head = _equal_lines(old, new)
    tail = _equal_lines(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if len(old) * len(new) > _MAX_PAIRS_OF_LINES:
        return [Hunk(head, head + len(old), old, new)]
    matcher = SequenceMatcher(None, old, new)
    return [
        Hunk(head + i, head + j, old[i:j], new[k:m])
        for tag, i, j, k, m in matcher.get_opcodes()
        if tag != "equal"
    ]


def _equal_lines(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(old), len(new)))


def files_after(task: CodeTask, steps: Iterable[Step]) -> dict[str, str]:
    files = dict(task.files)
    for result in (result for step in steps for result in step.results):
        if isinstance(result.value, Edit):
            result.value.apply(files)
    return files


def paths_read(steps: Iterable[Step]) -> set[str]:
    return {r.value.path for step in steps for r in step.results if isinstance(r.value, FileText)}


def changed_paths(before: Files, after: Files) -> list[str]:
    return sorted(path for path in {*before, *after} if before.get(path) != after.get(path))


def is_test_module(path: str) -> bool:
    return bool(_TEST_MODULE.search(path))


def is_test(path: str) -> bool:
    """Whether it is a test module, or a file that only serves the tests."""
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
