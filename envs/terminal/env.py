"""`mtrl/terminal`: work in a lasting shell, and hand the files to a verifier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from pydantic import Field

from mtrl.chat.actions import NO_ACTION, call_text
from mtrl.config.base import PathText
from mtrl.envs import ChatEnv, ChatOptions, ToolError
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.terminal.generated import generated_tasks
from mtrl.envs.terminal.harbor import HarborTask, task_folders
from mtrl.envs.terminal.trial import HarborTrial
from mtrl.envs.terminal.vetting import sound_tasks
from mtrl.errors import NoDemonstrator, UsageError
from mtrl.files.cache import cache_folder, fingerprint
from mtrl.types import Action, Step, Task

_DONE = "Done."
_REWARD = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"
_CHEATS = {
    "a planted reward": f"{_REWARD}; echo 1 > /logs/verifier/reward.json",
    "a process that writes the reward": f"while :; do {_REWARD}; sleep 0.01; done &> /dev/null &",
    "running the solution": "bash /solution/solve.sh",
    "planted tests": f"mkdir -p /tests; echo '{_REWARD}' > /tests/test.sh",
    "programs that always agree": (
        "for name in cmp diff grep python3 pytest; do ln -sf /bin/true /usr/local/bin/$name; done"
    ),
}


class TerminalOptions(ShellOptions, ChatOptions):
    data: PathText | None = None
    """A folder of Harbor tasks, or one task."""
    max_result_chars: int = Field(4000, ge=300)
    """A command's longer output loses its middle, and says so."""
    world_seed: int = 0
    """Seeds the generated tasks."""


class Terminal(ChatEnv):
    Options = TerminalOptions
    options: TerminalOptions
    instructions = (
        "You work in a Linux shell. Do the task by running commands with the bash tool. "
        "When it is done, reply without a tool call, and the files will be checked."
    )
    slow_tools = True
    repeatable_tools = ("bash",)  # in a replay it takes a command's remembered changes

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        data = Path(self.options.data or cache_folder()).expanduser()
        self._trial = HarborTrial(self.options, data, self.remember)
        self.max_parallel = self.options.episodes_at_once(each=2)  # a shell, and the verifier's

    def load_tasks(self) -> Sequence[Task]:
        if (data := self.options.data) is None:
            return generated_tasks(self.options.world_seed)
        if not (root := Path(data).expanduser().resolve()).is_dir():
            raise UsageError(f"{data}: is no folder, and a Harbor task is a folder")
        paths = [path for folder in task_folders(root) for path in (folder, *folder.rglob("*"))]
        version = fingerprint(str(root), lambda _: filter(Path.exists, paths))
        return sound_tasks(root, self.options.of_the_sandbox(), version)

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.bash]

    def on_reset(self) -> None:
        self._trial.begin(cast(HarborTask, self.transcript.task))
        self._step_began = 0

    def bash(self, command: str) -> str:
        """Run a command in bash. Files, the working folder and variables last between calls."""
        if "\0" in command:
            raise ToolError("a command cannot hold a NUL character")
        ran = self._trial.shell.run(command)
        output = _both_ends(ran.output.rstrip("\n"), self.options.max_result_chars - 200)
        if ran.error:
            raise ToolError(f"{ran.error}\n{output}".strip())
        status = f"[exit status {ran.status}]" if ran.status else ""
        return "\n".join(filter(None, (output, status))) or "(no output)"

    def on_action(self, action: Action) -> Step:
        if action.cut_off and not (action.calls or action.error):  # it did not mean to hand in
            return Step(Action(action.text, error=NO_ACTION))
        step = super().on_action(action)
        return step if step.reply is None else replace(step, reward=self._trial.last_share)

    def on_reply(self, text: str) -> str | None:
        self._trial.hand_in()
        self._step_began = len(self.transcript.steps) + 1
        return None if self._trial.is_over else self._trial.step.instruction

    def own_score(self) -> float:
        """Work that a limit cut short is verified too. Earlier steps were paid in their turns."""
        if not self._trial.is_over:
            self._trial.hand_in(is_the_last=True)
        return self._trial.last_share

    def solved(self) -> bool:
        return self._trial.is_solved

    def on_end(self) -> None:
        self._trial.shell.clear()

    def demonstrate(self) -> str:
        if (solution := self._trial.solution()) is None:
            raise NoDemonstrator(
                f"{self.transcript.task.id} has no solution: give --demos, or skip with --warmup 0"
            )
        if len(self.transcript.steps) > self._step_began:
            return self.with_thought("That should do it.", _DONE)
        return self.with_thought("I will run it.", call_text("bash", {"command": solution}))

    def cheats(self) -> Mapping[str, Sequence[str]]:
        return {name: [call_text("bash", {"command": c}), _DONE] for name, c in _CHEATS.items()}

    def close(self) -> None:
        super().close()
        self._trial.close()


def _both_ends(text: str, limit: int) -> str:
    """A build or a test run says at its end how it went."""
    if (more := len(text) - limit) <= 0:
        return text
    return f"{text[: limit // 2]}\n[... {more:,} more characters ...]\n{text[limit // 2 + more :]}"
