"""Write InterCode-Bash as Harbor tasks: python scripts/convert_intercode.py SOURCE OUT

SOURCE holds InterCode's nl2bash_fs_N.json and setup_nl2b_fs_N.sh. Each gold command runs in the
sandbox, without a network. If it changes files, the task is to make the same changes. If it only
prints, the task is to save the same words. A gold that can give no such test is left out.
"""

import argparse
import re
import shlex
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mtrl.envs.sandbox.inside.files import Snapshot
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.shell import Shell
from mtrl.envs.terminal.harbor import MAX_TEXT_CHARS, read_task
from mtrl.envs.terminal.images import image_of
from mtrl.errors import UsageError
from mtrl.files.decoding import read_text
from mtrl.files.documents import parse_json

_OPTIONS = ShellOptions(max_seconds=3)
_ANSWER = "/tmp/answer.txt"
_USES_THE_NETWORK = re.compile(r"\b(curl|wget|dig|ping|nslookup|ssh|scp)\s")
_ORDERS = re.compile(r"\b(sort|tac|head|tail|cat|sed|od|join|ls -\w*[tS])\b")
# Files that are dated by the build would make commands such as ls -l differ between builds.
_DOCKERFILE = """FROM ubuntu:24.04
COPY setup.sh /tmp/
RUN touch /tmp/start && sleep 0.1; bash /tmp/setup.sh; \\
    find /testbed /system -newer /tmp/start -exec touch -h -t 202306011200 {} +; rm /tmp/*
"""
_OBSERVE = r"""#!/bin/bash
# The files outside the system's folders. An archive counts by its names.
export LC_ALL=C
system='/\(bin\|boot\|dev\|etc\|lib.*\|logs\|proc\|run\|sbin\|solution\|sys\|tests\|tmp\|usr\|var\)'
walk() { find / -mindepth 1 -regex "$system" -prune -o "$@"; }
archive='.*\.\(tar\|tgz\|gz\|bz2\|zip\)'
{
  walk -printf '%p %y %m %l\n'
  walk -type f ! -regex "$archive" -exec md5sum {} +
  walk -type f -regex "$archive" -exec tar -tf {} \;
} 2> /dev/null | sort
"""
_TEST = """#!/bin/bash
if bash /tests/observe.sh | cmp -s - /tests/expected.txt; then echo 1; else echo 0; fi \\
  > /logs/verifier/reward.txt
"""


@dataclass(frozen=True)
class _Effect:
    listing: str = ""
    words: str = ""
    """What the gold prints, if it changes no file."""
    fault: str = ""


def convert(source: Path, out: Path) -> dict[str, list[str]]:
    """The names of the tasks, by what became of them."""
    outcomes = defaultdict[str, list[str]](list)
    if not (files := sorted(source.glob("nl2bash_fs_*.json"))):
        raise UsageError(f"{source}: holds no nl2bash_fs_N.json")
    with closing(Shell(_OPTIONS)) as shell:
        for file in files:
            number = file.stem.rpartition("_")[2]
            script = source / f"setup_nl2b_fs_{number}.sh"
            common = {
                "task.toml": f'[metadata]\ncategory = "fs{number}"\n[verifier]\ntimeout_sec = 30\n',
                "environment/Dockerfile": _DOCKERFILE,
                "environment/setup.sh": read_text(script, MAX_TEXT_CHARS)
                if script.exists()
                else "",
                "instruction.md": "Nothing.",
                "tests/test.sh": _TEST,
            }
            with TemporaryDirectory() as folder:
                _write(Path(folder), common)
                image = image_of(read_task(Path(folder), file.stem), _OPTIONS)
            rows = _rows_of(file)
            # A second round, later, finds the golds that depend on the clock or on chance.
            rounds = [[_effect_of(gold, shell, image) for _, gold in rows] for _ in range(2)]
            for index, (query, gold) in enumerate(rows):
                effect, again = (effects[index] for effects in rounds)
                name = f"fs{number}-{index:02}"
                if fault := effect.fault or "gives another result each time" * (effect != again):
                    outcomes[f"left out, because the gold {fault}"].append(name)
                else:
                    _write(out / name, common | _task(query, gold, effect))
                    outcomes["written"].append(name)
    return outcomes


def _effect_of(gold: str, shell: Shell, image: Snapshot) -> _Effect:
    if _USES_THE_NETWORK.search(gold):
        return _Effect(fault="needs a network")
    shell.restore(image)
    before = shell.run(f"bash -c {shlex.quote(_OBSERVE)}").output
    ran = shell.run(f"(\n{gold}\n) > {_ANSWER}")
    if ran.error or (ran.status and ran.output):
        return _Effect(fault="passes a limit" if ran.error else "reports an error")
    if (after := shell.run(f"bash -c {shlex.quote(_OBSERVE)}").output) != before:
        return _Effect(listing=after)
    words = shell.run(f"export LC_ALL=C; {_reading_the_answer(gold)}").output
    if ran.output or not words:
        return _Effect(fault="reports an error" if ran.output else "prints and changes nothing")
    return _Effect(listing=after, words=words)


def _task(query: str, gold: str, effect: _Effect) -> dict[str, str]:
    observe = _OBSERVE
    if effect.words:
        query += f"\n\nSave the output, and nothing else, to {_ANSWER}."
        gold, observe = _saved(gold), f"{observe}{_reading_the_answer(gold)}\n"
    return {
        "instruction.md": f"{query}\n",
        "solution/solve.sh": f"#!/bin/bash\n{gold}\n",
        "tests/observe.sh": observe,
        "tests/expected.txt": effect.listing + effect.words,
    }


def _reading_the_answer(gold: str) -> str:
    """Spaces never count, and the order of lines only where the gold gives them one."""
    words = f"tr -s '[:blank:]' ' ' < {_ANSWER} | sed 's/^ //; s/ $//; /^$/d'"
    return words if _ORDERS.search(gold) else f"{words} | sort"


def _saved(gold: str) -> str:
    return (
        f"({gold}) > {_ANSWER}" if re.search(r"&&|\|\||[^\\];|>", gold) else f"{gold} > {_ANSWER}"
    )


def _rows_of(file: Path) -> list[tuple[str, str]]:
    rows = parse_json(read_text(file, MAX_TEXT_CHARS), file)
    try:
        return [(row["query"].strip(), row["gold"].strip()) for row in rows]
    except (TypeError, KeyError, AttributeError):
        raise UsageError(f"{file}: must be a list of objects with a query and a gold") from None


def _write(folder: Path, texts: dict[str, str]) -> None:
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    try:
        for outcome, names in convert(**vars(parser.parse_args())).items():
            print(f"{len(names)} {outcome}" + f": {' '.join(names)}" * (outcome != "written"))
    except UsageError as error:
        parser.error(str(error))
