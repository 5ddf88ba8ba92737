"""Starts from a solved prefix (arXiv 2506.17211), for a group in which every episode failed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from mtrl.errors import EnvFailure, warn_once
from mtrl.rollouts.pool import PooledEnv
from mtrl.rollouts.session import LEAST_SECONDS_FOR_A_CALL, EpisodeRequest


async def from_a_solved_prefix(
    failed: Sequence[EpisodeRequest], env: PooledEnv, seconds: float | None
) -> list[EpisodeRequest]:
    """As many episodes again, in which the expert takes some of the turns, but never the last."""
    env.seconds_for_a_call = lambda: seconds and max(seconds, LEAST_SECONDS_FOR_A_CALL)
    try:
        actions = await env.call(_solution, env.wrapped, failed[0])
    except EnvFailure as failure:
        warn_once(f"Warning: a group got no solved prefix, because {failure}.")
        return []
    if len(actions) < 2:
        return []
    rng = np.random.default_rng(failed[0].seed.spawn(1)[0])
    prefix = actions[: rng.integers(1, len(actions))]
    return [
        replace(
            start,
            member=start.member + len(failed),
            seed=start.seed.spawn(1)[0],
            journal=start.journal and start.journal.with_stem(f"{start.journal.stem}-prefixed"),
            prefix=prefix,
        )
        for start in failed
    ]


def _solution(env: gym.Env[Any, Any], start: EpisodeRequest) -> list[str]:
    """The expert's actions, or none if it fails too."""
    env.reset(seed=start.env_seed, options={"task": start.task})
    actions: list[str] = []
    while True:
        actions.append(env.get_wrapper_attr("demonstrate")())
        *_, terminated, truncated, info = env.step(actions[-1])
        if terminated or truncated:
            return actions if info["success"] else []
