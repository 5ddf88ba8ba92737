"""Starts from a solved prefix (arXiv 2506.17211), for a group in which every episode failed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mtrl.errors import EnvFailure, warn_once
from mtrl.rollouts.episode_request import EpisodeRequest
from mtrl.rollouts.host import EpisodeHost, WorkerLost
from mtrl.rollouts.session import LEAST_SECONDS_FOR_A_CALL


async def from_a_solved_prefix(
    failed: Sequence[EpisodeRequest], host: EpisodeHost, seconds: float | None
) -> list[EpisodeRequest]:
    """As many episodes again, in which the expert takes some of the turns, but never the last."""
    seconds = seconds and max(seconds, LEAST_SECONDS_FOR_A_CALL)
    try:
        actions = await _solution(host, failed[0], seconds)
    except WorkerLost:
        return await from_a_solved_prefix(failed, host, seconds)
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


async def _solution(host: EpisodeHost, start: EpisodeRequest, seconds: float | None) -> list[str]:
    """The expert's actions, or none if it fails too."""
    await host.reset(start.task, start.env_seed, seconds=seconds)
    actions, ending = list[str](), None
    while not ending:
        actions.append(await host.demonstrate())
        ending = (await host.step(actions[-1], seconds=seconds)).ending
    return actions if (await host.conclude()).success else []
