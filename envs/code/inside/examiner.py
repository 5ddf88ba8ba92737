"""The side that holds the tests. Each call ends by printing a line: a request, or the results."""

import json
import sys
from contextlib import redirect_stdout
from queue import SimpleQueue
from threading import Thread

from . import remote, runners

_lines: SimpleQueue[str] = SimpleQueue()
_replies: SimpleQueue[str] = SimpleQueue()


def begin(paths: list[str], needs_pytest: bool, remote_modules: list[str]) -> None:
    """The tests run in a thread, which waits across calls for the other sandbox's replies."""
    real_output = sys.stdout

    def exchange(request: str) -> str:
        with redirect_stdout(real_output):
            _lines.put(request)
            return _replies.get()

    def run() -> None:
        try:
            runner = runners.run_with_pytest if needs_pytest else runners.run_plainly
            results = runner(paths)
        except BaseException:  # a traceback could end on a line of the agent's choosing
            results = []
        _lines.put(json.dumps({"results": results}))

    sys.meta_path.insert(0, remote.Importer(remote_modules, exchange))
    Thread(target=run, daemon=True).start()
    print("\n" + _lines.get())


def resume(reply: str) -> None:
    _replies.put(reply)
    print("\n" + _lines.get())
