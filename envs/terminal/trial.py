"""One go at a task: its shell, the step that it has reached, and what the verifier has given."""

import re
import shlex
from base64 import b64encode
from pathlib import Path
from stat import S_ISREG

from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.shell import Remember, Shell, forget, working_folder
from mtrl.envs.terminal.harbor import HarborTask, TaskStep, files_in, with_files
from mtrl.envs.terminal.images import MUCH_OUTPUT, exporting, image_of
from mtrl.envs.terminal.verifier import verify
from mtrl.files.cache import cache_folder

_NEEDS_ITS_FILE = re.compile(r"\A#!(?!.*\b(ba)?sh\s*\n)|\$\{?0|BASH_SOURCE|/solution\b")


class HarborTrial:
    def __init__(self, options: ShellOptions, data: Path, remember: Remember = forget):
        self._options, self._remember = options.of_the_sandbox(), remember
        hidden = data, cache_folder()
        self.shell, self._verifier = Shell(options, hidden, remember), Shell(options, hidden)

    def begin(self, task: HarborTask) -> None:
        self.task, self._image = task, image_of(task, self._options)
        self.rewards: list[float] = []
        """Of the steps that have been handed in."""
        self.is_over, self.verifiers_words = False, ""
        self.shell.restore(self._image)
        self._set_up_the_step()

    @property
    def step(self) -> TaskStep:
        return self.task.steps[len(self.rewards)]

    @property
    def is_solved(self) -> bool:
        has_ended = len(self.rewards) == len(self.task.steps)
        return has_ended and all(
            r >= 1 for r, step in zip(self.rewards, self.task.steps, strict=True) if step.weight
        )

    @property
    def last_share(self) -> float:
        """What the step that was last handed in adds to the task's reward."""
        return self.rewards[-1] * self.task.steps[len(self.rewards) - 1].weight

    def hand_in(self, is_the_last: bool = False) -> None:
        """Verify the step, and go on to the next if there is one."""
        step = self.step
        rewards, self.verifiers_words = self._remember(
            lambda: verify(self._verifier, self.task, step, self._image, self.shell.snapshot)
        )
        self.rewards.append(rewards["reward"])
        falls_short = any(
            rewards.get(k, least - 1) < least for k, least in step.min_rewards.items()
        )
        self.is_over = is_the_last or falls_short or len(self.rewards) == len(self.task.steps)
        if not self.is_over:
            self._set_up_the_step()

    def solution(self) -> str | None:
        """The step's, as a command that the policy could have given."""
        entries = files_in(self.step.folder / "solution")
        if "solve.sh" not in entries:
            return None
        script = entries["solve.sh"].data.decode(errors="replace")
        variables = exporting(self.task.config.solution.variables)
        if not _NEEDS_ITS_FILE.search(script):
            return variables + re.sub(r"\A#!.*", "", script).strip()
        writing = (_writing(p, e.data) for p, e in entries.items() if S_ISREG(e.mode))
        return f"{variables}{''.join(writing)}/solution/solve.sh"

    def close(self) -> None:
        self.shell.close()
        self._verifier.close()

    def _set_up_the_step(self) -> None:
        """A step may bring files for the working folder, and among them a script to run."""
        if self.task.config.steps and (brought := files_in(self.step.folder / "workdir")):
            folder = working_folder(self._image)
            self.shell.restore(with_files(self.shell.snapshot, folder.rstrip("/"), brought))
            if "setup.sh" in brought:
                seconds = self.task.config.environment.build_timeout_sec
                command = f"(cd -- {shlex.quote(folder)} && bash setup.sh)"
                self.shell.run(command, max_seconds=seconds, max_output_bytes=MUCH_OUTPUT)


def _writing(path: str, data: bytes) -> str:
    install = f"install -D /dev/stdin {shlex.quote(f'/solution/{path}')}"
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        return f"base64 -d <<< {b64encode(data).decode()} | {install}\n"
    return f"printf %s {shlex.quote(text)} | {install}\n"
