"""Running a task's tests on a version of its repository, always in fresh sandboxes.

Hidden tests get one sandbox, and the agent's code another. Calls and their results are carried
between the two as data, so the code cannot read those tests, or touch what reports on them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from threading import Lock
from time import monotonic
from typing import Any

from pydantic import Field

from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.envs.sandbox.pool import Session
from mtrl.rewards.code.repository import CodeTask, Files, is_test, is_test_module

_MAX_MESSAGE_BYTES = 8_000_000
_SHOWN_FAILURES = 5
_INSTALL = """
import sys, types
sys.modules["_mtrl"] = _mtrl = types.ModuleType("_mtrl")
for name, source in {sources!r}:
    sys.modules["_mtrl." + name] = module = types.ModuleType("_mtrl." + name)
    module.__package__ = "_mtrl"
    setattr(_mtrl, name, module)
    exec(source, vars(module))
"""


class TestingOptions(SandboxOptions):
    max_grading_seconds: float = Field(60, gt=0, le=3600)
    """The time limit of all hidden tests. Each call into the code has `max_seconds`."""


@dataclass(frozen=True)
class Report:
    results: tuple[tuple[str, str, str], ...] = ()
    """Each test's name, its error or "", and what it printed."""
    stopped: str | None = None
    """Why the run did not finish."""

    @property
    def passed(self) -> bool:
        return bool(self.results) and not any(error for _, error, _ in self.results)

    def __str__(self) -> str:
        failures = [f"{name} failed: {error}" for name, error, _ in self.results if error]
        lines = [self.stopped] if self.stopped else failures[:_SHOWN_FAILURES]
        printed = [f"{name} printed: {out.rstrip()}" for name, _, out in self.results if out]
        count = f"{len(self.results) - len(failures)} of {len(self.results)} tests passed."
        return "\n".join([*lines, *printed[:_SHOWN_FAILURES], *([] if self.stopped else [count])])


class _Stopped(Exception):
    pass


@dataclass
class _Memo:
    lock: Lock = field(default_factory=Lock)
    report: Report | None = None


@lru_cache(maxsize=4096)
def _memo(*key: Any) -> _Memo:
    """A group's episodes often make the same edit, and at the same moment."""
    return _Memo()


class Tester:
    def __init__(self, options: TestingOptions):
        self._options = options
        output_bytes = max(options.max_output_bytes, _MAX_MESSAGE_BYTES)
        roomy = options.model_copy(update={"max_output_bytes": output_bytes})
        # The hidden tests may work for long between two calls into the code.
        seconds = max(options.max_seconds, options.max_grading_seconds)
        self._alone, self._subject = Session(options), Session(roomy)
        self._examiner = Session(roomy.model_copy(update={"max_seconds": seconds}))

    def visible(self, task: CodeTask, files: Files) -> Report:
        """The repository's own tests as they now are, in one sandbox with the code."""
        return self._once(self._run_visible, task, files)

    def hidden(self, task: CodeTask, files: Files) -> Report:
        return self._once(self._run_hidden, task, files)

    def close(self) -> None:
        for session in (self._alone, self._examiner, self._subject):
            session.close()

    def _once(self, run: Callable[[CodeTask, Files], str], task: CodeTask, files: Files) -> Report:
        memo = _memo(run.__name__, self._options.model_dump_json(), task, frozenset(files.items()))
        with memo.lock:
            if memo.report is None:
                try:
                    memo.report = _report(run(task, files))
                except _Stopped as stop:
                    memo.report = Report(stopped=str(stop))
                finally:
                    for session in (self._alone, self._examiner, self._subject):
                        session.clear()
            return memo.report

    def _run_visible(self, task: CodeTask, files: Files) -> str:
        if not (paths := _test_files(files)):
            return '{"results": []}'
        results = f"_mtrl.runners.run({paths!r}, {task.needs_pytest}, reads_config=True)"
        report = f"print('\\n' + __import__('json').dumps({{'results': {results}}}))"
        return _last_line(self._alone, _setup(files, "runners") + report)

    def _run_hidden(self, task: CodeTask, files: Files) -> str:
        deadline = monotonic() + (seconds := self._options.max_grading_seconds)
        known = {**task.files, **task.solution}
        tests = {path: text for path, text in task.solution.items() if is_test(path)}
        data = {p: text for p, text in files.items() if p in known and not p.endswith(".py")}
        _last_line(self._subject, _setup(files, "wire", "subject"))
        setup = _setup({**data, **tests, **task.hidden}, "wire", "runners", "examiner")
        arguments = _test_files(task.hidden), task.needs_pytest, _modules(known)
        line = _last_line(self._examiner, f"{setup}_mtrl.examiner.begin{arguments!r}")
        while line.startswith("["):
            if monotonic() > deadline:
                raise _Stopped(f"the tests ran for more than {seconds:g} s")
            reply = _last_line(self._subject, f"_mtrl.subject.serve({line!r})")
            line = _last_line(self._examiner, f"_mtrl.examiner.resume({reply!r})")
        return line


def _test_files(files: Files) -> list[str]:
    return sorted(filter(is_test_module, files))


def _modules(files: Files) -> list[str]:
    """The task's modules. A file that the agent adds is not listed, so it cannot fake a library."""
    names = set()
    for path in files:
        if path.endswith(".py") and not is_test(path):
            parts = PurePosixPath(path).with_suffix("").parts
            for module in (parts, parts[1:] if parts[0] == "src" else ()):
                names |= {".".join(module[: n + 1]) for n in range(len(module))}
    return sorted(names)


def _setup(files: Files, *modules: str) -> str:
    return f"{_installing('workspace', *modules)}_mtrl.workspace.lay_out({dict(files)!r})\n"


@cache
def _installing(*modules: str) -> str:
    folder = Path(__file__).parent / "inside"
    return _INSTALL.format(sources=[(m, (folder / f"{m}.py").read_text("utf-8")) for m in modules])


def _last_line(session: Session, code: str) -> str:
    execution = session.run(code)
    if execution.error is not None:
        raise _Stopped(execution.error)
    return execution.output.rstrip("\n").rpartition("\n")[2]


def _report(line: str) -> Report:
    """The agent's code may have written the line, if the tests were the visible ones."""
    try:
        return Report(tuple((str(a), str(b), str(c)) for a, b, c in json.loads(line)["results"]))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _Stopped("the tests ended without a report") from None
