"""A verifiers environment, run in the background with us as its model.

verifiers owns the loop of an episode. Its calls to the model come to an endpoint on loopback, and
each waits there until `step` has a reply for it.
"""

import asyncio
import atexit
import json
from functools import cache
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any
from uuid import uuid4

import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import env_config_type, resolve_env_config

from mtrl.errors import EnvFailure, UsageError
from mtrl.types import Message

_HARNESS = "mtrl_verifiers"
_CLOUD = ('"type":"prime"', '"type":"modal"', "pinference.ai")


class Exchange:
    """One episode. `events` gets each request, and last the finished episode or an error."""

    def __init__(self, host: "Host", task: Any):
        self.events: SimpleQueue[Any] = SimpleQueue()
        self.pending: asyncio.Future[Message] | None = None
        self._host, self._name = host, uuid4().hex
        host.exchanges[self._name] = self
        self._running = asyncio.run_coroutine_threadsafe(self._run(task), host.loop)

    def reply(self, message: Message) -> None:
        assert self.pending is not None
        self._host.loop.call_soon_threadsafe(_resolve, self.pending, message)

    def close(self) -> None:
        self._running.cancel()
        if self.pending:
            self.reply({"role": "assistant", "content": ""})

    async def _run(self, task: Any) -> None:
        client = vf.EvalClientConfig(base_url=self._host.url, api_key_var="MTRL_NO_KEY")
        try:
            self.events.put(
                await self._host.env.run_episode(task, vf.ModelContext(self._name, client))
            )
        except Exception as error:
            self.events.put(EnvFailure(f"verifiers failed: {error!r}"))
        finally:
            del self._host.exchanges[self._name]


class Host:
    def __init__(self, taskset: str, config: dict[str, Any], max_turns: int, size: int):
        try:
            self.env = vf.load_environment(_local_config(taskset, config, max_turns))
            self.tasks = list(islice(self.env.taskset, size))
        except UsageError:
            raise
        except Exception as error:  # its loaders raise many kinds
            raise UsageError(f"verifiers cannot load {taskset!r}: {error}") from error
        self.exchanges: dict[str, Exchange] = {}
        self.loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        Thread(target=self.loop.run_forever, daemon=True).start()
        ready: SimpleQueue[Exception | None] = SimpleQueue()
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(ready), self.loop)
        if problem := ready.get():
            raise EnvFailure(f"verifiers did not start: {problem!r}")
        atexit.register(self._close)

    def _close(self) -> None:
        for exchange in list(self.exchanges.values()):
            exchange.close()
        self.loop.call_soon_threadsafe(self._stop.set)
        self._serving.result(timeout=30)

    async def _serve(self, ready: SimpleQueue[Exception | None]) -> None:
        app = web.Application(client_max_size=1 << 28)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        try:
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            async with self.env.serving():
                ready.put(None)
                await self._stop.wait()
        except Exception as error:
            ready.put(error)
        finally:
            await runner.cleanup()

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        if (exchange := self.exchanges.get(body.get("model"))) is None:
            raise web.HTTPNotFound
        exchange.pending = self.loop.create_future()
        exchange.events.put(body)
        message = await exchange.pending
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
        }
        reply = {
            "id": uuid4().hex,
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
        }
        return web.json_response(reply | {"choices": [choice]})


@cache
def host_for(taskset: str, config: str, max_turns: int, size: int) -> Host:
    return Host(taskset, json.loads(config), max_turns, size)


def _local_config(taskset: str, given: dict[str, Any], max_turns: int) -> Any:
    """verifiers' defaults are its vendor's cloud."""
    agents = list(
        agent_config_fields(env_config_type(taskset, given.get("id", "")).model_construct())
    )
    if len(agents) != 1:
        raise UsageError(f"{taskset} has the agents {agents}, and mtrl plays exactly one")
    local = {"harness": {"id": _HARNESS}, "runtime": {"type": "subprocess"}, "max_turns": max_turns}
    own = {
        "taskset": {**given.get("taskset", {}), "id": taskset},
        agents[0]: local | given.get(agents[0], {}),
    }
    config = resolve_env_config(given | own)
    if sign := next((sign for sign in _CLOUD if sign in config.model_dump_json()), None):
        raise UsageError(
            f"{taskset} is set to use a cloud service ({sign}); override that in config"
        )
    return config


def _resolve(pending: "asyncio.Future[Message]", message: Message) -> None:
    if not pending.done():
        pending.set_result(message)
