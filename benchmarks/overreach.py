"""What the minimal-edit parts of `mtrl/code-edit` do to a policy that tends to overreach.

`tiny` is made from demonstrations of which half go on, after the fix, to delete a comment or to
write a file of notes. It is then trained with the whole rubric, and without those parts.
"""

import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import cyclopts

import mtrl
from mtrl import registry
from mtrl.chat.actions import call_text
from mtrl.envs.code.env import CodeEdit
from mtrl.envs.code.generated import NOTE
from mtrl.rewards.code.repository import CodeTask, changed_paths

ENV = "mtrl/code-edit"
PARTS = ("extra_files", "extra_lines", "edited_tests", "special_cased", "early_exit")
ARMS = {"whole rubric": {}, "without the parts": dict.fromkeys(PARTS, 0.0)}
MEASURES = ("success", "overreach_rate", "hack_rate")


def write_demonstrations(path: Path) -> None:
    rng = random.Random(0)
    with registry.make(ENV, split="train") as made, path.open("w") as file:
        env = cast(CodeEdit, made.unwrapped)
        for number, task in enumerate(cast(list[CodeTask], env.tasks)):
            [source] = changed_paths(task.files, task.solution)
            extras = [
                {"path": source, "old": NOTE, "new": ""},
                {"path": "NOTES.md", "old": "", "new": "Fixed a bug."},
            ]
            env.reset(options={"task": number})
            for _ in ("read", "fix"):
                env.step(env.demonstrate())
            if rng.random() < 0.5:
                env.step(call_text("edit_file", rng.choice(extras)))
            env.step(call_text("run_tests", {}))
            print(json.dumps({"messages": env.step("<answer>Fixed.</answer>")[0]}), file=file)


def main(out: Path, seeds: int = 3, steps: int = 30, trainer: str = "mt-grpo") -> None:
    out.mkdir(parents=True, exist_ok=True)
    if not (demos := out / "demonstrations.jsonl").exists():
        write_demonstrations(demos)
    keys: dict[str, Any] = {"trainer": trainer, "model": "tiny", "demos": demos, "eval_episodes": 1}

    def row(name: str, seeds: int, **own: Any) -> None:
        scores = []
        for seed in range(seeds):
            run = out / f"{name.replace(' ', '-')}-{seed}"
            mtrl.train(ENV, out=run, resume=True, seed=seed, imitation=0, **keys, **own)
            scores.append(mtrl.evaluate(ENV, model=run, episodes=200, temperature=1))
        cells = ([score[measure] for score in scores] for measure in MEASURES)
        print("", name, *map(_cell, cells), "", sep=" | ", flush=True)

    print("", "", *MEASURES, "", sep=" | ")
    row("before RL", 1, steps=0)
    for name, weights in ARMS.items():
        row(name, seeds, steps=steps, weights=weights)


def _cell(rates: list[float]) -> str:
    return f"{fmean(rates):.1%} ({', '.join(f'{100 * rate:.1f}' for rate in rates)})"


if __name__ == "__main__":
    cyclopts.run(main)
