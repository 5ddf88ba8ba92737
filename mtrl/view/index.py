"""Where each group lies in a log of episodes, with what it can be filtered by."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mtrl.auditing.signs import signs_in
from mtrl.chat.actions import message_text
from mtrl.runs.migrations import member_number
from mtrl.types import Episode
from mtrl.view.causes import causes_in
from mtrl.view.logs import Log
from mtrl.view.records import EpisodeRecord, Side, parse_episode
from mtrl.view.search import TextSearch

_MAX_TITLE_CHARS = 200
_RECENT_EPISODES = 8
OUTCOMES = ("solved", "unsolved", "unscored", "unfinished")


@dataclass(slots=True)
class IndexedEpisode:
    """One episode of a group. It has a line in the log for each role and segment."""

    places: tuple[tuple[int, int], ...] = ()
    """Each line's offset and number."""
    turns: dict[str, int] = field(default_factory=dict)
    """For each role, its turns so far."""
    rewards: dict[str, float] = field(default_factory=dict)
    outcome: str = "unfinished"
    causes: tuple[str, ...] = ()
    signs: tuple[str, ...] = ()
    """Those of a gamed reward, as the audit finds them in the whole episode."""
    is_aided: bool = False

    def add(self, record: EpisodeRecord, offset: int) -> None:
        self.places += ((offset, record.line),)
        self.turns[record.role] = record.first_turn + len(record.turns)
        self.rewards[record.role] = self.rewards.get(record.role, 0.0) + record.reward
        self.is_aided = bool(record.expert_turns)
        self.causes = _union(self.causes, causes_in(record))
        if record.failure or self.outcome == "unscored":
            self.outcome = "unscored"
        elif record.ending != "segment":
            self.outcome = "solved" if record.success else "unsolved"


class IndexedGroup:
    def __init__(self, number: int, name: str, first: EpisodeRecord):
        asked = (message_text(m) for m in first.messages if m["role"] == "user")
        opening = next(asked, "").strip()
        is_buried = first.question and first.question[:_MAX_TITLE_CHARS] in opening
        title = first.question if is_buried else opening or f"Task {first.task_id}"
        self.members: dict[int, IndexedEpisode] = {}
        self.number, self.last_line = number, 0
        self._facts: dict[str, Any] = {
            "id": number,
            "name": name,
            "phase": first.phase,
            "step": first.step,
            "task": first.task_id,
            "env": first.env,
            "role": first.role,
            "title": title[:_MAX_TITLE_CHARS] + "…" * (len(title) > _MAX_TITLE_CHARS),
        }
        self._summary: dict[str, Any] = {}

    def has_already(self, record: EpisodeRecord) -> bool:
        member = self.members.get(record.member)
        return member is not None and not record.first_turn and record.role in member.turns

    def add(self, record: EpisodeRecord, offset: int) -> IndexedEpisode:
        member = self.members.setdefault(member_number(record, self.members), IndexedEpisode())
        member.add(record, offset)
        self.last_line, self._facts["last_step"], self._summary = record.line, record.step, {}
        return member

    def place_after(self, step: int, line: int) -> None:
        """Label a final scoring with its step, once the run has gone on beyond it."""
        self.last_line, self._facts["step"], self._summary = line, step, {}

    def summary(self) -> dict[str, Any]:
        """Episodes that an expert began are counted apart. A game's reward is its first role's."""
        if not self._summary:
            members = self.members.values()
            aided = [member.outcome for member in members if member.is_aided]
            unaided = [member for member in members if not member.is_aided]
            outcomes = [member.outcome for member in unaided]
            scored = [member for member in unaided if member.outcome in ("solved", "unsolved")]
            rewards = [member.rewards.get(self._facts["role"], 0.0) for member in scored]
            self._summary = self._facts | {
                "size": len(members),
                **{outcome: outcomes.count(outcome) for outcome in OUTCOMES},
                "aided": len(aided),
                "aided_solved": aided.count("solved"),
                "reward": sum(rewards) / len(rewards) if rewards else None,
                "causes": _union(*(member.causes for member in members)),
                "signs": _union(*(member.signs for member in members)),
            }
        return self._summary


class Index(Log):
    has_segments = False
    """A training group then keeps its number, and lies over several steps."""

    def listing(self, since: int = 0) -> dict[str, Any]:
        """The groups that have gained a line after line `since`."""
        with self.lock:
            changed = (group for group in self.groups if group.last_line > since)
            return {
                "epoch": self.epoch,
                "progress": self.progress,
                "lines": self.lines,
                "unreadable": self.unreadable,
                "groups": [group.summary() for group in changed],
            }

    def search(self, text: str) -> list[int]:
        with self.lock:
            return self._text.groups_with(text)

    def sides(self, member: IndexedEpisode) -> list[Side]:
        by_role: dict[str, list[EpisodeRecord]] = {}
        with self.path.open("rb") as file:
            for offset, number in member.places:
                file.seek(offset)
                record = parse_episode(file.readline(), number)
                by_role.setdefault(record.role, []).append(record)
        return [Side.of(segments) for segments in by_role.values()]

    def _clear(self) -> None:
        super()._clear()
        self.groups: list[IndexedGroup] = []
        self._by_name: dict[str, IndexedGroup] = {}
        self._uses, self._latest = Counter[str](), ""
        self._text = TextSearch()
        self._last_step, self._at_the_end = 0, set[IndexedGroup]()
        self._recent_signs = deque[tuple[object, set[str]]](maxlen=_RECENT_EPISODES)

    def _add(self, line: bytes, offset: int) -> None:
        record = parse_episode(line, self.lines)
        group = self._group_of(record)
        member = group.add(record, offset)
        self._text.add(group.number, record)
        if record.step and record.step > self._last_step:
            while self._at_the_end:
                self._at_the_end.pop().place_after(self._last_step, record.line)
            self._last_step = record.step
        elif record.phase == "final" and record.step is None:
            self._at_the_end.add(group)
        if record.ending not in ("segment", "failed"):
            sides = self.sides(member) if record.first_turn else []
            wholes = (side.as_episode() for side in sides if side.last.role == record.role)
            member.signs = _union(member.signs, self._signs_of(next(wholes, record)))

    def _signs_of(self, episode: Episode) -> set[str]:
        """Signs take most of the reading time, so those of recent equal episodes are reused."""
        turns = [(turn.text, turn.stop, turn.got_reply) for turn in episode.turns]
        content = turns, episode.role, episode.messages, episode.metrics
        for earlier, signs in self._recent_signs:
            if earlier == content:
                return signs
        signs = {name.replace("_", " ") for name, holds in signs_in(episode).items() if holds}
        self._recent_signs.appendleft((content, signs))
        return signs

    def _group_of(self, record: EpisodeRecord) -> IndexedGroup:
        """Links use a group's name, so it depends on nothing that a damaged line would shift."""
        spans_steps = self.has_segments and record.phase == "train"
        step = "" if spans_steps or record.step is None else f"-step-{record.step}"
        name = f"{record.phase.replace(' ', '-')}{step}-group-{record.group}"
        group = self._by_name.get(name)
        # Against past partners, a step takes a batch for each role, with the same numbers.
        if not group or not (spans_steps or name == self._latest) or group.has_already(record):
            self._uses[name] += 1
            again = f"-{self._uses[name]}" if group else ""
            group = self._by_name[name] = IndexedGroup(len(self.groups), name + again, record)
            self.groups.append(group)
        self._latest = name
        return group


def _union(*labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set().union(*labels)))
