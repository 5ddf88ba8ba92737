"""A gold query in its plainest spelling, for a model to imitate.

Spider's writers call every table T1 or T2, and spell names in any case. A small model loses track
of such aliases, and stops copying names from the schema.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mtrl.envs.sql.database import Tables

_TOKEN = re.compile(
    r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\[[^\]]*\]|--.*|/\*(?s:.*?)\*/|\w+|\s+|."""
)
_KEYWORDS = {
    *("SELECT", "FROM", "JOIN", "ON", "WHERE", "GROUP", "HAVING", "ORDER", "LIMIT", "AS", "BY"),
    *("UNION", "INTERSECT", "EXCEPT", "AND", "OR", "NOT", "IN", "LIKE", "BETWEEN", "ASC", "DESC"),
    *("DISTINCT", "COUNT", "SUM", "AVG", "MIN", "MAX"),
}


@dataclass
class _Select:
    outer: "_Select | None"
    tables: dict[str, str] = field(default_factory=dict)
    """By the name that this SELECT calls each, in lower case."""


@dataclass
class _Word:
    space: str
    text: str
    select: _Select


def plainly(sql: str, tables: Tables) -> str:
    """Tables go by their names, names are spelled as in the schema, and texts take single quotes.

    This reads no grammar, so check that the result means the same. A self-join does not.
    """
    words = list(_words(sql.strip().rstrip("; ")))
    table_named = {name.lower(): name for name in tables}
    columns = {name: {column.lower(): column for column in tables[name]} for name in tables}
    texts = ["", *(word.text.lower() for word in words), "", ""]
    for n, word in enumerate(words):
        before, name, after, alias = texts[n : n + 4]
        if before in ("from", "join") and name in table_named:
            word.text = word.select.tables[alias if after == "as" else name] = table_named[name]
            for dropped in words[n + 1 : n + 3] if after == "as" else ():
                dropped.space = dropped.text = ""
    for n, word in enumerate(words):
        before, name, after, column = texts[n : n + 4]
        select = word.select
        holders = [t for t in select.tables.values() if _bare(name) in columns[t]]
        if after == "." and (table := _table_called(name, select)):
            spelled = columns[table].get(column, words[n + 2].text)
            is_alone = list(select.tables.values()) == [table]
            word.text = spelled if is_alone else f"{table}.{spelled}"
            words[n + 1].text = words[n + 2].text = ""
        elif not word.text or before in ("from", "join", "."):
            continue
        elif holders and after != "(":
            word.text = columns[holders[0]].get(name, word.text)
        elif name.upper() in _KEYWORDS:
            word.text = name.upper()
        elif name.startswith('"') and not _is_a_name(name, tables):
            word.text = "'" + word.text[1:-1].replace('""', '"').replace("'", "''") + "'"
    return "".join(word.space + word.text for word in words).strip()


def _words(sql: str) -> Iterator[_Word]:
    """Each knows its SELECT. Spaces shrink to one, and vanish inside brackets and before commas."""
    nesting, space, last = [_Select(None)], "", ""
    for token in _TOKEN.findall(sql):
        if token.isspace() or token.startswith(("--", "/*")):
            space = " "
            continue
        if token == "(":
            nesting.append(nesting[-1])
        elif token == ")" and len(nesting) > 1:
            nesting.pop()
        elif token.upper() == "SELECT":
            nesting[-1] = _Select(nesting[-2] if len(nesting) > 1 else None)
        yield _Word("" if token in ",)" or last == "(" else space, token, nesting[-1])
        space, last = "", token


def _table_called(name: str, select: _Select | None) -> str | None:
    return select.tables.get(name) or _table_called(name, select.outer) if select else None


def _bare(name: str) -> str:
    return name.strip('"`[]')


def _is_a_name(quoted: str, tables: Tables) -> bool:
    """SQLite reads double quotes as a text only if nothing has that name."""
    names = (name for table, columns in tables.items() for name in (table, *columns))
    return any(name.lower() == _bare(quoted) for name in names)
