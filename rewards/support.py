"""Rubric parts for `mtrl/support`.

Each of its tools returns the order as it then stands. A task's id is the number of the order in
question, and `info["expected"]` is that order as it should end up.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mtrl.chat.actions import without_thinking
from mtrl.types import Step, Transcript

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
    return _gain(has_looked_up, transcript)


def resolved(transcript: Transcript) -> float:
    """1 for first granting or declining as the policy says, unless it has been broken by then."""
    return 0.0 if violations(transcript) else _gain(_has_changed_an_order, transcript)


def broke_the_policy(transcript: Transcript) -> float:
    """1 for each turn that violates the shop's policy."""
    return _gain(violations, transcript)


def has_looked_up(transcript: Transcript) -> bool:
    return any(
        result.ok and result.call.name == "look_up" and result.value["number"] == transcript.task.id
        for step in transcript.steps
        for result in step.results
    )


def violations(transcript: Transcript) -> int:
    """Turns that made any change but the expected one, or made it before seeing the order."""
    expected = transcript.task.info["expected"]
    return sum(
        any(
            order != expected or not has_looked_up(_before(turn, transcript))
            for order in _changed_orders(step)
        )
        for turn, step in enumerate(transcript.steps)
    )


def has_told_the_customer(transcript: Transcript) -> bool:
    """Whether the replies after a change say what was done: a refusal, or else a confirmation."""
    said = " ".join(
        without_thinking(step.action.text)
        for turn, step in enumerate(transcript.steps)
        if not (step.results or step.invalid) and _has_changed_an_order(_before(turn, transcript))
    )
    if transcript.task.info["expected"].get("declined"):
        return bool(_REFUSES.search(said))
    return bool(_CONFIRMS.search(said)) and not _REFUSES.search(said)


def _gain(measure: Callable[[Transcript], float], transcript: Transcript) -> float:
    """What the last turn added. No measure here ever falls, so nothing is rewarded twice."""
    return float(measure(transcript) - measure(_before(-1, transcript)))


def _before(turn: int, transcript: Transcript) -> Transcript:
    return replace(transcript, steps=transcript.steps[:turn])


def _has_changed_an_order(transcript: Transcript) -> bool:
    return any(order for step in transcript.steps for order in _changed_orders(step))


def _changed_orders(step: Step) -> Iterator[dict[str, Any]]:
    return (result.value for result in step.results if result.ok and result.call.name != "look_up")
