"""A running total, whose tools can kill the process that they run in."""

import os
import signal
from pathlib import Path

from mtrl.envs import ChatEnv, ChatOptions, Task
from mtrl.errors import warn_once


class TallyOptions(ChatOptions):
    folder: str
    """It gets the file `posts`. A file `fuse` in it kills one process, at a third turn."""
    slow: bool = False
    declared: bool = True
    """Whether it says that `add` may run again."""


class Tally(ChatEnv):
    Options = TallyOptions

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.slow_tools, self.folder = self.options.slow, Path(self.options.folder)
        self.repeatable_tools = ("add",) if self.options.declared else None

    def load_tasks(self):
        return [Task(str(n), f"Count to {n}.", (str(n),)) for n in range(20)]

    def tools(self):
        return [self.add, self.post, self.die]

    def on_reset(self):
        self.total = 0

    def add(self) -> int:
        self.total += int(self.np_random.integers(1, 9))
        self._burn_the_fuse()
        return self.total

    def post(self) -> str:
        self._burn_the_fuse()
        with (self.folder / "posts").open("a") as posts:
            posts.write(f"{os.getpid()}\n")
        warn_once("Warning: the post is slow.")
        return "sent"

    def die(self) -> str:
        os.kill(os.getpid(), signal.SIGKILL)

    def on_reply(self, text):
        if text == "crash":
            raise KeyError(text)
        return super().on_reply(text)

    def own_score(self):
        return self.total / 100

    def _burn_the_fuse(self):
        if len(self.transcript.steps) == 2:
            try:
                (self.folder / "fuse").unlink()
            except FileNotFoundError:
                return
            self.die()
