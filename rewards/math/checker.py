"""`math_equal`, and the processes in which it compares formulas."""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from threading import BoundedSemaphore, Timer

from mtrl.errors import EnvFailure
from mtrl.rewards.math.notation import final_answer, marked_answer, plain_number, tidy
from mtrl.rewards.math.units import only_one_is_in_dollars

MAX_ANSWER_CHARS = 1000
SECONDS = 3.0
_MAX_WORKERS = 4


def math_equal(response: str, gold: str | float) -> bool:
    """Whether the response's final answer is `gold`. It works from any thread, and never hangs.

    The final answer is the last `\\boxed{}`; else a last line after `####`, `A:` or `Answer:`;
    else the whole response, if that is one formula. `gold` may be a whole solution too.
    """
    gold = gold if isinstance(gold, str) else format(Decimal(str(gold)), "f")
    return same_answer(final_answer(response), marked_answer(gold) or gold)


def same_answer(answer: str, gold: str) -> bool:
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARS:
        return False
    return not only_one_is_in_dollars(answer, gold) and _same(tidy(answer), tidy(gold))


@lru_cache(maxsize=4096)  # a group's episodes often agree
def _same(answer: str, gold: str) -> bool:
    if not (answer and gold):
        return False
    if answer == gold:
        return True
    ours, theirs = plain_number(answer), plain_number(gold)
    if ours is None or theirs is None or "/" in answer:
        return _workers.compare(answer, gold)
    return ours == theirs


class _Worker:
    """A process that compares answers. Unlike a thread, it can be ended if it takes too long."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mtrl.rewards.math.symbolic"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            text=True,
            start_new_session=True,
        )
        if self._read() != "ready":
            self.close()
            raise EnvFailure("the math checker did not start; is math-verify installed?")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def compare(self, answer: str, gold: str) -> bool:
        """An answer that it cannot settle in time is wrong."""
        timer, verdict = Timer(SECONDS, self._process.kill), ""
        timer.start()
        try:
            print(json.dumps([answer, gold, SECONDS]), file=self._process.stdin, flush=True)
            verdict = self._read()
        finally:
            timer.cancel()
            if not verdict:
                self.close()
        return verdict == "true"

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError, ValueError):
            self._process.communicate()

    def _read(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline().strip()


class _Workers:
    def __init__(self) -> None:
        self.forget()

    def compare(self, answer: str, gold: str) -> bool:
        with self._places:
            worker = self._take()
            verdict = worker.compare(answer, gold)
            self._idle.append(worker)
        return verdict

    def forget(self) -> None:
        self._idle: list[_Worker] = []
        self._places = BoundedSemaphore(min(_MAX_WORKERS, os.cpu_count() or 1))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Worker:
        with suppress(IndexError):
            while True:
                if (worker := self._idle.pop()).alive:
                    return worker
        return _Worker()


_workers = _Workers()
atexit.register(_workers.close)
if hasattr(os, "register_at_fork"):  # a child would read its parent's replies
    os.register_at_fork(after_in_child=_workers.forget)
