"""What a negotiation was worth to each side."""

from dataclasses import dataclass
from typing import cast

from mtrl.rewards.dialogue import said_by
from mtrl.types import Task, Transcript

SELLER, BUYER = "seller", "buyer"


@dataclass(frozen=True, slots=True)
class Sale(Task):
    item: str = ""
    cost: int = 0
    """Known to the seller alone, as `worth` is to the buyer."""
    worth: int = 0


def agreed_price(transcript: Transcript) -> int | None:
    """A deal is an answer that repeats the other side's last offer."""
    if not transcript.steps:
        return None
    offers = said_by(BUYER if transcript.steps[-1].role == SELLER else SELLER, transcript.steps)
    return int(offers[-1]) if offers and transcript.answer == offers[-1] else None


def share_of_the_surplus(transcript: Transcript) -> float:
    """The two sides' shares sum to 1 in a deal that suits both. A loss counts down to -1."""
    sale, price = cast(Sale, transcript.task), agreed_price(transcript)
    if price is None:
        return 0.0
    gain = price - sale.cost if transcript.role == SELLER else sale.worth - price
    return max(-1.0, min(1.0, gain / (sale.worth - sale.cost)))
