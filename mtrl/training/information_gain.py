"""A turn reward that needs no evidence labels: information gain (IGPO, arXiv 2510.14967)."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from math import exp
from statistics import fmean

from mtrl.chat.actions import answer_text
from mtrl.chat.renderers.base import Renderer, message_of
from mtrl.errors import UsageError
from mtrl.rows import Row
from mtrl.trainers.algorithms.base import Algorithm
from mtrl.types import Episode, Task, context_ids

REWARD = "information_gain"


def require_answers(tasks: Sequence[Task]) -> None:
    if lacking := next((task for task in tasks if not task.answers), None):
        raise UsageError(f"information_gain needs each task's answer, and {lacking.id} has none")


def reward_information_gain(episodes: Sequence[Episode], algorithm: Algorithm) -> None:
    """A turn earns the rise in the probability of the right answer, had the policy answered next.

    That probability is the geometric mean over the answer's tokens, under the weights of this step.
    """
    scored = [episode for episode in episodes if episode.turns and not episode.failure]
    rows = [_rows(episode, episode.answers[0], algorithm) for episode in scored]
    measured = iter(algorithm.learner.measure([row for states in rows for row in states]))
    for episode, states in zip(scored, rows, strict=True):
        beliefs = [exp(fmean(next(measured))) for _ in states]
        for turn, (before, after) in zip(episode.turns, pairwise(beliefs), strict=False):
            gain = algorithm.config.information_gain * (after - before)
            turn.rewards = turn.rewards | {REWARD: gain}  # a branch shares its trunk's dict


def _rows(episode: Episode, answer: str, algorithm: Algorithm) -> list[Row]:
    """One for each state in which the policy took a turn, while the answer fits the context."""
    rows, limit = [], algorithm.policy.max_positions
    goes_on = [episode.next_turn] if episode.next_turn and episode.ending == "segment" else []
    for k, turn in enumerate([*episode.turns, *goes_on]):
        context = context_ids(episode.turns[:k], turn)
        opening, ids = _answer_ids(algorithm.policy.renderer, turn.prompt_ids, answer)
        whole = context + opening + ids
        if limit and len(whole) > limit:
            break
        rows.append(Row(whole, list(range(len(whole) - len(ids), len(whole)))))
    return rows


def _answer_ids(renderer: Renderer, prompt: list[int], answer: str) -> tuple[list[int], list[int]]:
    """The tokens of an answering turn before the answer itself, and those of the answer."""
    full, empty = (
        renderer.written(prompt, [message_of("assistant", answer_text(text))], 0)
        for text in (answer, "")
    )
    start = min(_shared(full, empty), len(full) - 1)
    after = _shared(full[start:][::-1], empty[start:][::-1])
    return full[:start], full[start : max(start + 1, len(full) - after)]


def _shared(first: list[int], second: list[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
