"""Question sets and constitutions, and their files."""

from functools import lru_cache
from pathlib import Path
from string import Formatter
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from mtrl.errors import UsageError, unknown
from mtrl.files.documents import parse_yaml
from mtrl.files.fingerprint import fingerprint
from mtrl.rewards.judges.cases import FIELDS
from mtrl.settings import Settings

_SHIPPED = {path.stem: path for path in (Path(__file__).parent / "sets").glob("*.yaml")}


class Question(Settings):
    """A bare text is taken as its `ask`."""

    ask: str = Field(min_length=1)
    name: str | None = None
    show: tuple[str, ...] = Field(("question", "conversation"), min_length=1)
    text: str | None = None
    claim: str | None = None
    """With `text`, for a classifier: yes means that the text bears it out, or answers it."""
    when: "Question | None" = None
    unless: "Question | None" = None
    """The question counts as met as far as its condition does not hold."""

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
