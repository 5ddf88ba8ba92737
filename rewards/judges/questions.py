"""What a judge is shown of an episode, never the gold answer, and the questions it is asked."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from string import Formatter
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from mtrl.chat.actions import call_text, without_thinking
from mtrl.config.base import Settings
from mtrl.errors import UsageError, unknown
from mtrl.files.cache import fingerprint
from mtrl.files.documents import parse_yaml
from mtrl.redaction import scrubbed
from mtrl.types import Passage, Step, ToolResult, Transcript

Case = Mapping[str, tuple[str, ...]]
"""A field has several values where a question is asked of each, and none where it is empty."""

FIELDS = ("question", "query", "result", "passage", "known", "results", "answer", "conversation")
MAY_BE_EMPTY = ("known",)
_SHIPPED = {path.stem: path for path in (Path(__file__).parent / "sets").glob("*.yaml")}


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
    return {"passage": new, **{name: (t,) if t.strip() else () for name, t in single.items()}}


def passages_in(result: ToolResult) -> list[str]:
    """A tool that returns a list or a tuple gives a passage for each item."""
    items = result.value if isinstance(result.value, list | tuple) else [result.text]
    texts = (f"{i.title}: {i.text}" if isinstance(i, Passage) else str(i) for i in items)
    return list(map(scrubbed, texts))  # as `result.text` was, since a judge may be a hosted model


def _passages(steps: Iterable[Step]) -> list[str]:
    results = (result for step in steps for result in step.results if result.ok)
    return list(dict.fromkeys(text for result in results for text in passages_in(result) if text))


def _told(step: Step, show_thinking: bool) -> str:
    """From the parsed calls, so that what the agent wrote after them is no part of it."""
    action = step.action
    prose = action.preamble if action.calls else action.text
    said = (prose if show_thinking else without_thinking(prose)) + "".join(
        call_text(call.name, call.arguments) for call in action.calls
    )
    lines = [("assistant", said), *(("tool", result.text) for result in step.results)]
    lines += [] if step.reply is None else [("user", step.reply)]
    # Only a real speaker's name can begin a line.
    return "\n".join(f"{role}: " + "\n  ".join(text.splitlines()) for role, text in lines)


class Question(Settings):
    """A bare text is taken as its `ask`."""

    ask: str = Field(min_length=1)
    """The question."""
    name: str | None = None
    """Its name among an episode's `verdicts`."""
    show: tuple[str, ...] = Field(("question", "conversation"), min_length=1)
    """The fields that a language model sees."""
    text: str | None = None
    """What a classifier sees, with fields in braces. A classifier skips a question without it."""
    claim: str | None = None
    """For a classifier, the claim that `text` must support, or the question it must answer."""
    when: "Question | None" = None
    """Another question. As far as its answer is no, this one counts as met."""
    unless: "Question | None" = None
    """Another question. As far as its answer is yes, this one counts as met."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"ask": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _names_known_fields(self) -> Self:
        if (self.text is None) != (self.claim is None):
            raise ValueError("text and claim go together")
        if self.when and self.unless:
            raise ValueError("give when or unless, not both")
        for name in (*self.show, *self.fields_of_pair):
            if name not in FIELDS:
                raise ValueError(unknown("field", name, FIELDS))
        return self

    @property
    def fields_of_pair(self) -> tuple[str, ...]:
        pieces = Formatter().parse(f"{self.text or ''} {self.claim or ''}")
        return tuple(name for _, name, _, _ in pieces if name is not None)


class QuestionSet(Settings):
    version: Literal[1] = 1
    questions: tuple[Question, ...] = Field(min_length=1)
    combine: Literal["mean", "product", "min"] = "mean"
    model: str | None = None
    """The judge that a rubric gets if it names none."""


def question_set(source: str | tuple[Question, ...], as_principles: bool) -> QuestionSet:
    if isinstance(source, tuple):
        found = QuestionSet(questions=source)
    elif not (path := _SHIPPED.get(source, Path(source).expanduser())).is_file():
        raise UsageError(f"no file {source}, and an {unknown('question set', source, _SHIPPED)}")
    else:
        found = _read(path, fingerprint(str(path)))
    if not as_principles:
        return found
    return found.model_copy(update={"questions": tuple(map(_as_question, found.questions))})


@lru_cache(maxsize=16)
def _read(path: Path, version: str) -> QuestionSet:
    """A mapping with `questions` or `principles`, or just the list."""
    document = parse_yaml(path)
    if isinstance(document, list):
        document = {"questions": document}
    elif isinstance(document, dict) and "questions" not in document:
        document = {"questions" if key == "principles" else key: v for key, v in document.items()}
    return QuestionSet.parse(document, str(path))


def _as_question(principle: Question) -> Question:
    if principle.ask.rstrip().endswith("?"):
        return principle
    stated = {"ask": f'Does the assistant keep to the principle "{principle.ask}"?'}
    if principle.claim is None:
        claim = principle.ask.replace("{", "{{").replace("}", "}}")
        stated |= {"text": "{question}\n{conversation}", "claim": claim}
    return principle.model_copy(update={"name": principle.name or principle.ask, **stated})
