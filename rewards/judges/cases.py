"""What a judge may be shown of an episode, by name. The gold answer is never among it."""

from collections.abc import Iterable, Mapping

from mtrl.actions import call_text, without_thinking
from mtrl.types import Passage, Step, Transcript

Case = Mapping[str, tuple[str, ...]]
"""A field has several values where a question is asked of each, and none where it is empty."""

FIELDS = ("question", "query", "result", "passage", "known", "results", "answer", "conversation")
MAY_BE_EMPTY = ("known",)


def case_of(transcript: Transcript, show_thinking: bool) -> Case:
    steps = transcript.steps
    earlier, last = _passages(steps[:-1]), _passages(steps[-1:])
    calls = (call for step in steps[-1:] for call in step.action.calls)
    single = {
        "question": transcript.task.question,
        "query": "\n".join(str(value) for call in calls for value in call.arguments.values()),
        "result": "\n".join(last),
        "known": "\n".join(earlier),
        "results": "\n".join(_passages(steps)),
        "answer": transcript.answer or "",
        "conversation": "\n".join(_told(step, show_thinking) for step in steps),
    }
    new = tuple(passage for passage in last if passage not in earlier)
    return {name: (text,) if text.strip() else () for name, text in single.items()} | {
        "passage": new
    }


def _passages(steps: Iterable[Step]) -> list[str]:
    """A tool that returns a list or a tuple gives a passage for each item."""
    found: list[str] = []
    for result in (result for step in steps for result in step.results if result.ok):
        items = result.value if isinstance(result.value, list | tuple) else [result.text]
        found += (f"{i.title}: {i.text}" if isinstance(i, Passage) else str(i) for i in items)
    return list(dict.fromkeys(filter(None, found)))


def _told(step: Step, show_thinking: bool) -> str:
    """From the parsed calls, so that what the agent wrote after them is no part of it."""
    action = step.action
    prose = action.preamble if action.calls else action.text
    said = (prose if show_thinking else without_thinking(prose)) + "".join(
        call_text(call.name, call.arguments) for call in action.calls
    )
    lines = [("assistant", said), *(("tool", result.text) for result in step.results)]
    # Only a real speaker's name can begin a line.
    return "\n".join(f"{role}: " + "\n  ".join(text.splitlines()) for role, text in lines)
