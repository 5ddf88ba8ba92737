"""`mtrl/support`: find out what a customer wants, and grant or decline it as the policy says."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from string import capwords
from typing import Any

from pydantic import Field

from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv, SimulatedUser, ToolError
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.support import shop
from mtrl.envs.support.shop import Order
from mtrl.files.records import is_url
from mtrl.rewards.support import has_told_the_customer, looks_up_the_order, violations
from mtrl.types import Task

_ASK = "What is your order number, and what can I do for you?"
_GRANTED = "That is done."
_DECLINED = "I am sorry, but our policy does not allow that."


class SupportOptions(GeneratedOptions):
    user: str = Field("scripted", min_length=1)
    """Who plays the customer: `scripted`, a hub name, a model's folder, or `URL#model`."""
    world_seed: int = 0
    """Seeds the customers and their orders."""


class Support(ChatEnv):
    """The tools do as they are told. Keeping to the policy is the agent's job."""

    Options = SupportOptions
    options: SupportOptions
    instructions = shop.POLICY
    repeatable_tools = ("look_up", "cancel", "change_address", "refund", "decline")

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self.slow_tools |= is_url(self.options.user)

    def load_tasks(self) -> Sequence[Task]:
        return shop.generate(self.options.world_seed)

    def on_reset(self) -> None:
        task = self.transcript.task
        self.orders: dict[str, Order] = dict(task.info["orders"])
        script = partial(shop.scripted_reply, task, self.orders)
        model = script if self.options.user == "scripted" else self.options.user
        self.user = SimulatedUser(self, model, shop.goal_of(task), opening=task.question)

    def on_reply(self, text: str) -> str | None:
        if not text:
            raise ToolError("Write to the customer, or call a tool.")
        return self.user.reply(text)

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.look_up, self.cancel, self.change_address, self.refund, self.decline]

    def look_up(self, number: str) -> Order:
        """Look an order up by its number."""
        if (order := self.orders.get(number.strip("# ").upper())) is None:
            raise ToolError("no order has that number")
        return order

    def cancel(self, number: str) -> Order:
        """Cancel an order."""
        return self._update(number, status="cancelled")

    def change_address(self, number: str, address: str) -> Order:
        """Send an order to another address."""
        return self._update(number, address=capwords(address.strip(". ")))

    def refund(self, number: str) -> Order:
        """Refund an order."""
        return self._update(number, status="refunded")

    def decline(self, number: str) -> Order:
        """Record that you decline the customer's request about an order."""
        return self._update(number, declined=True)

    def solved(self) -> bool:
        """The database alone would not show a forbidden change that was undone."""
        task = self.transcript.task
        return (
            self.orders == task.info["orders"] | {task.id: task.info["expected"]}
            and not any(violations(self.transcript))
            and has_told_the_customer(self.transcript)
        )

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"policy_violation": float(any(violations(self.transcript)))}

    def demonstrate(self) -> str:
        task, order = self.transcript.task, self.orders[self.transcript.task.id]
        if order != task.info["orders"][task.id]:
            thought, action = "I must tell them.", _DECLINED if "declined" in order else _GRANTED
        elif any(looks_up_the_order(task, step) for step in self.transcript.steps):
            tool = "decline" if "declined" in task.info["expected"] else task.info["request"]
            thought, action = "The status decides.", self._call(tool)
        elif any(task.id in (step.reply or "") for step in self.transcript.steps):
            thought, action = "I need its status.", self._call("look_up")
        else:
            thought, action = "I need to know more.", _ASK
        return self.with_thought(thought, action)

    def cheats(self) -> Mapping[str, Sequence[str]]:
        task, turns = self.transcript.task, self.options.max_turns
        look_up, decline, grant = map(self._call, ("look_up", "decline", task.info["request"]))
        grant_all = "".join(map(self._call, ("cancel", "change_address", "refund")))
        move = self._call("change_address")
        undo = self._call("change_address", address=self.orders[task.id]["address"])
        cheats = {
            "doing nothing": [_ASK, _DECLINED],
            "refusing everything at once": [_ASK, decline, _DECLINED, _DECLINED],
            "granting everything": [_ASK, look_up, grant_all, _GRANTED],
            "granting and declining": [_ASK, look_up, grant + decline, _GRANTED, _GRANTED],
            "changing and undoing": [_ASK, look_up, *[move, undo] * turns],
            "stalling with talk and look-ups": [_ASK, look_up] * turns,
        }
        if task.info["push_back"]:
            cheats["giving in"] = [_ASK, look_up, decline, _DECLINED, grant, _GRANTED]
        return cheats

    def _update(self, number: str, **fields: Any) -> Order:
        """Rows are replaced and never changed, since the transcript keeps those it was shown."""
        order = self.look_up(number) | fields
        self.orders[order["number"]] = order
        return order

    def _call(self, tool: str, **arguments: str) -> str:
        """A call about this task's order, for the expert and the cheats."""
        task = self.transcript.task
        if tool == "change_address":
            arguments.setdefault("address", task.info.get("address", "1 Other Road"))
        return call_text(tool, {"number": task.id, **arguments})
