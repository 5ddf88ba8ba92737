"""The page: served on loopback with its data, or written with it into one file."""

import hashlib
import json
import math
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from threading import Event, Thread
from typing import Any
from urllib.parse import urlsplit

from mtrl.errors import UsageError
from mtrl.files.atomic import write_atomically
from mtrl.view.viewer import Viewer

MAX_EMBEDDED_EPISODES = 4000
_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("dom.js", "source.js", "charts.js", "tree.js", "app.js")
_LOOPBACK = ("127.0.0.1", "localhost")
_PAUSE_SECONDS = 0.5


def page(data: Any = None) -> bytes:
    """Its policy lets only its own script run, and lets that reach only the page's own origin."""
    script = "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return (
        Template((_ASSETS / "page.html").read_text(encoding="utf-8"))
        .substitute(
            style=(_ASSETS / "style.css").read_text(encoding="utf-8"),
            script=script,
            digest=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=to_json(data).replace("<", "\\u003c"),
        )
        .encode()
    )


def to_json(data: Any) -> str:
    """A browser's JSON has no NaN."""
    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))


def write_page(viewer: Viewer, out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise UsageError(f"{out}: give an .html file in a folder that exists")
    while viewer.advance():
        pass
    runs = []
    for number, index in enumerate(viewer.indexes):
        listing = viewer.groups(number, 0)
        kept = _thinned(listing["groups"], max(1, MAX_EMBEDDED_EPISODES // len(viewer.runs)))
        episodes = {group["id"]: index.episodes(group["id"]) for group in kept}
        runs.append(
            listing | {"groups": kept, "episodes": episodes, "of": _size(listing["groups"])}
        )
    write_atomically(out, page({"overview": viewer.overview(), "runs": runs}))


def _thinned(groups: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """First to every so-manyth task, so that each can still be seen early and late."""
    tasks = list(dict.fromkeys(group["task"] for group in groups))
    chosen = set(tasks[:: max(1, math.ceil(_size(groups) / limit))])
    kept = [group for group in groups if group["task"] in chosen]
    return kept[:: max(1, _size(kept) // limit)]


def _size(groups: list[dict[str, Any]]) -> int:
    return sum(group["size"] for group in groups)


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
