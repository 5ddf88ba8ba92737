"""`math_equal` beside plain math-verify, on public samples: false accepts and false rejects.

python benchmarks/math_checker.py [--list] [FOLDER]

The folder, by default MTRL_TEST_DATA, holds gsm8k/, math500/ and hardverify_math/.
"""

import argparse
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from math_verify import parse, verify

from mtrl.rewards import math_equal

Case = tuple[str, str, bool]
"""A response, a gold answer, and whether they agree."""
_SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def references(solutions: list[str], golds: list[str]) -> Iterator[Case]:
    """Each against its own answer, and against the next one that is written differently."""
    for number, (solution, gold) in enumerate(zip(solutions, golds, strict=True)):
        yield solution, gold, True
        yield solution, next(other for other in golds[number:] + golds if other != gold), False


def samples(data: Path) -> dict[str, list[Case]]:
    gsm8k = [row["answer"] for row in _lines(data / "gsm8k" / "test.jsonl")]
    math = _lines(data / "math500" / "test.jsonl")
    hard = json.loads((data / "hardverify_math" / "HardVerify-Math.json").read_bytes())

    def hard_cases(rows: list[Any]) -> list[Case]:
        outputs = ("fn_output", True), ("tn_output", False)
        return [(rf"\boxed{{{r[k]}}}", r["ground_truth"], ok) for r in rows for k, ok in outputs]

    return {
        "GSM8K references": list(references(gsm8k, [s.rpartition("#### ")[2] for s in gsm8k])),
        "MATH references": list(
            references(*([r[k] for r in math] for k in ("solution", "answer")))
        ),
        "HardVerify-Math, even rows": hard_cases(hard[::2]),
        "HardVerify-Math, odd rows": hard_cases(hard[1::2]),
        "GSM8K model solutions": [
            (row[by]["solution"], row["ground_truth"].rpartition("A: ")[2], row[by]["is_correct"])
            for row in _lines(data / "gsm8k" / "example_model_solutions.jsonl")
            for by in _SOLVERS
        ],
    }


def plain_math_verify(response: str, gold: str) -> bool:
    """It finds no LaTeX that is not marked as such."""
    return bool(verify(parse(gold if "$" in gold else f"${gold}$"), parse(response)))


def mistakes(checker: Callable[[str, str], bool], cases: list[Case]) -> list[Case]:
    return [case for case in cases if checker(*case[:2]) != case[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=os.environ.get("MTRL_TEST_DATA"))
    parser.add_argument("--list", action="store_true", help="print math_equal's mistakes")
    arguments = parser.parse_args()
    if not (arguments.folder and arguments.folder.is_dir()):
        parser.error("give the folder of the samples, or set MTRL_TEST_DATA")
    logging.disable()
    print("| math_equal / math-verify | Wrong, right | False accepts | False rejects |")
    print("|---|---|---|---|")
    for name, cases in samples(arguments.folder).items():
        ours, theirs = (mistakes(checker, cases) for checker in (math_equal, plain_math_verify))
        counts = [
            [sum(case[2] == ok for case in of) for ok in (False, True)]
            for of in (cases, ours, theirs)
        ]
        (wrong, right), *made = counts
        cells = " | ".join(f"{a} / {b}" for a, b in zip(*made, strict=True))
        print(f"| {name} | {wrong:,}, {right:,} | {cells} |")
        for response, gold, ok in ours if arguments.list else ():
            print(f"  {'rejected' if ok else 'accepted'} {response[-70:]!r} for {gold[:70]!r}")


if __name__ == "__main__":
    main()
