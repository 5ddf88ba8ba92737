"""Running test files. A result is a test's name, its error or "", and what it printed."""

import ast
import io
import os
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from types import FunctionType
from typing import Any

Result = tuple[str, str, str]
_MAX_CHARS = 500


def run(paths: list[str], needs_pytest: bool, reads_config: bool) -> list[Result]:
    """Plain test functions run without pytest, in a hundredth of the time of its start."""
    if not needs_pytest:
        return [result for path in paths for result in _run_file(path)]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import pytest

    recorder = _Recorder()
    options = ["--capture=sys", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--rootdir=."]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        pytest.main([*options, *([] if reads_config else ["-c", os.devnull]), *paths], [recorder])
    if errors.getvalue() and not recorder.results:
        return [("pytest", errors.getvalue().strip()[-_MAX_CHARS:], "")]
    return list(recorder.results.values())


class _Recorder:
    """A test has passed only if it is reported so: not if it was skipped, or never ran."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}

    def pytest_collection_finish(self, session: Any) -> None:
        self.results |= {item.nodeid: (item.nodeid, "it did not run", "") for item in session.items}

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = report.nodeid
        if not report.passed:
            marked = (line for line in report.longreprtext.split("\n") if line[:1] == "E")
            problem = "\n".join(line[1:].strip() for line in marked)[:_MAX_CHARS] or report.outcome
            self.results[name] = name, problem, report.capstdout[:_MAX_CHARS]
        elif report.when == "call" and self.results[name][1] == "it did not run":
            self.results[name] = name, "", report.capstdout[:_MAX_CHARS]


def _run_file(path: str) -> Iterator[Result]:
    names: dict[str, Any] = {"__name__": path}
    loading = _attempt(path, partial(_load, path, names))
    if loading[1]:
        yield loading
        return
    for name, test in list(names.items()):
        if name.startswith("test") and type(test) is FunctionType and test.__module__ == path:
            yield _attempt(name, test)


def _load(path: str, names: dict[str, Any]) -> None:
    """Each assert gets a message: its own text, and for an equality the value that it got."""
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        tree = ast.parse(file.read(), path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            message = repr(ast.unparse(node.test))
            if isinstance(node.test, ast.Compare):
                node.test.left = ast.NamedExpr(ast.Name("_got", ast.Store()), node.test.left)
                message += " + ', but got ' + repr(_got)"
            node.msg = ast.parse(message, mode="eval").body
    exec(compile(ast.fix_missing_locations(tree), path, "exec"), names)


def _attempt(name: str, test: Callable[[], Any]) -> Result:
    problem, printed = "", io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            test()
    except AssertionError as error:
        problem = f"expected {error}"
    except BaseException as error:
        problem = f"{type(error).__name__}: {error}"
    return name, problem[:_MAX_CHARS], printed.getvalue()[:_MAX_CHARS]
