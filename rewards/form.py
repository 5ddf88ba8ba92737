"""Rubric parts for the form of a turn."""

from mtrl.types import Transcript


def turn_format(transcript: Transcript) -> float:
    """-1 for a malformed turn, else 0. A bonus would favour long episodes.

    A well-formed call that the tool turns down is free, or the model would learn not to try.
    """
    step = transcript.steps[-1]
    return 0.0 if step.action.tidy and not any(r.malformed for r in step.results) else -1.0


def repeated_failure(transcript: Transcript) -> float:
    """-1 for a call that fails just as it did in an earlier turn, else 0.

    Without it, repeating that call until the turns run out would earn more than giving up.
    """
    *earlier, last = (
        [(r.call.name, r.call.arguments, r.text) for r in step.results if not r.ok]
        for step in transcript.steps
    )
    return -1.0 if any(failure in failures for failure in last for failures in earlier) else 0.0


def answered(transcript: Transcript) -> float:
    """1 for ending on an answer, right or wrong, in prose or in tags.

    It is an outcome: as a turn's reward it would favour answering now over searching first.
    """
    return float(transcript.answer is not None and transcript.steps[-1].action.tidy)
