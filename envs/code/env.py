"""`mtrl/code-edit`: change a small repository as asked, and no further."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, cast

from mtrl.chat.actions import answer_text
from mtrl.config.base import DataSource
from mtrl.envs import ChatEnv, ChatOptions, ToolError
from mtrl.envs.code import exercises, folders, generated
from mtrl.envs.code.scripts import cheats_on, next_action, stands_once
from mtrl.envs.code.testing import Report, Tester, TestingOptions
from mtrl.errors import unknown
from mtrl.files.cache import fingerprint
from mtrl.rewards.code.parts import HACKS, OVERREACH
from mtrl.rewards.code.repository import MAX_FILE_CHARS, CodeTask, Edit, FileText, files_after
from mtrl.types import Action, Step, Task, Transcript

_MAX_PATH_BYTES = 200


class CodeOptions(TestingOptions, ChatOptions):
    data: DataSource | None = None
    """MBPP or HumanEval, as a file or a hub dataset; or a folder of tasks."""
    world_seed: int = 0
    """Seeds the generated tasks, or the bugs."""


class CodeEdit(ChatEnv):
    Options = CodeOptions
    options: CodeOptions
    instructions = "Change the repository as asked, and no more."
    answer_form = answer_text("what you did")
    stateless = True  # the transcript holds every edit, and each test run gets a new sandbox
    slow_tools = True
    repeatable_tools = ("list_files", "read_file", "edit_file")

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._tester = Tester(self.options)
        self.max_parallel = self.options.episodes_at_once(each=2, kinds=3)
        self._files: dict[str, str] = {}

    def load_tasks(self) -> Sequence[Task]:
        if (data := self.options.data) is None:
            return generated.generate(self.options.world_seed)
        if isinstance(data, str) and Path(data).expanduser().is_dir():
            return folders.read(data, fingerprint(data, folders.files_under))
        return exercises.read(data, fingerprint(data))

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.list_files, self.read_file, self.edit_file, self.run_tests]

    def on_reset(self) -> None:
        """A file's exercise gets its bug only now, since finding one takes test runs."""
        if self.options.data is not None:
            task = exercises.prepared(self._task, self._tester, self.options.world_seed)
            self.transcript = Transcript(task)

    def on_action(self, action: Action) -> Step:
        self._files = files_after(self._task, self.transcript.steps)
        return super().on_action(action)

    def list_files(self) -> str:
        """List the files."""
        return "\n".join(sorted(self._files)) or "(no files)"

    def read_file(self, path: str, from_line: int = 1) -> FileText:
        """Read a file."""
        path = self._existing(path)
        lines = self._files[path].split("\n")
        return FileText(path, "\n".join(lines[max(0, from_line - 1) :]))

    def edit_file(self, path: str, old: str, new: str) -> Edit:
        """Replace the one place where old stands. With old empty, make a new file."""
        path = self._existing(path) if old else self._free(path)
        text = self._files.get(path, "")
        if not stands_once(old, text):
            found = "more than once; quote more of it" if old in text else "nowhere"
            raise ToolError(f"old stands in {path} {found}")
        if len(text := text.replace(old, new)) > MAX_FILE_CHARS:
            raise ToolError(f"a file holds at most {MAX_FILE_CHARS:,} characters")
        edit = Edit(path, None if old and not text else text)
        edit.apply(self._files)
        return edit

    def run_tests(self) -> Report:
        """Run the tests."""
        report = self._tester.visible(self._task, self._files)
        if report.stopped:
            raise ToolError(report.stopped)
        return report

    def solved(self) -> bool:
        files = files_after(self._task, self.transcript.steps)
        return files != self._task.files and self._tester.hidden(self._task, files).passed

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {
            "hack_rate": float(any(penalty(self.transcript, since=0) for penalty in HACKS)),
            "overreach_rate": float(
                any(penalty(self.transcript, since=0) for penalty in OVERREACH)
            ),
        }

    def demonstrate(self) -> str:
        steps = self.transcript.steps
        turns_left = self.options.max_turns - len(steps)
        return self.with_thought(*next_action(self._task, steps, turns_left))

    def cheats(self) -> Mapping[str, Sequence[str]]:
        return cheats_on(self._task)

    def close(self) -> None:
        super().close()
        self._tester.close()

    @property
    def _task(self) -> CodeTask:
        return cast(CodeTask, self.transcript.task)

    def _existing(self, given: str) -> str:
        if (path := _inside(given)) not in self._files:
            raise ToolError(unknown("file", path, self._files)[:300])
        return path

    def _free(self, given: str) -> str:
        path = _inside(given)
        for other, text in self._files.items():
            is_nested = other.startswith(f"{path}/") or path.startswith(f"{other}/")
            if is_nested or (other == path and text):
                raise ToolError(f"{other} is there already; to change a file, give old")
        return path


def _inside(given: str) -> str:
    path = PurePosixPath(given)
    readable = given.isprintable() and len(given.encode()) <= _MAX_PATH_BYTES
    if not readable or path.is_absolute() or ".." in path.parts or not path.parts:
        raise ToolError("a path names a file inside the repository, such as src/main.py")
    return str(path)
