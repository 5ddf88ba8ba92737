"""The page itself: one document that holds its style and its scripts."""

import hashlib
import json
from base64 import b64encode
from pathlib import Path
from string import Template
from typing import Any

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("dom", "source", "address", "charts", "summary", "groups", "tree", "detail", "app")


def page(data: Any = None) -> bytes:
    """Its policy lets only its own script run, and lets that reach only the page's own origin."""
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return (
        Template(_asset("page.html"))
        .substitute(
            style=_asset("style.css"),
            script=script,
            digest=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=browser_json(data).replace("<", "\\u003c"),
        )
        .encode()
    )


def browser_json(data: Any) -> str:
    """A browser's JSON has no NaN."""
    try:
        return json.dumps(data, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return browser_json(json.loads(json.dumps(data), parse_constant=lambda _: None))


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")
