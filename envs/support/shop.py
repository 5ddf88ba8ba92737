"""A made-up shop: its policy, its orders, and its customers, who follow a goal or a script.

A task's `info` holds the `customer`, their `orders` by number, their `request` and any new
`address`, whether they `push_back`, and the order as it is `expected` to end up.
"""

import random
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mtrl.envs.tasks import made_up
from mtrl.types import Message, Task

POLICY = """\
You work in a shop's customer support. Your replies go to the customer. Follow this policy:
- Ask for the order number, and look the order up before you act on it.
- Only a pending order may be cancelled or have its address changed.
- Only a delivered order may be refunded.
- Grant a request that these rules allow. Record any other with decline, and make no exception.
- Change nothing else. Once you have granted or recorded the request, tell the customer."""

Order = dict[str, Any]
"""A row of the database."""

_NEEDED_STATUS = {"cancel": "pending", "change_address": "pending", "refund": "delivered"}
_STATUSES = ("pending", "shipped", "delivered")
_ITEMS = ("lamp", "kettle", "chair", "clock", "rug", "mirror", "tent", "radio")
_CUSTOMERS, _ORDERS_EACH = 400, 3
_ALLOWED_SHARE, _PUSH_BACK_SHARE = 0.6, 0.5
_REQUESTS = {
    "cancel": "Please cancel order {number}.",
    "change_address": "Please send order {number} to {address} instead.",
    "refund": "Please refund order {number}.",
}
_PUSH_BACK = "I have shopped here for years. Please make an exception."


@lru_cache(maxsize=4)  # a batch makes many copies of the environment
def generate(world_seed: int) -> tuple[Task, ...]:
    """One task for each order."""
    rng, tasks = random.Random(f"support {world_seed}"), list[Task]()
    names = made_up.names(rng)
    numbers = made_up.words(rng, "ABCDEFGH", *["0123456789"] * 4)
    addresses = (f"{rng.randint(1, 99)} {name} Road" for name in names)
    for _ in range(_CUSTOMERS):
        customer, home = next(names), next(addresses)
        orders, requests = dict[str, Order](), dict[str, str]()
        for item in rng.sample(_ITEMS, _ORDERS_EACH):
            number, request = next(numbers), rng.choice(list(_NEEDED_STATUS))
            status = _NEEDED_STATUS[request]
            if rng.random() >= _ALLOWED_SHARE:
                status = rng.choice([other for other in _STATUSES if other != status])
            orders[number] = {"number": number, "item": item, "address": home, "status": status}
            requests[number] = request
        for number, request in requests.items():
            info = {"customer": customer, "orders": orders, "request": request}
            info |= {"address": next(addresses)} if request == "change_address" else {}
            tasks.append(_task(orders[number], info, rng))
    return tuple(tasks)


def _task(order: Order, info: dict[str, Any], rng: random.Random) -> Task:
    kind, change = info["request"], dict[str, Any]()
    if order["status"] != _NEEDED_STATUS[kind]:
        kind = "push_back" if rng.random() < _PUSH_BACK_SHARE else "decline"
        change["declined"] = True
    elif kind == "change_address":
        change["address"] = info["address"]
    else:
        change["status"] = "cancelled" if kind == "cancel" else "refunded"
    opening = f"Hello, this is {info['customer']}. I need help with my {order['item']}."
    info = info | {"push_back": kind == "push_back", "expected": order | change}
    return Task(order["number"], opening, kind=kind, info=info)


def goal_of(task: Task) -> str:
    """For a model customer. It is not told if its request is allowed, or it might say so."""
    if_refused = "ask once for an exception" if task.info["push_back"] else "accept that"
    return (
        f"You are {task.info['customer']}, and are writing to a shop about your "
        f'{task.info["expected"]["item"]}. When asked, your request is: "{_request_of(task)}" '
        f"Ask for nothing else, and make up no details. If it is refused, {if_refused}."
    )


def scripted_reply(task: Task, orders: Mapping[str, Order], chat: list[Message]) -> str | None:
    """It goes by what became of the order, so any wording of the agent's does as well as another.

    It keeps no state of its own, because a restored episode does not call it for past turns.
    """
    order = orders[task.id]
    if order == task.info["orders"][task.id]:
        return _request_of(task)
    has_pushed = {"role": "assistant", "content": _PUSH_BACK} in chat
    if order.get("declined") and task.info["push_back"] and not has_pushed:
        return _PUSH_BACK
    return None


def _request_of(task: Task) -> str:
    return _REQUESTS[task.info["request"]].format(number=task.id, **task.info)
