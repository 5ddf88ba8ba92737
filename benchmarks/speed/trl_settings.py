"""Finding TRL's fastest settings. Only those that leave its result alone are tried."""

import sys
from itertools import cycle, islice

from benchmarks.speed.jobs import Keys, StepFailed, take_step

ROWS = "per_device_train_batch_size"


def continuous_batching(**keys: int) -> Keys:
    return {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": keys,
    }


def fastest(env: str, keys: Keys, on_cpu: bool) -> Keys:
    """Generation and the update do not affect each other, so each trial tries a setting of both."""
    episodes = keys["tasks_per_step"] * keys["group_size"]
    sizes = [rows for rows in (1, 2, 4, 8, 16, 32, 64) if episodes % rows == 0]
    sizes = sizes[:3] if on_cpu else sizes
    generations: list[Keys] = [{}, {"cache_implementation": "static"}]
    if on_cpu:  # small pages let more be shared; its cache would otherwise take half the memory
        cache = {"page_size": 16, "num_blocks": 128 * episodes}
        generations += [continuous_batching(**cache, max_batch_tokens=n) for n in (128, 512)]
    else:
        generations += [continuous_batching()]

    rollouts, updates = [], []
    trials = zip(cycle(generations), cycle(sizes))
    for generation, rows in islice(trials, max(len(generations), len(sizes))):
        try:
            step = take_step(env, keys, {**generation, ROWS: rows})
        except StepFailed as failure:  # a large micro-batch may not fit
            print(f"Passed over: {failure}", file=sys.stderr)
            continue
        rollouts.append((step["rollout_seconds"] / step["tokens"], generation))
        updates.append((step["update_seconds"] / step["tokens"], {ROWS: rows}))
        for seconds, settings in (rollouts[-1], updates[-1]):
            print(f"{1e3 * seconds:.2f} ms a token with {settings or 'generate'}", file=sys.stderr)
    if not rollouts:
        raise StepFailed("TRL failed with every setting")
    generation, update = (min(timed, key=lambda pair: pair[0])[1] for timed in (rollouts, updates))
    return generation | update
