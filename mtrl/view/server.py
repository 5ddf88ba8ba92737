"""Serving the page and its data on loopback."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from time import sleep
from typing import Any
from uuid import uuid4

import uvicorn
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from mtrl.errors import UsageError
from mtrl.runtime.background import in_background
from mtrl.view.page import browser_json, page
from mtrl.view.viewer import Viewer

_LOOPBACK = ("127.0.0.1", "localhost")
_PAUSE_SECONDS = 0.25
_YIELD_SECONDS = 0.001  # so that a waiting request gets the index's lock


@contextmanager
def serving(viewer: Viewer, port: int = 0) -> Iterator[str]:
    """Yield the page's address. The episodes are read in the background, so it opens at once."""
    try:
        listener = socket.create_server((_LOOPBACK[0], port))
    except OSError as error:
        raise UsageError(f"cannot listen on port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or a reply waits 40 ms
    headers = [
        ("X-Content-Type-Options", "nosniff"),
        ("Cache-Control", "no-store"),
        ("X-Viewer", uuid4().hex),  # an open page notices by it that another viewer has the port
    ]
    config = uvicorn.Config(_app(viewer), headers=headers, log_config=None, ws="none")
    config.timeout_graceful_shutdown = 1  # or a browser's open connection may hold it for ever
    server = uvicorn.Server(config)

    def keep_reading() -> None:
        while not server.should_exit:
            sleep(_YIELD_SECONDS if viewer.advance() else _PAUSE_SECONDS)

    Thread(target=keep_reading, daemon=True).start()
    running = in_background(server.run, [listener])
    try:
        yield f"http://{_LOOPBACK[0]}:{listener.getsockname()[1]}/"
    finally:
        server.should_exit = True
        running.result()


def _app(viewer: Viewer) -> TrustedHostMiddleware:
    routes = [
        Route("/", lambda _: HTMLResponse(page())),
        _json_route("/contents", viewer.contents),
        _json_route("/summary/{run:int}", viewer.summary),
        _json_route("/chart/{run:int}", viewer.chart, "metric"),
        _json_route("/groups/{run:int}/{since:int}", viewer.groups),
        _json_route("/search/{run:int}", viewer.search, "text"),
        _json_route("/group/{run:int}/{group:int}", viewer.group),
        _json_route("/tokens/{run:int}/{group:int}/{episode:int}", viewer.tokens),
    ]
    # Another site could point a name of its own at 127.0.0.1, and then read the run.
    return TrustedHostMiddleware(Starlette(routes=routes), _LOOPBACK)


def _json_route(path: str, answer: Callable[..., Any], *query: str) -> Route:
    """`answer` takes the numbers in the path, and then the `query` parameters."""

    def endpoint(request: Request) -> Response:
        try:
            data = answer(*request.path_params.values(), *(request.query_params[q] for q in query))
        except (LookupError, ValueError, OSError) as error:
            return PlainTextResponse(ascii(error), 404)
        return Response(browser_json(data), media_type="application/json")

    return Route(path, endpoint)
