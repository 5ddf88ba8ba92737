"""A local sandbox's start, and a call into a live one, beside a bare interpreter's start."""

import os
import subprocess
import sys
from statistics import median
from time import perf_counter

from mtrl.envs.sandbox.interface import SandboxOptions
from mtrl.envs.sandbox.pool import Session

_ROUNDS = 50


def main() -> None:
    session = Session(SandboxOptions())
    bare = [os.path.realpath(sys.executable), "-I", "-S", "-c", "pass"]
    actions = {
        "python -I -S -c pass": lambda: subprocess.run(bare, check=True),
        "A fresh sandbox, and its first call": lambda: session.run("x = 1"),
        "A call into a live one": lambda: session.run("print(x + 1)"),
        "Closing it": session.clear,
    }
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(_ROUNDS):
        for name, action in actions.items():
            started = perf_counter()
            action()
            seconds[name].append(perf_counter() - started)
    session.close()
    interpreter, fresh, *_ = seconds.values()
    medians = {name: median(own) for name, own in seconds.items()}
    medians["The first of a run, which starts the process that forks them"] = fresh[0]
    for name, own in medians.items():
        print(f"| {name} | {1e3 * own:.2f} ms | {own / median(interpreter):.2f} |")


if __name__ == "__main__":
    main()
