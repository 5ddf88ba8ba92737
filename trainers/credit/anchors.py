"""Credit from other visits to the same state: GiGPO (arXiv 2505.10978)."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from mtrl.chat.actions import message_text
from mtrl.trainers.credit.groups import Advantages, standardise
from mtrl.types import Episode


def gigpo(group: Sequence[Episode], scale: bool, coef: float, discount: float) -> Advantages:
    """A turn gets z(R) + coef * z(G), where

        R is the sum of its episode's rewards, compared over the group's episodes,
        G is its discounted return, compared over the group's turns that saw the same observation.

    That observation is the turn's *anchor*. One that no other turn saw adds nothing.
    """
    by_episode = standardise([episode.reward for episode in group], scale)
    advantages = [[z] * len(e.turns) for z, e in zip(by_episode, group, strict=True)]
    returns: dict[Hashable, dict[tuple[int, int], float]] = defaultdict(dict)
    for i, episode in enumerate(group):
        to_go, anchors = episode.outcome_reward, anchors_of(episode)
        for k, turn in reversed(list(enumerate(episode.turns))):
            to_go += turn.reward
            if not turn.copied:
                returns[anchors[k]][i, k] = to_go
            to_go *= discount
    for visits in returns.values():
        for (i, k), z in zip(visits, standardise(list(visits.values()), scale), strict=True):
            advantages[i][k] += coef * z
    return advantages


def anchors_of(episode: Episode) -> Sequence[Hashable]:
    """What the environment said before each turn, so that a return to the start is recognised.

    Where the messages are not those of one chat, as with sub-agents, a turn's new tokens stand in.
    """
    anchors, heard = [], list[str]()
    for message, is_a_turn in episode.sampled_messages():
        if is_a_turn:
            anchors.append(tuple(heard))
            heard = []
        elif message["role"] != "system":
            heard.append(message_text(message))
    if len(anchors) == len(episode.turns) and "continued_rate" not in episode.metrics:
        return anchors
    return [tuple(turn.prompt_ids) for turn in episode.turns]
