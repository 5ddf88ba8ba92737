"""Finding TRL's fastest settings. Only those that leave its result alone are tried."""

import sys
from itertools import cycle, islice

from benchmarks.speed.jobs import Keys, StepFailed, take_step

ROWS = "per_device_train_batch_size"
_SIZES = (1, 2, 4, 8, 16, 32, 64)


def generations(batch_tokens: int, on_cpu: bool) -> dict[str, Keys]:
    ways: dict[str, Keys] = {"generate": {}, "static": {"cache_implementation": "static"}}
    continuous = {"use_transformers_continuous_batching": True}
    if not on_cpu:
        return ways | {"continuous": continuous}
    for tokens in (128, 256):  # on a CPU, its attention is dense over all that run at a time
        # Small pages let more be shared. Unsized, the cache would take half of the memory.
        sizes = {"page_size": 16, "num_blocks": batch_tokens // 16, "max_batch_tokens": tokens}
        ways[f"continuous-{tokens}"] = continuous | {
            "transformers_continuous_batching_config": sizes
        }
    return ways


def fastest(env: str, keys: Keys, ways: dict[str, Keys], on_cpu: bool) -> Keys:
    """Generation and the update do not affect each other, so each trial tries a setting of both."""
    episodes = keys["tasks_per_step"] * keys["group_size"] // keys.get("updates_per_step", 1)
    sizes = [rows for rows in _SIZES[: 3 if on_cpu else None] if episodes % rows == 0]
    rollouts, updates = [], []
    for way, rows in islice(zip(cycle(ways), cycle(sizes)), max(len(ways), len(sizes))):
        try:
            step = take_step(env, keys, ways[way] | {ROWS: rows})
        except StepFailed as failure:  # a large micro-batch may not fit
            print(f"Passed over: {failure}", file=sys.stderr)
            continue
        rollouts.append((1e3 * step["rollout_seconds"] / step["tokens"], way))
        updates.append((1e3 * step["update_seconds"] / step["tokens"], rows))
        tried = f"{rollouts[-1][0]:.2f} with {way}, {updates[-1][0]:.2f} with {rows} at a time"
        print(f"TRL's ms for a token: {tried}", file=sys.stderr)
    if not rollouts:
        raise StepFailed("TRL failed with every setting")
    return ways[min(rollouts)[1]] | {ROWS: min(updates)[1]}
