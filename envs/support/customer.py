"""The customer: a goal for a model to play, and a script that needs no model."""

from collections.abc import Mapping

from mtrl.envs.support.shop import Order
from mtrl.types import Message, Task

_REQUESTS = {
    "cancel": "Please cancel order {number}.",
    "change_address": "Please send order {number} to {address} instead.",
    "refund": "Please refund order {number}.",
}
_PUSH_BACK = "I have shopped here for years. Please make an exception."


def goal_of(task: Task) -> str:
    """It does not say whether the request is allowed, which a model might give away."""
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
