"""A cap on what a judge may spend."""

from threading import Lock

from mtrl.errors import EnvFailure
from mtrl.rewards.judges.settings import BackendSettings
from mtrl.types import Usage


class Budget:
    """A call's cost is known only after it, so those under way may overshoot `max_cost`."""

    def __init__(self, settings: BackendSettings):
        self._settings, self._lock = settings, Lock()
        self._calls, self._cost = 0, 0.0

    def take_a_call(self) -> None:
        limits = self._settings
        with self._lock:
            if limits.max_calls is not None and self._calls >= limits.max_calls:
                raise EnvFailure(f"the judge has made its max_calls of {limits.max_calls}")
            if limits.max_cost is not None and self._cost >= limits.max_cost:
                raise EnvFailure(f"the judge has spent its max_cost of {limits.max_cost:g}")
            self._calls += 1

    def pay(self, read: int, written: int) -> Usage:
        cost = (read * self._settings.input_price + written * self._settings.output_price) / 1e6
        with self._lock:
            self._cost += cost
        return Usage(tokens=read + written, cost=cost)
