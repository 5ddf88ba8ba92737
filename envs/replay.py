"""What lets an episode be played again, for a snapshot or from a journal."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mtrl.envs.tools import as_json
from mtrl.files.journal import Journal
from mtrl.types import Message, Transcript


@dataclass(frozen=True)
class Recording:
    """How an episode began, and the actions since."""

    seed: int | None
    generator: Mapping[str, Any]
    options: dict[str, Any] | None
    actions: tuple[str | Message, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    recording: Recording
    transcript: Transcript
    messages: tuple[Message, ...]
    generator: Mapping[str, Any]
    remembered: tuple[Any, ...] = ()


class Memory:
    """What the outside world has told an episode, in order. A replay is told the same."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.to_replay: deque[Any] = deque()

    def remember(self, ask: Callable[[], Any], journal: Journal | None) -> Any:
        if self.to_replay:
            value = self.to_replay.popleft()
        elif journal and journal.next_kind:
            value = journal.recall("remembered")
        else:
            value = as_json(ask())
            if journal:
                journal.write("remembered", value)
        self.values.append(value)
        return value

    def read_ahead(self, journal: Journal) -> None:
        """What a tool asked stands before its result."""
        while journal.next_kind == "remembered":
            self.to_replay.append(journal.recall("remembered"))

    def skip(self) -> None:
        """The tool that asked is not run again."""
        self.values += self.to_replay
        self.to_replay.clear()
