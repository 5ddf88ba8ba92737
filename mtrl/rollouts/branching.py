"""Spending a group's episodes on branches, so that later turns have siblings too.

A quarter of a group, and at least two, are *trunks* that play from the beginning. Each of the
others starts at a turn boundary of a trunk and plays to its own end. However many turns the task
has, a group thus samples no more episodes than without branching, and none of the shared past.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

from mtrl.rollouts.player import Boundary, Player, Start

_EPISODES_PER_TRUNK = 4
_MIN_TRUNKS = 2

Play = Callable[[Sequence[Start]], list[Player]]


def play_branching(groups: Sequence[Sequence[Start]], play: Play, at_once: int) -> list[Player]:
    """Only `at_once` groups at a time, since their trunks stay cached until the branches end."""
    firsts = range(0, len(groups), at_once)
    return [player for n in firsts for player in _play_groups(groups[n : n + at_once], play)]


def _play_groups(groups: Sequence[Sequence[Start]], play: Play) -> list[Player]:
    count = max(_MIN_TRUNKS, len(groups[0]) // _EPISODES_PER_TRUNK)
    trunks = play([replace(s, keeps_boundaries=True) for group in groups for s in group[:count]])
    branches = []
    for number, group in enumerate(groups):
        own = trunks[number * count : (number + 1) * count]
        boundaries = [b for trunk in own if not trunk.episode.failure for b in trunk.boundaries]
        branches += _spread(group[count:], boundaries)
    players = trunks + play(branches)
    for trunk in trunks:
        trunk.context.in_use = False
    return sorted(players, key=lambda player: player.episode.group)


def _spread(starts: Sequence[Start], boundaries: Sequence[Boundary]) -> list[Start]:
    """Evenly, in random order. Once each boundary has a branch, the beginning gets one."""
    if not starts:
        return []
    order = starts[0].rng.spawn(1)[0].permutation(len(boundaries))
    places = [*(boundaries[index] for index in order), None]
    return [replace(start, boundary=at) for start, at in zip(starts, cycle(places), strict=False)]
