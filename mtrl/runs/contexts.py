"""The chats that an episode held. An outside agent may hold several, as for its sub-agents."""

from itertools import chain

from mtrl.types import Conversation, Episode, Message


def chats_of(episode: Episode) -> list[Conversation]:
    """Each sampled turn is taught in one of them. Any other has a weight of 0."""
    opening, turns = split_by_turn(episode)
    is_one_chat = all(turn.request is None for turn in episode.turns)
    if is_one_chat or episode.first_turn or len(turns) != len(episode.turns):
        return [Conversation(chain(map(_as_context, opening), *turns), episode.tools)]

    chats: list[Conversation] = []
    ends: list[tuple[Conversation, int]] = []  # for each turn: its chat, and where it ends there
    tools = episode.tools
    for number, (turn, (said, *_)) in enumerate(zip(episode.turns, turns, strict=True)):
        tools = tools if turn.tools is None else turn.tools
        if turn.request is not None:
            parent, heard = turn.parent, turn.request
        else:
            parent, heard = (number - 1, turns[number - 1][1:]) if number else (None, opening)
        chat, end = (Conversation([]), 0) if parent is None else ends[parent]
        if parent is None or end < len(chat):
            chats.append(chat := Conversation(map(_as_context, chat[:end]), tools))
        chat += [*map(_as_context, heard), said]
        ends.append((chat, len(chat)))
    return chats


def split_by_turn(episode: Episode) -> tuple[list[Message], list[list[Message]]]:
    """The opening messages; and each turn's message, with those that answered it."""
    parts: list[list[Message]] = [[]]
    for message, is_a_turn in episode.sampled_messages():
        if is_a_turn:
            parts.append([])
        parts[-1].append(message)
    return parts[0], parts[1:]


def _as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message
