"""Searching all the text of a run's episodes, without holding it in memory."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from os import SEEK_END
from tempfile import SpooledTemporaryFile
from weakref import finalize

from mtrl.chat.actions import content_text, message_text
from mtrl.types import Episode

_BYTES_IN_MEMORY = 4 << 20
_BYTES_AT_A_TIME = 4 << 20


class TextSearch:
    """The log itself will not do: it is mostly numbers, and its text is escaped."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (it closes with us)
        finalize(self, self._file.close)
        self._starts = array("q", [0])  # of each entry in the file, and then the file's end
        self._groups = array("q")
        self._seen: set[str] = set()

    def add(self, group: int, episode: Episode) -> None:
        if not self._groups or self._groups[-1] != group:
            self._seen = set()
        if new := set(_texts_of(episode)) - self._seen:
            self._seen |= new
            self._file.seek(0, SEEK_END)
            written = self._file.write(_folded("\0".join(new) + "\0"))
            self._starts.append(self._starts[-1] + written)
            self._groups.append(group)

    def groups_with(self, text: str) -> list[int]:
        wanted, starts, found = _folded(text.replace("\0", "")), self._starts, set()
        first = 0
        while wanted and first < len(self._groups):
            base = starts[first]
            end = min(bisect_right(starts, base + _BYTES_AT_A_TIME), len(self._groups))
            self._file.seek(base)
            block, place = self._file.read(starts[end] - base), 0
            while (place := block.find(wanted, place)) >= 0:
                entry = bisect_right(starts, base + place, first) - 1
                found.add(self._groups[entry])
                place = starts[entry + 1] - base
            first = end
        return sorted(found)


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
