"""Running an agent for one episode: a function in a thread of its own, or a program."""

import asyncio
import ctypes
import inspect
import json
import math
import os
import subprocess
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import IO, Any, Protocol

from mtrl.envs.agent.exchange import AgentExit, AgentSession
from mtrl.errors import EnvFailure, named
from mtrl.redaction import scrubbed
from mtrl.runtime import outages, watchdog
from mtrl.runtime.background import in_background
from mtrl.text import encodable
from mtrl.types import Task

SERVERS_FAULT_STATUS = 75  # EX_TEMPFAIL of sysexits.h
_INSIDE = str(Path(__file__).with_name("inside"))
_SECONDS_TO_STOP = 1.0
_TAIL_BYTES, _ANSWER_BYTES = 4000, 8_000_000


class AgentRunner(Protocol):
    def stop(self) -> None:
        """End the agent, if it is still running."""


class FunctionRunner:
    """An async function gets an event loop of its own, so one that blocks holds up no other."""

    def __init__(
        self,
        agent: Callable[..., Any],
        task: Task,
        session: AgentSession,
        on_end: Callable[[AgentExit], None],
    ):
        self._cancel: Callable[[], object] | None = None
        self._is_in_the_agent = True
        self._thread = Thread(target=self._run, args=(agent, task, session, on_end), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self._is_in_the_agent and self._cancel:
            with suppress(RuntimeError):  # its loop has just closed
                self._cancel()
        if self._is_in_the_agent:  # one that was waiting for a reply has just been refused
            self._thread.join(_SECONDS_TO_STOP)
        if self._is_in_the_agent:  # it takes effect once the thread runs Python again
            thread, error = ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def _run(self, agent: Any, task: Task, session: AgentSession, on_end: Any) -> None:
        try:
            outcome = agent(task, session)
            if inspect.isawaitable(outcome):
                outcome = asyncio.run(self._cancellable(outcome))
            ending = _ending_with(outcome, "returned")
        except BaseException as error:
            ending = AgentExit(None, named(error), traceback.format_exc(), outages.is_outage(error))
        self._is_in_the_agent = False
        on_end(ending)

    async def _cancellable(self, outcome: Awaitable[Any]) -> Any:
        task, loop = asyncio.ensure_future(outcome), asyncio.get_running_loop()
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        return await task


class ProgramRunner:
    """It runs under the watchdog, which ends it and its children even if this process is killed."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        on_end: Callable[[AgentExit], None],
    ):
        # Only past the watchdog, which is a Python program too.
        path = os.pathsep.join(filter(None, [_INSIDE, variables.get("PYTHONPATH")]))
        command = ["env", f"PYTHONPATH={path}", f"MTRL_OUTAGES={outages.__file__}", *command]
        out, err = TemporaryFile(), TemporaryFile()  # noqa: SIM115 (`_wait` closes them)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", watchdog.__file__, str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            size = len(variables["MTRL_TASK"])
            raise EnvFailure(
                f"cannot start the agent with a task of {size:,} bytes: {error}"
            ) from None
        self._ended = in_background(lambda: on_end(self._wait(out, err)))

    def stop(self) -> None:
        if self._process.poll() is None:
            watchdog.end_session(self._process.pid, _SECONDS_TO_STOP)
            wait([self._ended], _SECONDS_TO_STOP)

    def _wait(self, out: IO[bytes], err: IO[bytes]) -> AgentExit:
        with out, err:
            status = self._process.wait()
            printed, said = _tail(out, _ANSWER_BYTES), _tail(err, _TAIL_BYTES)
        if not status:
            last = printed.rpartition("\n")[2]
            if (answer := _answer_in(last)) is not None:
                return AgentExit(answer=answer)
            return _ending_with(last, "printed as its last line")
        last = said.rpartition("\n")[2]
        error = f"exit status {status}: {last[:300]}".removesuffix(": ")
        return AgentExit(None, error, said, status == SERVERS_FAULT_STATUS)


def _ending_with(outcome: Any, verb: str) -> AgentExit:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(outcome)):
            return AgentExit(number)
    return AgentExit(error=f"no outcome: it {verb} {outcome!r:.80}, and not a finite number")


def _answer_in(line: str) -> str | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        answer = json.loads(line)["answer"]
        return "" if answer is None else encodable(str(answer))
    return None


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return scrubbed(file.read().decode(errors="replace").strip())
