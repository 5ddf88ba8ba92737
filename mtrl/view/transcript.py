"""An episode as the page shows it: its messages and turns, in the order in which they happened."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from mtrl.chat.actions import message_text
from mtrl.runs.migrations import turn_orders
from mtrl.text import shorten
from mtrl.types import Message
from mtrl.view.causes import LIMITS
from mtrl.view.index import IndexedEpisode
from mtrl.view.logs import counted
from mtrl.view.records import LoggedTurn, Side

_MAX_TEXT_CHARS = 20_000
Item = dict[str, Any]


def transcript(number: int, member: IndexedEpisode, sides: Sequence[Side], has_kl: bool) -> Item:
    """`has_kl` says that the run has a KL penalty, which also trains turns with no advantage."""
    last = sides[0].last
    return {
        "number": number + 1,
        "lines": [line for _, line in member.places],
        "outcome": member.outcome,
        "ending": LIMITS.get(last.ending, ""),
        "failure": last.failure or "\n".join(last.errors.values()) or None,
        "answers": list(filter(None, last.answers)),
        "causes": member.causes,
        "signs": member.signs,
        "roles": [
            {
                "role": side.last.role,
                "reward": member.rewards[side.last.role],
                "outcome": side.last.outcome,
                "verdicts": side.last.verdicts,
            }
            for side in sides
        ],
        "metrics": last.metrics,
        "items": list(_items(sides, has_kl)),
    }


def in_order(sides: Sequence[Side]) -> list[tuple[Side, LoggedTurn]]:
    """The turns of all the roles, in the order in which they were taken."""
    placed = []
    for side in sides:
        orders = turn_orders((e.turn.order, e.messages) for e in side.turns)
        placed += [(order, side, e) for order, e in zip(orders, side.turns, strict=True)]
    return [(side, logged) for _, side, logged in sorted(placed, key=lambda entry: entry[0])]


def why_untrained(side: Side, logged: LoggedTurn, has_kl: bool) -> str:
    """Nothing, for a turn whose tokens carry loss."""
    turn, trunk = logged.turn, side.last.trunk
    if side.last.phase != "train":
        return "it was only scored"
    if side.is_the_experts(logged):
        return "the expert took it"
    if turn.copied:
        return f"copied from {'another episode' if trunk is None else f'episode {trunk + 1}'}"
    if turn.expert_ids and not side.last.failure:
        return "the expert's turn was trained in its place"
    if turn.advantage is None:
        return "it got no credit"
    teaches = has_kl or turn.advantage != 0 or any(turn.token_advantages or ())
    return "" if teaches else "its advantage is 0"


def _items(sides: Sequence[Side], has_kl: bool) -> Iterator[Item]:
    """What a role hears from another is placed before its next turn, and so after its cause."""
    unheard = {side.last.role: _opening(side) for side in sides}
    expected = dict.fromkeys(unheard, 0)
    chats = _Chats()
    for count, (side, logged) in enumerate(in_order(sides)):
        role, turn = side.last.role, logged.turn
        yield from _partner_turns(side, logged.number)
        if turn.request is None:  # or else those messages are only the end of the request
            yield from (_message(message, role, chats.depth) for message in unheard[role])
        if missing := logged.number - expected[role]:
            yield _note(f"The log lacks {counted(missing, 'turn')} here.")
        expected[role] = logged.number + 1
        if turn.request is not None:
            yield _note(chats.enter(logged), chats.depth)
            yield from (_message(message, role, chats.depth) for message in turn.request)
        chats.add(logged)
        number = logged.number if len(sides) == 1 else count
        yield _turn(number, side, logged, has_kl) | {"depth": chats.depth}
        replies = logged.messages[1:]
        at_once = _count_of_results(replies) if role else 0
        yield from (_message(message, role) for message in replies[:at_once])
        unheard[role] = replies[at_once:]
    for side in sides:
        yield from _partner_turns(side, expected[side.last.role])
    for role, messages in unheard.items():
        yield from (_message(message, role, chats.depth) for message in messages)


def _partner_turns(side: Side, turns_taken: int) -> Iterator[Item]:
    for after, role, text in side.last.partner_turns:
        if after == turns_taken:
            yield _message({"role": f"{role}, a partner", "content": text}, side.last.role)


class _Chats:
    """An outside agent's chats. Each is indented, but for the first and those that fork from it."""

    def __init__(self) -> None:
        self.depth = self._current = 0
        self._of_turn: dict[int, int] = {}
        self._latest_turns: list[int | None] = [None]
        self._depths = [0]

    def add(self, logged: LoggedTurn) -> None:
        self._of_turn[logged.number] = self._current
        self._latest_turns[self._current] = logged.number

    def enter(self, logged: LoggedTurn) -> str:
        """Go to the chat of a turn that has a request of its own, and say which that is."""
        parent = logged.turn.parent
        home = None if parent is None else self._of_turn.get(parent)
        if parent is not None and home is not None and self._latest_turns[home] == parent:
            self._current, self.depth = home, self._depths[home]
            return f"Chat {home + 1} goes on after turn {parent + 1}."
        self._current, self.depth = len(self._depths), 1 if home is None else self._depths[home]
        self._latest_turns.append(None)
        self._depths.append(self.depth)
        if parent is None:
            return f"Chat {self._current + 1} begins. The model sees only what follows."
        return f"Chat {self._current + 1} forks after turn {parent + 1}."


def _opening(side: Side) -> list[Message]:
    """An outside agent's chats may differ in their tools, of which the last are shown."""
    if not (tools := side.last.tools):
        return side.opening
    has_several_chats = any(logged.turn.request is not None for logged in side.turns)
    schemas = json.dumps(tools, indent=2, ensure_ascii=False)
    listed = {"role": "last-tools" if has_several_chats else "tools", "content": schemas}
    return [listed, *side.opening]


def _count_of_results(replies: Sequence[Message]) -> int:
    for count, message in enumerate(replies):
        if message["role"] != "tool" and not message_text(message).startswith("Error: "):
            return count
    return len(replies)


def _turn(number: int, side: Side, logged: LoggedTurn, has_kl: bool) -> Item:
    turn = logged.turn
    return {
        "kind": "turn",
        "number": number + 1,
        "role": side.last.role,
        "step": logged.step,
        "text": shorten(turn.text, _MAX_TEXT_CHARS),
        "advantage": None if turn.copied else turn.advantage,
        "rewards": turn.rewards,
        "verdicts": turn.verdicts,
        "stop": turn.stop,
        "invalid": turn.invalid,
        "copied": turn.copied and not side.is_the_experts(logged),
        "by_expert": side.is_the_experts(logged),
        "weight": turn.weight,
        "exceptions": [f"{tool} raised {error}" for tool, error in turn.tool_calls if error],
        "tokens": len(turn.ids),
        "untrained": why_untrained(side, logged, has_kl),
        "rewritten": turn.new_context and logged.number > 0 and turn.request is None,
    }


def _message(message: Message, role: str, depth: int = 0) -> Item:
    """`role` is the game's role that was shown it."""
    text = shorten(message_text(message), _MAX_TEXT_CHARS)
    return {"kind": "message", "from": message["role"], "role": role, "text": text, "depth": depth}


def _note(text: str, depth: int = 0) -> Item:
    return {"kind": "note", "text": text, "depth": depth}
