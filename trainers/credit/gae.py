"""Credit from a critic's values: generalised advantage estimation (arXiv 1506.02438)."""

from collections.abc import Sequence

from mtrl.types import Episode


def gae(
    rewards: Sequence[float],
    values: Sequence[float],
    final_value: float,
    discount: float,
    lambda_: float,
) -> list[float]:
    """Backwards: delta = r + discount * V(next) - V, and A = delta + discount * lambda * A(next).

    `final_value` is 0 after a termination, and the last observation's value after a truncation.
    """
    advantages, advantage, next_value = [], 0.0, final_value
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + discount * next_value - value + discount * lambda_ * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def step_rewards(
    episode: Episode, by_token: bool, with_turns: bool, with_outcome: bool
) -> list[float]:
    """A reward for each turn, or each sampled token: a turn's own goes to its last token.

    What the environment wrote is no step, so it takes no reward and no discount.
    """
    rewards = []
    for turn in episode.turns:
        rewards += [0.0] * (len(turn.ids) - 1 if by_token else 0)
        rewards.append(turn.reward if with_turns else 0.0)
    if with_outcome:
        rewards[-1] += episode.outcome_reward
    return rewards
