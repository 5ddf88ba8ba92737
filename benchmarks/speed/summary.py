"""From the figures of single steps to a workload's result, and to tables."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from benchmarks.speed.jobs import Figures


def seconds_of(step: Figures) -> float:
    return float(step["rollout_seconds"] + step["update_seconds"])


def summarise(ours: Sequence[Figures], theirs: Sequence[Figures]) -> Figures:
    """The sides draw other random numbers, so the ratio is also given per token of an episode."""
    # The machine has one rate, however its speed drifts between the processes.
    rate = fmean(step["matmul_rate"] for step in (*ours, *theirs))
    mtrl, trl = _side(ours, rate), _side(theirs, rate)
    speedup = trl["seconds"] / mtrl["seconds"]
    return {
        "speedup": speedup,
        "speedups": [seconds_of(b) / seconds_of(a) for a, b in zip(ours, theirs, strict=True)],
        "speedup_per_token": speedup * mtrl["tokens"] / trl["tokens"],
        "memory_ratio": mtrl["peak_memory_mb"] / trl["peak_memory_mb"],
        "pass_share_of_matmul": mtrl["update_flops"] / mtrl["pass_possible_flops"],
        "matmul_gflops": rate / 1e9,
        "mtrl": mtrl,
        "trl": trl,
    }


def _side(steps: Sequence[Figures], rate: float) -> Figures:
    """Means over the steps; of memory and of `ratio_gap`, the largest."""
    side: Figures = {name: fmean(step[name] for step in steps) for name in steps[0]}
    side |= {
        n: max(step[n] for step in steps) for n in ("peak_memory_mb", "ratio_gap") if n in side
    }
    seconds = seconds_of(side)
    return side | {
        "seconds": seconds,
        "episodes_per_second": side["episodes"] / seconds,
        "bandwidth_share": side["rollout_passes"]
        * side["seconds_to_read"]
        / side["rollout_seconds"],
        "distinct_share": side["distinct_tokens"] / side["tokens"],
        "step_share_of_matmul": (side["rollout_flops"] + side["update_flops"]) / seconds / rate,
        "update_share_of_matmul": side["update_flops"] / side["update_seconds"] / rate,
    }


_ROWS: dict[str, Callable[[Figures], str]] = {
    "Episodes per second": lambda side: f"{side['episodes_per_second']:.2f}",
    "Turns per episode": lambda side: f"{side['turns'] / side['episodes']:.1f}",
    "Tokens in the batch": lambda side: f"{side['tokens']:,.0f}",
    "Of them distinct": lambda side: f"{side['distinct_share']:.0%}",
    "Distinct tokens that the update needs": lambda side: f"{side['needed_in_update']:,.0f}",
    "Rollouts and rewards, s": lambda side: f"{side['rollout_seconds']:.1f}",
    "Update, s": lambda side: f"{side['update_seconds']:.1f}",
    "Tokens through the model, rollouts": lambda side: f"{side['rollout_model_tokens']:,.0f}",
    "Tokens through the model, update": lambda side: f"{side['update_model_tokens']:,.0f}",
    "Peak memory, MB": lambda side: f"{side['peak_memory_mb']:,.0f}",
    "Passes, rollouts": lambda side: f"{side['rollout_passes']:,.0f}",
    "Their memory-bandwidth floor, of the rollouts": lambda side: f"{side['bandwidth_share']:.0%}",
    "Useful share of the rate, step": lambda side: f"{side['step_share_of_matmul']:.0%}",
    "Useful share of the rate, update": lambda side: f"{side['update_share_of_matmul']:.0%}",
}


def table(results: Mapping[str, Figures]) -> str:
    every = results.values()
    rows = [
        ["**Speedup**", *(f"**{r['speedup']:.1f}×**" for r in every)],
        ["Step by step", *(", ".join(f"{s:.1f}" for s in r["speedups"]) for r in every)],
        ["Per token in the batch", *(f"{r['speedup_per_token']:.1f}×" for r in every)],
        *(
            [title, *(f"{cell(r['mtrl'])} / {cell(r['trl'])}" for r in every)]
            for title, cell in _ROWS.items()
        ),
        ["The same, mtrl's pass once warm", *(f"{r['pass_share_of_matmul']:.0%}" for r in every)],
        ["Matrix-multiply rate, GFLOP/s", *(f"{r['matmul_gflops']:,.0f}" for r in every)],
    ]
    return markdown(["mtrl / TRL", *results], rows)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
