"""`mtrl/ask-and-tell`: one agent has the question, and the other the search."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import Field

from mtrl.chat.actions import answer_text, call_text
from mtrl.envs.games.game import Game, GameOptions
from mtrl.envs.search.env import SearchOptions, SearchQA, plausible_queries
from mtrl.envs.tools.functions import ToolError
from mtrl.rewards.dialogue import ASKER, TELLER, Said, said_by
from mtrl.text import contains_phrase
from mtrl.types import Passage


class AskAndTellOptions(GameOptions, SearchOptions):
    max_message_chars: int = Field(1000, ge=1)
    """The longest message from one role to the other."""


class AskAndTell(Game, SearchQA):
    Options = AskAndTellOptions
    options: AskAndTellOptions
    roles = (ASKER, TELLER)
    stateless = False
    repeatable_tools = ("ask", "tell")

    def tools_of(self, role: str) -> Sequence[Callable[..., Any]]:
        return [self.ask] if role == ASKER else [self.search, self.tell]

    def briefing(self, role: str) -> tuple[str, str]:
        if role == ASKER:
            return (
                "Answer the question. Only your partner can search.",
                self.transcript.task.question,
            )
        return "Help your partner, who has a question and cannot search.", "Wait for a message."

    def may_answer(self, role: str) -> bool:
        return role == ASKER

    def ask(self, message: str) -> Said:
        """Ask your partner."""
        return self._message(message)

    def tell(self, message: str) -> Said:
        """Reply to your partner."""
        return self._message(message)

    def demonstrate(self) -> str:
        """Neither role gets anywhere without the other, so each is a fair partner too."""
        return self.with_thought(*(self._as_asker() if self.role == ASKER else self._as_teller()))

    def _as_asker(self) -> tuple[str, str]:
        task, steps = self.transcript.task, self.transcript.steps
        asked, heard = said_by(ASKER, steps), said_by(TELLER, steps)
        known = {Passage("", text) for text in heard}
        fresh = [query for query in plausible_queries(task, known) if query not in asked]
        fresh = [query for query in fresh if query != task.question or not asked]
        if fresh and len(steps) + 4 <= self.options.max_turns:
            return "I need to ask.", call_text("ask", {"message": fresh[0]})
        was_told = any(contains_phrase(text, gold) for text in heard for gold in task.answers)
        can_judge = task.answers[0].lower() in ("yes", "no") and len(heard) >= len(task.evidence)
        return "I can answer now.", answer_text(
            task.answers[0] if was_told or can_judge else "unknown"
        )

    def _as_teller(self) -> tuple[str, str]:
        last = self.transcript.steps[-1]
        if last.role == ASKER:
            return "I need to search.", call_text("search", {"query": said_by(ASKER, [last])[-1]})
        hits = [hit for result in last.results if result.ok for hit in result.value]
        found = " ".join(hit.text for hit in hits)[: self.options.max_message_chars]
        return "I can reply.", call_text("tell", {"message": found or "I found nothing."})

    def _message(self, text: str) -> Said:
        if not 0 < len(text.strip()) <= self.options.max_message_chars:
            raise ToolError(f"a message holds 1 to {self.options.max_message_chars} characters")
        return Said(text.strip())
