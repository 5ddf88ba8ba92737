"""Searching all the text of a run's episodes, without holding it in memory."""

import sqlite3
from collections.abc import Iterator
from weakref import finalize

from mtrl.chat.actions import content_text, message_text
from mtrl.types import Episode


class TextSearch:
    """Each group's texts. The log will not do: it is mostly numbers, and its text is escaped."""

    def __init__(self) -> None:
        # A database with no name is temporary, and moves to the disk once it outgrows its cache.
        self._database = sqlite3.connect("", check_same_thread=False)
        finalize(self, self._database.close)
        self._database.execute("CREATE TABLE texts (number INTEGER, text BLOB)")
        self._group, self._seen = -1, set[str]()

    def add(self, group: int, episode: Episode) -> None:
        if group != self._group:
            self._group, self._seen = group, set()
        if new := set(_texts_of(episode)) - self._seen:
            self._seen |= new
            row = group, _folded("\0".join(new))
            self._database.execute("INSERT INTO texts VALUES (?, ?)", row)

    def groups_with(self, text: str) -> list[int]:
        wanted = _folded(text.replace("\0", ""))
        query = "SELECT DISTINCT number FROM texts WHERE instr(text, ?) ORDER BY number"
        return [number for (number,) in self._database.execute(query, [wanted])] if wanted else []


def _texts_of(episode: Episode) -> Iterator[str]:
    yield from (episode.task_id, episode.failure or "", *episode.answers)
    for message, is_a_turn in episode.sampled_messages():
        if not is_a_turn:
            yield message_text(message)
    for turn in episode.turns:
        yield turn.text
        yield from (error for _, error in turn.tool_calls)
        yield from (content_text(message.get("content")) for message in turn.request or ())


def _folded(text: str) -> bytes:
    return text.lower().encode(errors="replace")
