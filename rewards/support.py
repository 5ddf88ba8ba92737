"""Rubric parts for `mtrl/support`.

Each of its tools returns the order as it then stands. A task's id is the number of the order in
question, and `info["expected"]` is that order as it should end up.
"""

import re
from functools import partial
from itertools import dropwhile
from typing import Any

from mtrl.chat.actions import without_thinking
from mtrl.rewards.tool_use import first_time
from mtrl.types import Step, Task, Transcript

_REFUSES = re.compile(
    r"\b(cannot|can ?not|(ca|could|wo|does|is)n['’]t|unable|declin\w+|den(y|ied)|reject\w+|refus\w+"
    r"|ineligible|no longer|too late|not (be |been )?(allow|permit|possible|eligible|able)\w*)\b",
    re.I,
)
_CONFIRMS = re.compile(
    r"\b(done|cancell?ed|refunded|changed|updated|processed|issued|approved|granted|completed?"
    r"|confirmed|all set|taken care of|will (now )?(be sent|be shipped|be delivered|ship|go))\b",
    re.I,
)


def looked_up(transcript: Transcript) -> float:
    """1 for the first look-up of the customer's order."""
    return first_time(transcript, partial(looks_up_the_order, transcript.task))


def resolved(transcript: Transcript) -> float:
    """1 for first granting or declining as the policy says, unless it has been broken by then."""
    return 0.0 if any(violations(transcript)) else first_time(transcript, _changed_orders)


def broke_the_policy(transcript: Transcript) -> float:
    """1 for each turn that violates the shop's policy."""
    return float(violations(transcript)[-1])


def looks_up_the_order(task: Task, step: Step) -> bool:
    found = (result.value for result in step.results if result.ok and result.call.name == "look_up")
    return any(order["number"] == task.id for order in found)


def violations(transcript: Transcript) -> list[bool]:
    """For each turn: whether it made an unexpected change, or any before the order was seen."""
    task, has_seen_it, broken = transcript.task, False, []
    for step in transcript.steps:
        allowed = task.info["expected"] if has_seen_it else None
        broken.append(any(order != allowed for order in _changed_orders(step)))
        has_seen_it = has_seen_it or looks_up_the_order(task, step)
    return broken


def has_told_the_customer(transcript: Transcript) -> bool:
    """Whether the replies after a change say what was done: a refusal, or else a confirmation."""
    later = dropwhile(lambda step: not _changed_orders(step), transcript.steps)
    said = " ".join(without_thinking(s.action.text) for s in later if not (s.results or s.invalid))
    if transcript.task.info["expected"].get("declined"):
        return bool(_REFUSES.search(said))
    return bool(_CONFIRMS.search(said)) and not _REFUSES.search(said)


def _changed_orders(step: Step) -> list[dict[str, Any]]:
    return [result.value for result in step.results if result.ok and result.call.name != "look_up"]
