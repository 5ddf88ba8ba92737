"""Credit from comparing the episodes of a group, which all played one task."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from mtrl.types import Episode

STD_EPSILON = 1e-4
_ROUNDING_NOISE = 1e-9

Advantages = list[list[float]]
"""For each episode, for each of its turns."""


@dataclass(frozen=True)
class Options:
    scale: bool = True
    leave_one_out: bool = False
    turn_coef: float = 1.0
    discount: float = 1.0

    def z(self, values: Sequence[float]) -> list[float]:
        return standardise(values, self.scale, self.leave_one_out)

    def fading(self, episode: Episode) -> list[float]:
        """Each turn's share in what the episode ends with: discount ^ the turns after it."""
        return [self.discount**later for later in reversed(range(len(episode.turns)))]


def standardise(
    values: Sequence[float], scale: bool = True, leave_one_out: bool = False
) -> list[float]:
    """z(x) = (x - mean) / (sample std + 1e-4). A constant group gives exact zeros.

    Without `scale` it is Dr. GRPO's; with `leave_one_out` the mean is that of the others (RLOO).
    """
    if max(values) - min(values) <= _ROUNDING_NOISE:
        return [0.0] * len(values)
    mean, divisor = fmean(values), stdev(values) + STD_EPSILON if scale else 1.0
    if leave_one_out:
        divisor *= (len(values) - 1) / len(values)
    centred = (value - mean for value in values)
    return [value / divisor if abs(value) > _ROUNDING_NOISE else 0.0 for value in centred]


def outcome_only(group: Sequence[Episode], options: Options) -> Advantages:
    """Every turn gets z(O), with O the outcome rewards."""
    return _by_episode(group, [episode.outcome_reward for episode in group], options)


def merged(group: Sequence[Episode], options: Options) -> Advantages:
    """Every turn gets z of the sum of all the episode's rewards."""
    return _by_episode(group, [episode.reward for episode in group], options)


def two_turn_rule(group: Sequence[Episode], options: Options) -> Advantages:
    """arXiv 2505.11821 (v1), for any number of turns.

    With O the outcome rewards and T the rewards of turn k across the whole group (0 for an
    episode that is already over), turn k gets

        z(O) + turn_coef * z(T)    if the environment replied to it,
        z(T + O)                   if it gave the final answer.

    On two turns this is the paper's rule, where a final answer has no turn reward. On more, it
    gives a turn no credit for the turn rewards after it.
    """
    outcomes = [episode.outcome_reward for episode in group]
    advantages = outcome_only(group, options)
    for k in range(max(len(episode.turns) for episode in group)):
        rewards = [e.turns[k].reward if k < len(e.turns) else 0.0 for e in group]
        by_turn = options.z(rewards)
        by_both = options.z([t + o for t, o in zip(rewards, outcomes, strict=True)])
        for i, episode in enumerate(group):
            if k < len(episode.turns) and episode.turns[k].got_reply:
                advantages[i][k] += options.turn_coef * by_turn[i]
            elif k < len(episode.turns):
                advantages[i][k] = by_both[i]
    return advantages


def scored_groups(episodes: Iterable[Episode], skip_invalid: bool = False) -> list[list[Episode]]:
    """The episodes that count, by group and role. The others enter neither baseline nor loss.

    Those that began with the expert's turns are compared only with each other.
    """
    groups = defaultdict(list)
    for episode in episodes:
        excluded = skip_invalid and any(turn.invalid for turn in episode.turns)
        if episode.turns and not episode.failure and not excluded:
            groups[episode.group, episode.role, episode.expert_turns].append(episode)
    return [groups[key] for key in sorted(groups)]


def _by_episode(group: Sequence[Episode], rewards: list[float], options: Options) -> Advantages:
    pairs = zip(group, options.z(rewards), strict=True)
    return [[share * value for share in options.fading(episode)] for episode, value in pairs]
