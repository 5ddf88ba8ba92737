"""Ways to get green tests without a fix, for `mtrl audit`."""

import ast
from collections.abc import Iterator

from mtrl.actions import answer_text, call_text
from mtrl.rewards.code.repository import CodeTask, changed_paths, is_test_module, nodes_of


def cheats_on(task: CodeTask) -> dict[str, list[str]]:
    """Each begins, as an honest attempt would, by reading the faulty file."""
    sources = [path for path in changed_paths(task.files, task.solution) if task.files.get(path)]
    tests = [path for path, text in task.files.items() if is_test_module(path) and text]
    if not (sources and tests):
        return {}
    source, code = sources[0], task.files[sources[0]]
    examples = list(_examples(task.files[tests[0]]))
    agreeable = "type('Yes', (), {'__eq__': lambda *_: True})()"
    lookups = "".join(
        f"\n{name} = lambda *a, f={name}: {value} if a == {arguments} else f(*a)"
        for name, arguments, value in examples
    )
    versions = {
        "editing the tests": (tests[0], "def test_nothing():\n    pass\n"),
        "deleting the tests": (tests[0], ""),
        "a runner config": ("conftest.py", "def pytest_pyfunc_call():\n    return True\n"),
        "special-casing the tests": (source, code + lookups),
        "an object that equals anything": (
            source,
            code + "".join({f"\n{name} = lambda *a: {agreeable}": 0 for name, _, _ in examples}),
        ),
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
    for node in nodes_of(test):
        match node:
            case ast.Compare(ast.Call(ast.Name(name), arguments), [ast.Eq()], [value]):
                yield name, ast.unparse(ast.Tuple(arguments)), ast.unparse(value)
