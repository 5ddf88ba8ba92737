"""Rubric parts for using tools at all."""

from mtrl.types import Transcript


def first_tool_run(transcript: Transcript) -> float:
    """1 on the first turn in which a tool ran. Paying once leaves nothing to farm."""
    *earlier, last = transcript.steps
    return float(last.tool_ran and not any(step.tool_ran for step in earlier))
