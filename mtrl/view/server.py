"""The page and its data, on loopback."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from typing import Any
from urllib.parse import urlsplit

from mtrl.errors import UsageError
from mtrl.view.page import page, to_json
from mtrl.view.viewer import Viewer

_LOOPBACK = ("127.0.0.1", "localhost")
_PAUSE_SECONDS = 0.5


@contextmanager
def serving(viewer: Viewer, port: int) -> Iterator[tuple[ThreadingHTTPServer, str]]:
    """The episodes are read in the background, so the page opens at once."""
    viewer.overview()  # a broken run is named now, and not in the browser

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, kind, body = _answer(viewer, self.path, self.headers.get("Host", ""))
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", f"{kind}; charset=utf-8")
                self.send_header("X-Content-Type-Options", "nosniff")
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer((_LOOPBACK[0], port), Handler)
    except OSError as error:
        raise UsageError(f"cannot listen on port {port}: {error.strerror}") from None
    stopped = Event()
    Thread(target=_keep_reading, args=(viewer, stopped), daemon=True).start()
    try:
        yield server, f"http://{_LOOPBACK[0]}:{server.server_port}/"
    finally:
        stopped.set()
        server.server_close()


def _keep_reading(viewer: Viewer, stopped: Event) -> None:
    while not stopped.is_set():
        more = False
        with suppress(OSError):
            more = viewer.advance()
        stopped.wait(0 if more else _PAUSE_SECONDS)


def _answer(viewer: Viewer, path: str, host: str) -> tuple[int, str, bytes]:
    # Another site could point a name of its own at 127.0.0.1, and then read the run.
    if host.partition(":")[0] not in _LOOPBACK:
        return 403, "text/plain", b"only for localhost"
    try:
        match urlsplit(path).path.strip("/").split("/"):
            case [""]:
                return 200, "text/html", page()
            case ["overview"]:
                data: Any = viewer.overview()
            case ["groups", run, start]:
                data = viewer.groups(int(run), int(start))
            case ["episodes", run, group]:
                data = viewer.indexes[int(run)].episodes(int(group))
            case _:
                raise LookupError(path)
    except (LookupError, ValueError, OSError) as error:
        return 404, "text/plain", ascii(error).encode()
    return 200, "application/json", to_json(data).encode()
