"""What the schema has to say about a name that a query got wrong. SQLite only repeats the name."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from mtrl.envs.sql.database import Tables

_BAD_NAME = re.compile(r"(no such column|ambiguous column name|no such table): (?:.*\.)?(.{1,200})")
_MOST_NAMES = 3


def with_a_hint(error: str, tables: Tables) -> str:
    """It names the nearest tables or columns, and knows nothing of the question."""
    if not (found := _BAD_NAME.fullmatch(error)):
        return error
    problem, name = found.groups()
    if problem == "no such table":
        nearest = _nearest(name, tables)
        return f"{error}. Did you mean {' or '.join(nearest)}?" if nearest else error
    columns = _nearest(name, (column for of_table in tables.values() for column in of_table))
    places = [
        f"{column} is in {' and '.join([t for t in tables if column in tables[t]][:_MOST_NAMES])}"
        for column in columns
    ]
    return f"{error}. The column {', and '.join(places)}." if places else error


def _nearest(name: str, known: Iterable[str]) -> list[str]:
    """Those that differ only in case or underscores, or else the one that is most alike."""
    plain = {each: _plain(each) for each in known}
    best = get_close_matches(_plain(name), plain.values(), n=1, cutoff=0.55)
    return [each for each in plain if plain[each] in best][:_MOST_NAMES]


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
