"""What a reset, a command and a snapshot cost in mtrl/terminal, on its generated tasks."""

from collections import defaultdict
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import cast

import gymnasium as gym

from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv


def main(rounds: int = 50, turns: int = 300) -> None:
    seconds = defaultdict[str, list[float]](list)

    def timed(name: str, *actions: Callable[[], object]) -> None:
        started = perf_counter()
        for action in actions:
            action()
        seconds[name].append(perf_counter() - started)

    with gym.make("mtrl:mtrl/terminal", max_turns=turns + 9) as made:
        env = cast(ChatEnv, made.unwrapped)

        def write() -> None:
            env.step(call_text("bash", {"command": "echo a line >> notes.txt"}))

        def reset() -> None:
            env.reset(options={"task": 0})

        reset()  # builds the image
        # A sandbox starts with the first command, so a reset alone would show too little.
        for _ in range(rounds):
            timed("A reset, and the first command", reset, write)
            timed("A later command, and a snapshot", write, env.snapshot)
            timed("The verifier", lambda: env.step("Done."))
        reset()
        for _ in range(turns):
            write()
        snapshot = env.snapshot()
        for _ in range(max(1, rounds // 10)):
            timed(f"A restore to turn {turns}, and a command", lambda: env.restore(snapshot), write)
    for name, times in seconds.items():
        print(f"| {name} | {1e3 * median(times):.0f} ms |")


if __name__ == "__main__":
    main()
