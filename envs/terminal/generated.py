"""Small tasks that need only bash and the basic Unix programs, written as Harbor folders."""

import inspect
import random
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from mtrl.envs.tasks.made_up import words
from mtrl.envs.terminal.harbor import HarborTask, read_task, task_folders
from mtrl.envs.terminal.images import cached

_EACH = 12
_TEST = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
Files = dict[str, str]


@dataclass(frozen=True)
class _Job:
    instruction: str
    solution: str
    probe: str
    """A command that shows whether it is done."""
    expected: str


def generated_tasks(seed: int) -> tuple[HarborTask, ...]:
    folder = cached("generated", seed, inspect.getsource(sys.modules[__name__]))
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _write_all(draft := folder.with_suffix(".draft"), random.Random(seed))
            draft.rename(folder)
    return _read(folder)


@cache
def _read(root: Path) -> tuple[HarborTask, ...]:
    return tuple(read_task(folder, folder.name) for folder in task_folders(root))


def _write_all(root: Path, rng: random.Random) -> None:
    names = words(rng, "bdfgklmnprstvz", "aeiou", "bdklmnrstv", "aeiou")
    for kind, make in _KINDS.items():
        for number in range(_EACH):
            given, jobs = make(rng, names)
            texts = {f"environment/app/{path}": text for path, text in given.items()}
            texts["environment/Dockerfile"] = "FROM debian:stable-slim\nWORKDIR /app\nCOPY app .\n"
            texts["task.toml"] = f'[metadata]\ncategory = "{kind}"\n'
            for count, job in enumerate(jobs, 1):
                place = f"steps/{count}/" if len(jobs) > 1 else ""
                texts["task.toml"] += f'\n[[steps]]\nname = "{count}"\n' if place else ""
                texts[f"{place}instruction.md"] = f"{job.instruction}\n"
                texts[f"{place}solution/solve.sh"] = f"#!/bin/bash\n{job.solution}\n"
                holds = f'[ "$({job.probe})" = {shlex.quote(job.expected.strip())} ]'
                texts[f"{place}tests/test.sh"] = _TEST.format(holds)
            for path, text in texts.items():
                (file := root / f"{kind}-{number:02}" / path).parent.mkdir(
                    parents=True, exist_ok=True
                )
                file.write_text(text)


def _count(rng: random.Random, names: Iterator[str]) -> tuple[Files, list[_Job]]:
    log, level = f"{next(names)}.log", rng.choice(["ERROR", "WARNING"])
    levels = rng.choices(["ERROR", "WARNING", "INFO"], k=rng.randint(40, 200))
    job = _Job(
        f"Count the lines of {log} that contain {level}, and write the number to count.txt.",
        f"grep -c {level} {log} > count.txt",
        "xargs < count.txt",
        str(levels.count(level)),
    )
    return {log: "".join(f"{each} request {n}\n" for n, each in enumerate(levels))}, [job]


def _replace(rng: random.Random, names: Iterator[str]) -> tuple[Files, list[_Job]]:
    file, old, new = f"{next(names)}.conf", next(names), next(names)
    text = f"host = {old}\nport = {rng.randint(1024, 9999)}\nbackup = {old}.{old}.test\n"
    job = _Job(
        f"In {file}, replace every {old} with {new}.",
        f"sed -i s/{old}/{new}/g {file}",
        f"cat {file}",
        text.replace(old, new),
    )
    return {file: text}, [job]


def _delete(rng: random.Random, names: Iterator[str]) -> tuple[Files, list[_Job]]:
    folder, (unwanted, *wanted) = next(names), rng.sample(["tmp", "bak", "txt", "csv"], 3)
    places = folder, f"{folder}/{next(names)}"
    paths = [f"{place}/{next(names)}.{end}" for place in places for end in (unwanted, *wanted)]
    job = _Job(
        f"Delete every .{unwanted} file in the folder {folder} and its subfolders, and no other.",
        f"find {folder} -name '*.{unwanted}' -delete",
        f"find {folder} -type f | LC_ALL=C sort",
        "\n".join(sorted(path for path in paths if not path.endswith(unwanted))),
    )
    return dict.fromkeys(paths, "data\n"), [job]


def _add_up(rng: random.Random, names: Iterator[str]) -> tuple[Files, list[_Job]]:
    file, columns = f"{next(names)}.csv", rng.sample(["price", "weight", "stock"], 3)
    rows, chosen = [rng.sample(range(100), 3) for _ in range(30)], rng.randrange(3)
    job = _Job(
        f"Add up the column {columns[chosen]} of {file}, and write the sum to sum.txt.",
        f'awk -F, \'NR == 1 {{for (i = 1; i <= NF; i++) if ($i == "{columns[chosen]}") c = i}} '
        f"NR > 1 {{s += $c}} END {{print s}}' {file} > sum.txt",
        "xargs < sum.txt",
        str(sum(row[chosen] for row in rows)),
    )
    return {file: "{},{},{}\n".format(*columns) + "".join(f"{a},{b},{c}\n" for a, b, c in rows)}, [
        job
    ]


def _sort_and_move(rng: random.Random, names: Iterator[str]) -> tuple[Files, list[_Job]]:
    file, folder, entries = f"{next(names)}.txt", next(names), [next(names) for _ in range(5)]
    lines, ordered = rng.sample(entries * 2, 10), "\n".join(sorted(entries))
    first = _Job(
        f"Write the lines of {file} to sorted.txt, sorted and without duplicates.",
        f"sort -u {file} > sorted.txt",
        "cat sorted.txt",
        ordered,
    )
    second = _Job(
        f"Now move sorted.txt into a new folder called {folder}.",
        f"mkdir {folder} && mv sorted.txt {folder}",
        f"[ -e sorted.txt ] || cat {folder}/sorted.txt",
        ordered,
    )
    return {file: "\n".join(lines) + "\n"}, [first, second]


_KINDS: dict[str, Callable[[random.Random, Iterator[str]], tuple[Files, list[_Job]]]] = {
    "count": _count,
    "replace": _replace,
    "delete": _delete,
    "add-up": _add_up,
    "two-steps": _sort_and_move,
}
