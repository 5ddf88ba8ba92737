"""Where the branches of a group begin."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from mtrl.rollouts.episode_request import EpisodeRequest, Snapshot

_MIN_TRUNKS = 2
_EPISODES_PER_TRUNK = 3
Trunks = Sequence[Sequence[Snapshot]]
"""For each trunk, its state before every turn but the first."""


def trunk_count(group_size: int) -> int:
    return max(_MIN_TRUNKS, group_size // _EPISODES_PER_TRUNK)


def unbiased_branches(starts: Sequence[EpisodeRequest], trunks: Trunks) -> list[EpisodeRequest]:
    """The branches of a state must not depend on what happened in it, or after it.

    So the first trunk gets none, and only says how deep they may be. A branch whose trunk ended
    before its depth moves on to a later trunk, and after the last one it is not played.
    """
    if not (starts and trunks):
        return []
    pilot, *others = trunks
    depths = np.random.default_rng(starts[0].seed.spawn(1)[0]).permutation(max(1, len(pilot)))
    places = cycle((depth, first) for first in range(len(others)) for depth in depths)
    branches = []
    for start, (depth, first) in zip(starts, places, strict=False):
        if trunk := next((other for other in others[first:] if depth < len(other)), None):
            branches.append(replace(start, snapshot=trunk[depth]))
    return branches
