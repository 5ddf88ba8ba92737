"""How the BM25 index scales from 100,000 passages to a million.

Passages are 100 made-up words with Zipf frequencies. Each measurement has its own process.
"""

import json
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter

import gymnasium as gym
import numpy as np

import mtrl  # noqa: F401 (registers the environments)

SIZES = (100_000, 1_000_000)
VOCABULARY = 500_000
QUERIES = 200


def write_files(folder: Path, size: int) -> None:
    """Each question is eight words of a passage, and its answer is that passage's title."""
    rng = np.random.default_rng(0)
    words = np.array([f"w{rank:x}" for rank in range(VOCABULARY)], dtype=object)
    cumulative = np.cumsum(1 / np.arange(20, VOCABULARY + 20))  # the first 20 would be stop words
    with (folder / "corpus.jsonl").open("w") as corpus, (folder / "qa.jsonl").open("w") as qa:
        for row in range(size):
            text = words[cumulative.searchsorted(rng.random(100) * cumulative[-1])]
            print(json.dumps({"id": row, "contents": f'"T{row}"\n{" ".join(text)}'}), file=corpus)
            if row % (size // QUERIES) == 0:
                print(json.dumps({"question": " ".join(text[:8]), "answer": f"T{row}"}), file=qa)


def measure(folder: Path) -> dict[str, float]:
    os.environ["MTRL_CACHE"] = str(folder / "cache")
    started = perf_counter()
    env = gym.make("mtrl/search-qa", data=folder / "qa.jsonl", corpus=folder / "corpus.jsonl")
    opened, seconds, found = perf_counter() - started, [], 0
    for task in range(QUERIES):
        messages, _ = env.reset(options={"task": task})
        call = {"name": "search", "arguments": {"query": messages[-1]["content"]}}
        started = perf_counter()
        *_, info = env.step(f"<tool_call>{json.dumps(call)}</tool_call>")
        seconds.append(perf_counter() - started)
        found += info["rewards"]["evidence"] > 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "open": opened,
        "step": median(seconds),
        "found": found / QUERIES,
        "peak": peak / (1e6 if sys.platform == "darwin" else 1e3),
    }


def figures(size: int) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        folder = Path(name)
        pool.submit(write_files, folder, size).result()
        first, again = (pool.submit(measure, folder).result() for _ in range(2))
        return {
            "first gym.make, s": first["open"],
            "its peak memory, MB": first["peak"],
            "later gym.make, s": again["open"],
            "median search step, ms": 1000 * again["step"],
            "index on disk, MB": sum(f.stat().st_size for f in folder.glob("cache/**/*")) / 1e6,
            "passage found": again["found"],
        }


if __name__ == "__main__":
    small, large = map(figures, SIZES)
    print(f"{'passages':<24}{SIZES[0]:>12,}{SIZES[1]:>12,}{'ratio':>8}")
    for label in small:
        ratio = large[label] / small[label]
        print(f"{label:<24}{small[label]:>12.2f}{large[label]:>12.2f}{ratio:>8.1f}")
