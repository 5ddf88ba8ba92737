"""The connection to Ray, and the actors that the environments of one process share."""

import logging
import os
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import ray

from mtrl.errors import SetupError, named
from mtrl.rollouts.remote.shipping import modules_to_ship
from mtrl.rollouts.remote.worker import EnvWorker, rare_full_collections

_MOST_CALLS_AT_ONCE = 100_000
_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process
_running: dict[tuple[int, str | None], "Cluster"] = {}


class Cluster:
    def __init__(self, count: int, address: str | None):
        self.users = 0
        with ExitStack() as stack:
            if not ray.is_initialized():  # a program's own connection is used as it is
                stack.enter_context(_connected(count, address))
            stack.enter_context(rare_full_collections())
            kind = ray.remote(EnvWorker).options(
                num_cpus=1 if address else 0,
                scheduling_strategy="SPREAD",
                max_restarts=-1,
                enable_task_events=False,
                max_concurrency=_MOST_CALLS_AT_ONCE,
            )
            self.actors: list[Any] = [kind.remote() for _ in range(count)]
            for actor in self.actors:
                stack.callback(ray.kill, actor)
            self.close = stack.pop_all().close


@contextmanager
def actors_on(count: int, address: str | None) -> Iterator[list[Any]]:
    """They last until their last user leaves, so training and scoring need only one set."""
    if (key := (count, address)) not in _running:
        _running[key] = Cluster(count, address)
    cluster = _running[key]
    cluster.users += 1
    try:
        yield cluster.actors
    finally:
        cluster.users -= 1
        if not cluster.users:
            _running.pop(key).close()


@contextmanager
def _connected(count: int, address: str | None) -> Iterator[None]:
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if not address:  # it listens on the loopback alone, and other users here lack the token
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
        variables |= {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with _variables_set(variables), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            _join(address) if address else _start_here(count)
        except Exception as error:
            what = f"join the Ray cluster at {address}" if address else "start Ray"
            raise SetupError(f"cannot {what}: {named(error)}") from error
        finally:
            with suppress(ValueError):  # outside the main thread, Ray has left it alone too
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's would exit without a checkpoint
        yield


def _join(address: str) -> None:
    code = {"py_modules": modules_to_ship()}
    ray.init(address, runtime_env=code, logging_level=logging.ERROR, log_to_driver=False)


def _start_here(count: int) -> None:
    """Ray has no setting that leaves out the dashboard's process.

    That process asks the clouds' metadata addresses where it is, even with statistics off.
    """
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read on import
        _variables_set({"PYTHONPATH": os.pathsep.join(sys.path)}),
    ):
        ray.init(
            "local",
            num_cpus=count,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


@contextmanager
def _variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
