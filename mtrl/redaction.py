"""Keeping secrets out of stored files, pages and the policy's context.

A secret is found by its name or its shape. Once found, its value is hidden wherever it turns up,
such as in an error that quotes a URL.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, SecretStr

REDACTED = "REDACTED"
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|authorization|cookie)s?(_(value|id|json))?$"
    r"|(api|access|secret|private)_?keys?(_id)?$|_key$|(^|_)(token|auth|bearer|pass|dsn)$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)(answer|question|prompt|input|output|text|label|id|sort|group|split|primary|foreign"
    r"|cache|public|reward|target|data)_key$|(^|_)(bos|eos|pad|unk|sep|stop|start|end|max)_token$"
)
_VALUE = r"""(?P<value>"[^"]+"|'[^']+'|[^\s"';&,]+)"""
_NAMED_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![\w-])--?(?P<name>[\w-]{{1,64}})\s+(?!-)(?={_VALUE})",
        rf"""["']--?(?P<name>[\w-]{{1,64}})["']\s*,\s*(?!["']-)(?={_VALUE})""",  # in a list
        rf"(?<![\w-])(?P<name>[\w-]{{1,64}})=(?={_VALUE})",
        rf"""["'](?P<name>[\w-]{{1,64}})["']\s*:\s*(?={_VALUE})""",
        r"""(?:\A|(?<=["']))(?P<name>[\w-]{1,64}): *(?=(?P<value>[^"'\n]+))""",  # a header
    )
]
_SHAPED_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://(?P<value>[^/\s\"']+)@",
        r"\bhttps?://[^\s?\"']{1,2000}\?(?P<value>[^\s\"']+)",
        r"\bBearer +(?P<value>[\w.~+/=-]{8,})",
        r"(?<![\w-])(?P<value>(?:sk-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza)[\w-]{16,})",
    )
]
# A shorter or a plainer value would also match ordinary words and numbers.
_DISTINCTIVE = re.compile(r"(?=.*[^\W\d])(?:(?=.*[\W\d]).{8,}|.{16,})", re.S)
_known: frozenset[str] = frozenset()
_typed_names: set[str] = set()


def redacted(value: Any, name: str = "") -> Any:
    """Settings, with `REDACTED` for each secret at any depth. The secrets are known from now on."""
    if isinstance(value, SecretStr):
        _typed_names.update(filter(None, [name]))
        return _hidden(value.get_secret_value())
    if isinstance(value, Mapping | BaseModel):
        inherited = name if _is_secret(name) else ""
        return {key: redacted(item, inherited or str(key)) for key, item in dict(value).items()}
    if type(value) in (list, tuple):
        flags = (item if isinstance(item, str) and item[:1] == "-" else "" for item in value)
        is_a_pair = len(value) == 2 and isinstance(value[0], str) and _is_secret(value[0])
        names = ["", value[0]] if is_a_pair else ["", *flags]
        inherited = name if _is_secret(name) else ""
        return [redacted(item, inherited or flag) for flag, item in zip(names, value, strict=False)]
    if _is_secret(name) and type(value) in (str, int) and value != "":
        return _hidden(str(value))
    return _redacted_text(value) if isinstance(value, str) else value


def scrubbed(text: str) -> str:
    """Without the value of any known secret, whether as it is or as JSON spells it."""
    for secret in sorted((known for known in _known if known in text), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def learn_the_variables() -> None:
    """A tool may quote an environment variable that holds a key."""
    for name, value in os.environ.items():
        if _is_secret(name) and not value.startswith("/"):
            _hidden(value)


def has_a_redaction(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_a_redaction, value.values()))
    if type(value) is list:
        return any(map(has_a_redaction, value))
    return isinstance(value, str) and REDACTED in value


def is_the_same(stored: Any, given: Any) -> bool:
    """Whether two settings are equal apart from their secrets, which may be added or renewed."""
    stored, given = redacted(stored), redacted(given)
    if isinstance(stored, dict) and isinstance(given, dict):
        return all(is_the_same(stored.get(key), given.get(key)) for key in stored | given)
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(is_the_same, stored, given))
    return bool(stored in (given, REDACTED) or (stored is None and given == REDACTED))


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|\W+", "_", name).lower().strip("_")
    is_named_so = _SECRET_NAME.search(words) and not _HARMLESS_NAME.search(words)
    return bool(is_named_so) or name in _typed_names


def _redacted_text(text: str) -> str:
    for pattern in (*_SHAPED_IN_TEXT, *_NAMED_IN_TEXT):
        for found in reversed(list(pattern.finditer(text))):
            if pattern in _SHAPED_IN_TEXT or _is_secret(found["name"]):
                start, end = found.span("value")
                quote = text[start] if text[start] in "\"'" else ""
                text = (
                    text[:start] + quote + _hidden(found["value"].strip("\"'")) + quote + text[end:]
                )
    return scrubbed(text)


def _hidden(secret: str) -> str:
    global _known
    # The password of user:password, and the token of Bearer token, may be quoted alone.
    parts = {secret, re.split("[: ]", secret)[-1]}
    new = {part for part in parts if _DISTINCTIVE.fullmatch(part) and REDACTED not in part}
    _known |= new | {json.dumps(part)[1:-1] for part in new}
    return REDACTED
