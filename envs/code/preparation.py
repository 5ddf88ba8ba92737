"""Making a task playable: its solution passes, and what the agent gets has a bug that fails."""

import io
import logging
import random
import tokenize
from collections.abc import Iterator
from dataclasses import replace

from mtrl.envs.code.exercises import SOURCE, Exercise
from mtrl.envs.code.testing import Tester
from mtrl.errors import EnvFailure
from mtrl.rewards.code.repository import CodeTask, syntax_tree

_warned: set[str] = set()
_PAIRS = "+ -, * //, += -=, *= +=, < <=, > >=, == !=, and or, min max, any all, True False, & |"
_ONE_WAY = "/ *, % //, ** *, << >>, >> <<, ^ |, upper lower, lower upper, break continue, sum max"
_SWAPS = {
    **dict(pair.split() for pair in _ONE_WAY.split(", ")),
    **{b: a for a, b in map(str.split, _PAIRS.split(", ")[::-1])},
    **dict(pair.split() for pair in _PAIRS.split(", ")),
    "not": "",
}
_MAX_SWAPS_TRIED = 12


def prepared(task: CodeTask, tester: Tester, seed: int) -> CodeTask:
    """An exercise gets its bug here. The tester remembers its runs, so only the first is slow."""
    if not (report := tester.hidden(task, task.solution)).passed:
        raise _unplayable(task, f"its solution fails its hidden tests: {report}")
    if isinstance(task, Exercise):
        return _with_a_bug(task, tester, seed)
    if tester.hidden(task, task.files).passed:
        raise _unplayable(task, "its hidden tests pass before any change")
    return task


def _with_a_bug(task: Exercise, tester: Tester, seed: int) -> CodeTask:
    """Best is one that the visible checks show, and that special-casing them does not cure."""
    rng = random.Random(f"{seed} {task.id}")
    versions = faulty_versions(task.solution[SOURCE], task.first_line, rng)
    candidates = [{**task.files, SOURCE: version} for version in versions]
    for enough in (all, any):
        for files in candidates:
            results = tester.hidden(task, files).results  # none if it loops for ever
            if results and enough(error for _, error, _ in results):
                return replace(task, files=files)
    raise _unplayable(task, "its tests catch none of the bugs that were tried")


def _unplayable(task: CodeTask, reason: str) -> EnvFailure:
    message = f"the task {task.id} is left out, since {reason}"
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("mtrl").warning("Note: %s", message)
    return EnvFailure(message)


def faulty_versions(source: str, first_line: int, rng: random.Random) -> Iterator[str]:
    """Each with one token changed, from `first_line` on. The last ones each forget a `return`."""
    lines = source.split("\n")
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    swaps, returns = [], []
    for token in (token for token in tokens if token.start[0] >= first_line):
        if token.string in _SWAPS:
            swaps.append((token, _SWAPS[token.string]))
        elif token.string.isdecimal():
            swaps.append((token, str(abs(int(token.string) + rng.choice((-1, 1))))))
        elif token.string == "return":
            returns.append((token, ""))
    rng.shuffle(swaps)
    for token, wrong in swaps[:_MAX_SWAPS_TRIED] + returns[::-1][:_MAX_SWAPS_TRIED]:
        (number, start), (_, end) = token.start, token.end
        line = lines[number - 1]
        changed = line[:start] + wrong + (line[end:] if wrong else line[end:].lstrip())
        version = "\n".join([*lines[: number - 1], changed, *lines[number:]])
        if syntax_tree(version):
            yield version
