"""How far a change goes beyond the task's own solution."""

import ast
import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from mtrl.rewards.code.repository import CodeTask, Files, changed_paths, nodes_of

_IMPORT = re.compile(r"\s*(import \w|from [\w.]+ import )")
_MAX_PAIRS_OF_LINES = 25_000_000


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


def extra_files(task: CodeTask, files: Files) -> int:
    needed = changed_paths(task.files, task.solution)
    return sum(path not in needed for path in changed_paths(task.files, files))


def extra_lines(task: CodeTask, files: Files) -> int:
    """Changed lines outside the functions that the solution changes, and far too many inside.

    Another right fix may be longer, so it may take twice the solution's lines and one more.
    """
    inside, outside = _lines_by_place(task, files)
    return outside + max(0, inside - 2 * sum(_lines_by_place(task, task.solution)) - 1)


def _equal_lines(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(old), len(new)))


def _lines_by_place(task: CodeTask, files: Files) -> tuple[int, int]:
    inside = outside = 0
    for path in changed_paths(task.files, files):
        before = task.files.get(path, "")
        spans = [_widened(before, hunk) for hunk in hunks(before, task.solution.get(path, ""))]
        for hunk in hunks(before, files.get(path, "")):
            away = _lines_outside(hunk, spans)
            inside, outside = inside + hunk.size - away, outside + away
    return inside, outside


def _lines_outside(hunk: Hunk, spans: list[tuple[int, int]]) -> int:
    removed = [n for n, line in enumerate(hunk.removed, hunk.start) if line.strip()]
    if removed:
        away = sum(not any(start <= n < end for start, end in spans) for n in removed)
        return hunk.size if away == len(removed) else away
    only_imports = all(map(_IMPORT.match, filter(None, hunk.added)))
    belongs = any(only_imports or start <= hunk.start <= end for start, end in spans)
    return 0 if belongs else hunk.size


def _widened(source: str, hunk: Hunk) -> tuple[int, int]:
    """To the functions that it lies in."""
    start, end = hunk.start, hunk.end
    for node in nodes_of(source):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first, last = node.lineno - 1, node.end_lineno or node.lineno
            if first < hunk.end and hunk.start < last:
                start, end = min(start, first), max(end, last)
    return start, end
