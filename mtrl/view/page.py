"""The page, whole: with no data for the server to fill, or with it in one file."""

import hashlib
import json
import math
from base64 import b64encode
from pathlib import Path
from string import Template
from typing import Any

from mtrl.errors import UsageError
from mtrl.files.atomic import write_atomically
from mtrl.view.viewer import Viewer

MAX_EMBEDDED_EPISODES = 4000
_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("dom.js", "source.js", "charts.js", "tree.js", "app.js")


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
