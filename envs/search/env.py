"""`mtrl/search-qa`: search, read, and answer."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from mtrl.chat.actions import answer_text, call_text
from mtrl.config.base import DataSource, PathText
from mtrl.envs import ChatEnv, ChatOptions, ToolError
from mtrl.envs.search import encyclopedia, sources
from mtrl.envs.tasks.questions import questions_of
from mtrl.files.records import is_url
from mtrl.rewards.answers import answer_f1, answer_is_exact
from mtrl.rewards.evidence import evidence_share, retrieved, share_held
from mtrl.text import contains_phrase, shorten
from mtrl.types import Passage, Task

_QUALIFIER = re.compile(r"\s*\([^()]*\)$")  # "Mercury (planet)" is mentioned as "Mercury"


class SearchOptions(ChatOptions):
    data: DataSource | None = None
    """A file of questions, or a hub dataset. Without it, questions are generated."""
    corpus: PathText | None = None
    """Passages to search: a file, a folder, a hub dataset, or a retriever's URL."""
    top_k: int | None = Field(None, ge=1, le=100)
    """Passages per search: by default 1 of the generated pages, 3 of a real corpus."""
    max_passage_chars: int = Field(2000, ge=1)
    """A longer passage is shortened."""
    world_seed: int = 0
    """Seeds the generated encyclopedia."""
    hops: int | None = Field(None, ge=1, le=3)
    """Keep only the generated questions that follow this many links."""

    @model_validator(mode="after")
    def _fits_the_source_of_questions(self) -> Self:
        if self.hops is not None and self.data is not None:
            raise ValueError("hops picks among the generated questions, so it cannot go with data")
        if self.test_data is not None and self.data is None:
            raise ValueError("test_data needs data: the generated pages cannot answer it")
        if self.split_by is not None and self.data is None:
            raise ValueError("split_by needs data: the generated questions have their own split")
        if self.corpus is not None and self.data is None:
            raise ValueError("corpus needs data: it cannot answer the generated questions")
        return self


class Hits(tuple[Passage, ...]):
    def __str__(self) -> str:
        lines = (f"{hit.title}: {hit.text}" if hit.title else hit.text for hit in self)
        return "\n".join(lines) or "No results."

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: Any) -> Any:
        """It lets pydantic rebuild the hits from a journal's JSON."""
        return handler(Annotated[tuple[Passage, ...], AfterValidator(cls)])


class SearchQA(ChatEnv):
    Options = SearchOptions
    options: SearchOptions
    stateless = True

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        chosen = self.options
        data = [source for source in (chosen.data, chosen.test_data) if source is not None]
        self._retriever = sources.retriever(data, chosen.corpus, chosen.world_seed)
        self.slow_tools |= is_url(chosen.corpus)
        self._top_k = chosen.top_k or (1 if chosen.data is None else 3)

    def load_tasks(self) -> Sequence[Task]:
        if self.options.data is not None:
            return questions_of(self.options.data).tasks
        return self._of_chosen_length(encyclopedia.generate(self.options.world_seed).train)

    def load_test_tasks(self) -> Sequence[Task] | None:
        if self.options.data is not None:
            return None
        return self._of_chosen_length(encyclopedia.generate(self.options.world_seed).test)

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.search]

    def search(self, query: str) -> Hits:
        """Search the encyclopedia."""
        if not query.strip():
            raise ToolError("ValueError: the query is empty")
        limit = self.options.max_passage_chars
        found = self._retriever.retrieve(query, self._top_k)
        return Hits(Passage(hit.title, shorten(hit.text, limit)) for hit in found)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {
            "evidence": evidence_share(self.transcript.task, self.transcript.steps),
            "exact_match": answer_is_exact(self.transcript),
            "f1": answer_f1(self.transcript),
        }

    def demonstrate(self) -> str:
        if (query := self._expert_query()) is not None:
            return self.with_thought("I need to search.", call_text("search", {"query": query}))
        return self.with_thought("I can answer now.", answer_text(self.transcript.task.answers[0]))

    def _of_chosen_length(self, tasks: Sequence[Task]) -> Sequence[Task]:
        hops = self.options.hops
        return tasks if hops is None else [task for task in tasks if len(task.evidence) == hops]

    def _expert_query(self) -> str | None:
        """The first query that finds new evidence, while a turn is left for the answer."""
        task, steps = self.transcript.task, self.transcript.steps
        seen = retrieved(task, steps)
        held = share_held(task, seen)
        if held == 1 or len(steps) + 1 >= self.options.max_turns:
            return None
        for query in plausible_queries(task, seen):
            if share_held(task, seen | set(self.search(query))) > held:
                return query
        return None if steps else task.question


def plausible_queries(task: Task, seen: set[Passage]) -> Iterator[str]:
    """Queries that a reader could write: titles already mentioned, then the question."""
    known = [task.question, *(passage.text for passage in seen)]
    for evidence in task.evidence:
        name = _QUALIFIER.sub("", evidence.title)
        if any(contains_phrase(text, name) for text in known):
            yield name
    yield task.question
