"""A verifiers environment, loaded once and served on an event loop in the background."""

import asyncio
import atexit
import json
import os
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import env_config_type, resolve_env_config

from mtrl.errors import EnvFailure, UsageError
from mtrl.runtime.background import in_background
from mtrl.runtime.servers import PARTNER_KEY, key_variable_for, served_model

_HARNESS = "mtrl_verifiers"
_CLOUD = ('"type":"prime"', '"type":"modal"', "pinference.ai")
_USER = "user"
_SECONDS_TO_START = 600
_CLASSIC = (
    "{taskset} is written for verifiers' classic API, which verifiers 0.4 has removed. Install it "
    "beside verifiers 0.3 in a virtual environment of its own, and run it from there as the "
    "program of mtrl/agent. docs/ecosystem.md shows how"
)


class Host:
    def __init__(
        self, taskset: str, config: dict[str, Any], max_turns: int, size: int, user: str | None
    ):
        try:
            self.env = vf.load_environment(_local_config(taskset, config, max_turns, user))
            self.tasks = list(islice(self.env.taskset, size))
        except UsageError:
            raise
        except Exception as error:  # its loaders raise many kinds
            if _is_classic(taskset):
                raise UsageError(_CLASSIC.format(taskset=taskset)) from error
            raise UsageError(f"verifiers cannot load {taskset!r}: {error}") from error
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        in_background(self._loop.run_forever)
        started = Future[None]()
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(started), self._loop)
        wait([started, self._serving], _SECONDS_TO_START, FIRST_COMPLETED)
        if not started.done():
            problem = self._serving.exception() if self._serving.done() else "it hung"
            raise EnvFailure(f"verifiers did not start: {problem!r}")
        atexit.register(self._close)

    async def play(self, task: int, url: str, key: str) -> list[Any]:
        """The policy's traces. verifiers keeps a client for each URL, so all episodes share one."""
        context = vf.ModelContext(key, vf.EvalClientConfig(base_url=url, api_key_var="MTRL_NO_KEY"))
        running = self.env.run_episode(self.tasks[task], context)
        try:
            episode = await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(running, self._loop)
            )
        except Exception as error:
            raise EnvFailure(f"verifiers failed: {error!r}") from error
        if not episode.ok:
            errors = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)]
            raise EnvFailure(
                f"verifiers failed: {errors[-1].message if errors else 'no cause given'}"
            )
        if not (traces := [trace for trace in episode.traces if trace.agent.config.model == key]):
            raise EnvFailure("verifiers failed: the episode has no trace of the policy")
        return traces

    async def _serve(self, started: Future[None]) -> None:
        async with self.env.serving():
            started.set_result(None)
            await self._stop.wait()

    def _close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        wait([self._serving], 30)


@cache
def host_for(taskset: str, config: str, max_turns: int, size: int, user: str | None) -> Host:
    return Host(taskset, json.loads(config), max_turns, size, user)


def _local_config(taskset: str, given: dict[str, Any], max_turns: int, user: str | None) -> Any:
    """verifiers' defaults are its vendor's cloud."""
    seats = list(
        agent_config_fields(env_config_type(taskset, given.get("id", "")).model_construct())
    )
    has_a_user = len(seats) == 2 and _USER in seats
    if len(seats) != 1 + has_a_user:
        raise UsageError(f"{taskset} has the agents {seats}; mtrl plays one, beside at most a user")
    if has_a_user and not user:
        raise UsageError(f"{taskset} has a simulated user: give its model as the option user")
    if user and not has_a_user:
        raise UsageError(f"user: {taskset} has no simulated user; config.id user-sim gives it one")
    local = {"harness": {"id": _HARNESS}, "runtime": {"type": "subprocess"}, "max_turns": max_turns}
    agents = {seat: local | given.get(seat, {}) for seat in seats}
    if user:
        address, model = served_model(user, "user")
        variable = None if PARTNER_KEY in os.environ else key_variable_for(address)
        client = {"base_url": str(address), "api_key_var": variable or PARTNER_KEY}
        agents[_USER] |= {"model": model, "client": {"type": "eval", **client}}
    config = resolve_env_config(
        given | agents | {"taskset": {**given.get("taskset", {}), "id": taskset}}
    )
    if sign := next((sign for sign in _CLOUD if sign in config.model_dump_json()), None):
        raise UsageError(
            f"{taskset} is set to use a cloud service ({sign}); override that in config"
        )
    return config


def _is_classic(taskset: str) -> bool:
    """By its source, since such a module often fails to import under verifiers 0.4."""
    with suppress(ImportError, ValueError, OSError):
        spec = find_spec(taskset.rpartition("/")[2].replace("-", "_"))
        return bool(spec and spec.origin and b"load_environment" in Path(spec.origin).read_bytes())
    return False
