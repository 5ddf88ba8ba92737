"""`math_equal`."""

from decimal import Decimal
from functools import lru_cache

from mtrl.rewards.math import workers
from mtrl.rewards.math.extraction import final_answer, marked_answer
from mtrl.rewards.math.notation import plain_number, tidy

MAX_ANSWER_CHARS = 1000


def math_equal(response: str, gold: str | float) -> bool:
    """Whether the response's final answer is `gold`. It works from any thread, and never hangs.

    The final answer is the last `\\boxed{}`; else a last line after `####`, `A:` or `Answer:`;
    else the whole response, if that is one formula. `gold` may be a whole solution too.
    """
    gold = gold if isinstance(gold, str) else format(Decimal(str(gold)), "f")
    return same_answer(final_answer(response), marked_answer(gold) or gold)


def same_answer(answer: str, gold: str) -> bool:
    return max(len(answer), len(gold)) <= MAX_ANSWER_CHARS and _same(tidy(answer), tidy(gold))


@lru_cache(maxsize=4096)  # a group's episodes often agree
def _same(answer: str, gold: str) -> bool:
    if not (answer and gold):
        return False
    if answer == gold:
        return True
    ours, theirs = plain_number(answer), plain_number(gold)
    if ours is None or theirs is None or "/" in answer:
        return workers.compare(answer, gold)
    return ours == theirs
