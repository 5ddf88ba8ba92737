"""One turn as it is sampled: when it stops, and when its thinking is closed for it."""

from collections.abc import Sequence

from mtrl.actions import closes_an_action, has_overrun, is_thinking
from mtrl.rollouts.chat import ChatEncoder
from mtrl.rollouts.limits import Limits, Spent
from mtrl.rollouts.sampler import Context, Draw
from mtrl.types import Ending, Turn, TurnStop

_TAG_TOKENS = 32  # enough for a closing tag, however it is spelled


class Speech:
    """The context already ends on the turn's prompt."""

    def __init__(
        self,
        turn: Turn,
        spent: Spent,
        context: Context,
        chat: ChatEncoder,
        limits: Limits,
    ):
        self._turn, self._context, self._chat = turn, context, chat
        self._room: dict[Ending, int] = {"turn_tokens": limits.turn}
        if limits.episode is not None:
            self._room["episode_tokens"] = limits.episode - spent.sampled
        if limits.context is not None:
            self._room["context_tokens"] = limits.context - len(context.ids)
        self._budget = limits.thinking_left(spent.thinking)
        self._thinking = limits.budgeted and chat.opens_thinking
        self._closed = False
        """Whether it has had an action's closing tag."""
        self._counted = 0  # the tokens that have been taken off its room
        self._is_plain = self._budget is None
        """While it is plain, an ordinary token can end it only by filling its room."""
        self._said: list[int] = []
        self._enforce_the_budget()

    @property
    def tightest(self) -> Ending:
        return min(self._room, key=self._room.__getitem__)

    @property
    def has_room(self) -> bool:
        return min(self._room.values()) > 0

    def take(self, draws: Sequence[Draw]) -> bool:
        """Up to the end of the turn, and whether that came."""
        turn, context, said = self._turn, self._context, self._said
        for token, logprob in draws:
            turn.ids.append(token)
            turn.logprobs.append(logprob)
            said.append(token)
            context.ids.append(token)
            if self._is_plain and context.room > 1 and self._chat.is_ordinary(token):
                context.room -= 1  # the usual case, for which a GPU waits at every step
                continue
            turn.thinking_tokens += self._thinking
            self._count_the_new_tokens()
            stop = self._stop_reason()
            forced = not stop and self._enforce_the_budget()
            if stop or not self.has_room:
                turn.stop, turn.text = stop or "token_limit", self._chat.text(self._said)
                return True
            if forced:  # the later draws went on from the thought
                break
        return False

    def _count_the_new_tokens(self) -> None:
        new, self._counted = len(self._turn.ids) - self._counted, len(self._turn.ids)
        for limit in self._room:
            self._room[limit] -= 0 if self._thinking and limit == "turn_tokens" else new

    def _stop_reason(self) -> TurnStop | None:
        chat, said = self._chat, self._said
        if said[-1] in chat.end_ids:
            return "end_of_turn"
        if not chat.is_ordinary(said[-1]):
            # Reading the whole turn at every token would make a long thought quadratic.
            tail = chat.decode(said[-_TAG_TOKENS:])
            if self._budget is not None and "think>" in tail:
                self._thinking = is_thinking(chat.text(said))
            self._closed = self._closed or closes_an_action(tail)
            self._is_plain = self._is_plain and not self._closed
        return "action_closed" if self._closed and has_overrun(chat.text(said)) else None

    def _enforce_the_budget(self) -> bool:
        """Whether tokens were forced. They are only if one more can be sampled after them."""
        left, closing = (self._budget or 0) - self._turn.thinking_tokens, self._chat.end_of_thinking
        due = self._thinking and left <= 0
        if due and "context_tokens" in self._room:
            self._room["context_tokens"] -= len(closing)
        if forced := due and self.has_room:
            self._turn.forced.append((len(self._turn.ids), list(closing)))
            self._say(closing)
            self._thinking = False
        self._context.room = min(
            room + left * (limit == "turn_tokens") for limit, room in self._room.items()
        )
        return forced

    def _say(self, ids: list[int]) -> None:
        self._said += ids
        self._context.ids += ids
