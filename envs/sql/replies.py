"""Finding the query in what a model writes."""

import re

_FENCED = re.compile(r"```(?:(?:sqlite3?|sql)\b)?(.*?)```", re.S | re.I)
_QUOTED = re.compile(r"`([^`]+)`")
_FROM = re.compile(r"\bfrom\b", re.I)
_COMMENTS = r"(?:\s|--[^\n]*+|/\*.*?\*/)*+"
_WITH = r"WITH\s++(?:RECURSIVE\s++)?\S++\s*+(?:\([^()]{0,500}\)\s*+)?AS\s*+\("
_STARTS_A_QUERY = re.compile(rf"(?>{_COMMENTS})(?:SELECT\b|VALUES\s*+\(|{_WITH})", re.S | re.I)
_UP_TO_ITS_END = r"""(?:'[^']*+'|"[^"]*+"|[^;\n]|\n(?![ \t]*+\n))*+"""
# Only capitals tell a query from a sentence that begins with Select.
_IN_PROSE = re.compile(rf"(?:^|(?<=:)|(?<= is))[ \t]?((?:SELECT\b|{_WITH}){_UP_TO_ITS_END})", re.M)
_MAX_CHARS = 40_000


def unfenced(text: str) -> str:
    fence = _FENCED.fullmatch(text.strip())
    return fence[1] if fence else text


def query_in(reply: str, is_marked: bool) -> str | None:
    """The last one in a code block, or else in backticks, or else on lines of its own.

    A reply that `is_marked` as the answer is taken whole if it begins as a query does.
    """
    reply = reply[-_MAX_CHARS:]
    if _STARTS_A_QUERY.match(reply) and (is_marked or reply.startswith(("select", "with"))):
        return reply
    fenced = list(filter(_STARTS_A_QUERY.match, _FENCED.findall(reply)))
    # A sentence may mention `SELECT` or `SELECT COUNT(*)`, and mean no query by it.
    quoted = list(filter(_FROM.search, filter(_STARTS_A_QUERY.match, _QUOTED.findall(reply))))
    if in_code := fenced or quoted:
        return str(in_code[-1]).strip()
    in_prose = _IN_PROSE.findall(reply)
    return in_prose[-1].strip().removesuffix(".") if in_prose else None
