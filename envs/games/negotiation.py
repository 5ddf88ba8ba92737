"""`mtrl/negotiation`: a seller and a buyer haggle, and neither knows the other's limit."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any, cast

from mtrl.chat.actions import answer_text, call_text
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.games.game import Game, GameOptions
from mtrl.envs.tools.functions import ToolError
from mtrl.rewards.bargains import BUYER, SELLER, Sale, agreed_price
from mtrl.rewards.dialogue import Said, said_by
from mtrl.types import Task

_ITEMS = ("lamp", "clock", "chair", "kettle", "rug", "mirror", "radio", "bicycle")
_MAX_PRICE = 100
_MARGINS = (40, 25, 10, 0)  # that the scripted side asks for, offer by offer


@cache
def _sales() -> tuple[Sale, ...]:
    drawn = product(_ITEMS, range(10, 50, 5), range(55, 95, 5))
    sales = []
    for number, (item, cost, worth) in enumerate(drawn):
        question = f"A {item} that cost {cost} and is worth {worth}."
        sales.append(Sale(str(number), question, item=item, cost=cost, worth=worth))
    return tuple(sales)


class NegotiationOptions(GameOptions, GeneratedOptions):
    pass


class Negotiation(Game):
    Options = NegotiationOptions
    roles = (SELLER, BUYER)
    answer_form = f"{answer_text('...')} with their last price to take it, or with no to walk away"
    repeatable_tools = ("offer",)

    def load_tasks(self) -> Sequence[Task]:
        return _sales()

    def tools_of(self, role: str) -> Sequence[Callable[..., Any]]:
        return [self.offer]

    def briefing(self, role: str) -> tuple[str, str]:
        sale, turns = self._sale, f"Both sides have {self.options.max_turns} turns in all."
        if role == SELLER:
            return f"Sell as dearly as you can. {turns}", f"Your {sale.item} cost you {sale.cost}."
        return (
            f"Buy as cheaply as you can. {turns}",
            f"The {sale.item} is worth {sale.worth} to you.",
        )

    def offer(self, price: int) -> Said:
        """Offer a price."""
        if not 0 <= price <= _MAX_PRICE:
            raise ToolError(f"a price is from 0 to {_MAX_PRICE}")
        return Said(str(price))

    def solved(self) -> bool:
        """A deal at which neither side loses."""
        price = agreed_price(self.transcript)
        return price is not None and self._sale.cost <= price <= self._sale.worth

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"deal_rate": float(agreed_price(self.transcript) is not None)}

    def demonstrate(self) -> str:
        """It gives way step by step, and takes any offer that is as good as its own next."""
        steps, selling = self.transcript.steps, self.role == SELLER
        limit, sign = (self._sale.cost, 1) if selling else (self._sale.worth, -1)
        is_last = len(steps) + 2 >= self.options.max_turns
        offers_made = len(said_by(self.role, steps))
        margin = _MARGINS[-1 if is_last else min(offers_made, len(_MARGINS) - 1)]
        offers = said_by(BUYER if selling else SELLER, steps)
        if offers and sign * (int(offers[-1]) - limit) >= margin:
            return self.with_thought("That will do.", answer_text(offers[-1]))
        return self.with_thought(
            "I can do better.", call_text("offer", {"price": limit + sign * margin})
        )

    @property
    def _sale(self) -> Sale:
        return cast(Sale, self.transcript.task)
