"""Generated databases. Their columns have code names, which only a glossary table explains."""

import random
import sqlite3
from contextlib import closing
from functools import lru_cache
from itertools import product
from typing import Any

from mtrl.envs.sql.datasets import SqlTask

_DATABASES, _ITEMS, _MAKERS, _CITIES, _MEASURES = 300, 18, 6, 3, 3
_TABLES = ("ships", "engines", "lamps", "clocks")
_MEANINGS = (
    *("weight", "price", "height", "width", "stock", "rating", "length", "depth", "volume", "cost"),
    *("power", "speed", "range", "mass", "size", "value", "score", "rank", "grade", "tax"),
    *("margin", "profit", "demand", "duty", "fee", "rent", "load", "noise", "heat", "drag"),
    *("torque", "charge", "radius", "span", "girth", "wear", "yield", "bonus", "deposit", "refund"),
)
_AGGREGATES = {"total": "SUM", "highest": "MAX", "lowest": "MIN"}
_SYLLABLES = [first + second for first, second in product("bdfgklmnprstvz", "aeiou")]
_PROBE = "SELECT field FROM glossary WHERE meaning = '{}'"


@lru_cache(maxsize=4)
def generate(seed: int) -> tuple[SqlTask, ...]:
    """One task of each kind for each database. No question comes twice."""
    rng, tasks = random.Random(seed), dict[str, SqlTask]()
    for number in range(_DATABASES):
        while not (drawn := _draw(rng, f"db{number}")) or any(t.question in tasks for t in drawn):
            pass
        tasks |= {task.question: task for task in drawn}
    return tuple(tasks.values())


def _draw(rng: random.Random, db_id: str) -> list[SqlTask]:
    """A database's tasks; or none, if the wrong column would solve one of them."""
    numbers = rng.sample(range(len(_SYLLABLES) ** 2), _MEASURES + _CITIES + _MAKERS + _ITEMS)
    words = (_SYLLABLES[n // len(_SYLLABLES)] + _SYLLABLES[n % len(_SYLLABLES)] for n in numbers)
    codes = [f"{next(words)}x" for _ in range(_MEASURES)]  # the x keeps them clear of keywords
    cities = [next(words).title() for _ in range(_CITIES)]
    makers = [(next(words).title(), cities[n % _CITIES]) for n in range(_MAKERS)]
    items: list[tuple[Any, ...]] = [
        (next(words).title(), makers[n % _MAKERS][0], *rng.sample(range(100, 1000), _MEASURES))
        for n in range(_ITEMS)
    ]
    glossary = list(zip(rng.sample(_MEANINGS, _MEASURES), codes, strict=True))
    table, measures = rng.choice(_TABLES), ", ".join(f"{code} INT" for code in sorted(codes))
    contents: dict[str, list[Any]] = {
        f"{table} (name TEXT, maker TEXT, {measures})": items,
        "makers (maker TEXT, city TEXT)": makers,
        "glossary (meaning TEXT, field TEXT)": glossary,
    }
    questions = _questions(rng, table, rng.choice(items)[0], rng.choice(makers)[0], cities[0])
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        connection.execute("PRAGMA page_size = 1024")
        for definition, rows in contents.items():
            connection.execute(f"CREATE TABLE {definition}")
            name, slots = definition.split()[0], ", ".join("?" * len(rows[0]))
            connection.executemany(f"INSERT INTO {name} VALUES ({slots})", rows)
        for _, sql in questions.values():
            results = {connection.execute(sql.format(code)).fetchone() for code in codes}
            if len(results) < len(codes) or (0,) in results:
                return []
        database = connection.serialize()
    return [
        SqlTask(
            f"{db_id}-{kind}",
            question.format(meaning),
            (sql.format(code),),
            kind=kind,
            info={"db_id": db_id},
            database=database,
            probe=_PROBE.format(meaning),
            clues=(code,),
        )
        for kind, (question, sql) in questions.items()
        for meaning, code in [rng.choice(glossary)]
    ]


def _questions(
    rng: random.Random, table: str, item: str, maker: str, city: str
) -> dict[str, tuple[str, str]]:
    """By kind: a question with a gap for a meaning, and its query with a gap for that column."""
    least, (first, second) = rng.randrange(200, 900), rng.choices(list(_AGGREGATES), k=2)
    return {
        "lookup": (
            f"Among the {table}, what is the {{}} of {item}?",
            f"SELECT {{}} FROM {table} WHERE name = '{item}'",
        ),
        "count": (
            f"How many {table} have a {{}} above {least}?",
            f"SELECT COUNT(*) FROM {table} WHERE {{}} > {least}",
        ),
        "aggregate": (
            f"What is the {first} {{}} of the {table} made by {maker}?",
            f"SELECT {_AGGREGATES[first]}({{}}) FROM {table} WHERE maker = '{maker}'",
        ),
        "join": (
            f"What is the {second} {{}} of the {table} made in {city}?",
            f"SELECT {_AGGREGATES[second]}({{}}) FROM {table} JOIN makers USING (maker) "
            f"WHERE city = '{city}'",
        ),
    }
