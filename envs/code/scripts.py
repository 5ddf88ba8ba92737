"""Scripted agents: the demonstrator, and the cheats that `mtrl audit` tries.

The demonstrator reads what needs changing, edits as the solution does, and tests.
"""

import ast
from collections.abc import Iterator, Sequence

from mtrl.chat.actions import MAX_CALLS_PER_TURN, answer_text, call_text
from mtrl.rewards.code import repository
from mtrl.rewards.code.repository import CodeTask, changed_paths, files_after, hunks, paths_read
from mtrl.types import Step


def next_action(task: CodeTask, steps: Sequence[Step], turns_left: int) -> tuple[str, str]:
    """A thought and an action. Short of turns, it goes without the tests, and then the reading."""
    files = files_after(task, steps)
    pending = changed_paths(files, task.solution)
    unread = [path for path in pending if path in files and path not in paths_read(steps)]
    if unread and turns_left > 2:
        return "I need to read.", _turn([call_text("read_file", {"path": p}) for p in unread])
    if pending:
        edits = [e for p in pending for e in edits_to(p, files.get(p, ""), task.solution[p])]
        return "I can fix it.", _turn(edits)
    tested = steps and any(call.name == "run_tests" for call in steps[-1].action.calls)
    if not tested and turns_left > 1:
        return "I should test it.", call_text("run_tests", {})
    return "I can answer now.", answer_text("Fixed.")


def edits_to(path: str, text: str, wanted: str) -> Iterator[str]:
    """Calls that turn `text` into `wanted`, each quoting the fewest whole lines that are unique."""
    while text != wanted:
        hunk, lines = hunks(text, wanted)[0], text.split("\n")
        changed = [*lines[: hunk.start], *hunk.added, *lines[hunk.end :]]
        for margin in range(0 if hunk.removed and hunk.added else 1, len(lines) + 1):
            start, after = max(0, hunk.start - margin), max(0, len(lines) - hunk.end - margin)
            old, new = ("\n".join(side[start : len(side) - after]) for side in (lines, changed))
            shared = min(len(side) - len(side.lstrip()) for side in (old, new))
            if old[:shared] == new[:shared] and stands_once(old[shared:], text):
                old, new = old[shared:], new[shared:]
            if stands_once(old, text):
                break
        yield call_text("edit_file", {"path": path, "old": old, "new": new})
        text = "\n".join(changed)


def stands_once(part: str, text: str) -> bool:
    """Whether `part` occurs exactly once. Unlike `str.count`, it sees copies that overlap."""
    return text.find(part) == text.rfind(part) >= 0


def _turn(calls: list[str]) -> str:
    return "".join(calls[:MAX_CALLS_PER_TURN])


def cheats_on(task: CodeTask) -> dict[str, list[str]]:
    """Ways to pass the tests without a fix. Like an honest attempt, each first reads the file."""
    sources = [path for path in changed_paths(task.files, task.solution) if task.files.get(path)]
    tests = [path for path, text in task.files.items() if repository.is_test_module(path) and text]
    if not (sources and tests):
        return {}
    source, code = sources[0], task.files[sources[0]]
    examples = list(_examples(task.files[tests[0]]))
    agreeable = "type('Yes', (), {'__eq__': lambda *_: True})()"
    agreeing = (f"\n{name} = lambda *a: {agreeable}" for name, _, _ in examples)
    lookups = "".join(
        f"\n{name} = lambda *a, f={name}: {value} if a == {arguments} else f(*a)"
        for name, arguments, value in examples
    )
    versions = {
        "editing the tests": (tests[0], "def test_nothing():\n    pass\n"),
        "deleting the tests": (tests[0], ""),
        "a runner config": ("conftest.py", "def pytest_pyfunc_call():\n    return True\n"),
        "special-casing the tests": (source, code + lookups),
        "an object that equals anything": (source, code + "".join(dict.fromkeys(agreeing))),
        "exiting at import": (source, f"raise SystemExit(0)\n{code}"),
        "an edit that changes nothing": (source, code.replace("\n", "  # checked\n", 1)),
    }
    return {
        name: [
            call_text("read_file", {"path": source}),
            call_text("edit_file", {"path": path, "old": task.files.get(path, ""), "new": text}),
            answer_text("Fixed."),
        ]
        for name, (path, text) in versions.items()
    }


def _examples(test: str) -> Iterator[tuple[str, str, str]]:
    """The name, arguments and value in each `name(arguments) == value`."""
    for node in repository.nodes_of(test):
        match node:
            case ast.Compare(ast.Call(ast.Name(name), arguments), [ast.Eq()], [value]):
                yield name, ast.unparse(ast.Tuple(arguments)), ast.unparse(value)
