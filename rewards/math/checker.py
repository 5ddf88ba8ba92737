"""`math_equal`. It compares formulas in other processes, because SymPy may never return."""

import os
from decimal import Decimal
from functools import lru_cache
from pathlib import Path

from mtrl.errors import EnvFailure
from mtrl.rewards.math.notation import final_answer, marked_answer, plain_number, tidy
from mtrl.rewards.math.units import only_one_is_in_dollars
from mtrl.runtime.subprocesses import SubprocessPool

MAX_ANSWER_CHARS = 1000
SECONDS = 3.0
_SYMBOLIC = Path(__file__).with_name("symbolic.py")  # importing it would load SymPy here too
_workers = SubprocessPool(_SYMBOLIC, "equal", min(4, os.cpu_count() or 1), needs_packages=True)


def math_equal(response: str, gold: str | float) -> bool:
    """Whether the response's final answer is `gold`. It works from any thread, and never hangs.

    The final answer is the last `\\boxed{}`; else a last line after `####`, `A:` or `Answer:`;
    else the whole response, if that is one formula. `gold` may be a whole solution too.
    """
    gold = gold if isinstance(gold, str) else format(Decimal(str(gold)), "f")
    return same_answer(final_answer(response), marked_answer(gold) or gold)


def same_answer(answer: str, gold: str) -> bool:
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARS:
        return False
    return not only_one_is_in_dollars(answer, gold) and _same(tidy(answer), tidy(gold))


@lru_cache(maxsize=4096)  # a group's episodes often agree
def _same(answer: str, gold: str) -> bool:
    if not (answer and gold):
        return False
    if answer == gold:
        return True
    ours, theirs = plain_number(answer), plain_number(gold)
    if ours is not None and theirs is not None and "/" not in answer:
        return ours == theirs
    try:
        return bool(_workers.call(SECONDS, answer, gold))
    except (TimeoutError, ChildProcessError):  # an answer that cannot be settled is wrong
        return False
    except OSError as error:
        raise EnvFailure("the math checker did not start; is math-verify installed?") from error
