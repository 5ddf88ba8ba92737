"""What the expert of mtrl/sql writes, and what an error tells the model."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtrl.chat.actions import call_text, parse_action
from mtrl.envs.sql.hints import with_a_hint
from mtrl.envs.sql.plain import plainly

SCRIPT = """CREATE TABLE Owners (id INT, Name TEXT, Email_Address TEXT);
CREATE TABLE Pets (id INT, Name TEXT, PetType TEXT, owner INT, "Born In" INT);
CREATE VIEW broken AS SELECT x FROM gone;
INSERT INTO Owners VALUES (1, 'Ann', 'a'), (2, 'Bo', 'b'), (3, 'Cy', 'c');
INSERT INTO Pets VALUES (7, 'Rex', 'Dog', 1, 2001), (8, 'Tom', 'Cat', 2, 2002);"""
TABLES = {"Owners": ["id", "Name"], "Pets": ["id", "PetType"]}
WORDS = "select", "from", "join", "as", "on", "pets", "id", "t1", "--"
JOINED = "FROM Owners JOIN Pets ON Owners.id = Pets.owner"


@pytest.fixture
def env_with(tmp_path):
    with closing(sqlite3.connect(tmp_path / "pets.sqlite")) as connection:
        connection.executescript(SCRIPT)

    def make(gold="SELECT Name FROM Pets"):
        rows = [{"db_id": "pets", "question": "Which?", "query": gold}]
        env = gym.make("mtrl/sql", data=rows, databases=tmp_path, split="all").unwrapped
        env.reset(seed=0)
        return env

    return make


def first_query(env):
    return parse_action(env.demonstrate()).calls[0].arguments["sql"]


@pytest.mark.parametrize(
    ("gold", "plain"),
    [
        ("select count( * ) ,  pettype from PETS ;", "SELECT COUNT(*), PetType FROM Pets"),
        (
            "SELECT T1.name, T2.pettype FROM owners AS T1 JOIN pets AS T2 ON T1.ID = T2.owner "
            'WHERE T2.pettype != "it\'s  ,"',
            f"SELECT Owners.Name, Pets.PetType {JOINED} WHERE Pets.PetType != 'it''s  ,'",
        ),
        (
            "SELECT T1.name FROM owners AS T1 EXCEPT SELECT T1.name FROM pets AS T1",
            "SELECT Name FROM Owners EXCEPT SELECT Name FROM Pets",
        ),
        (
            "SELECT a.id FROM owners AS a WHERE 0 < (SELECT 1 FROM pets AS b WHERE b.owner = a.id)",
            "SELECT id FROM Owners WHERE 0 < (SELECT 1 FROM Pets WHERE owner = Owners.id)",
        ),
        ('SELECT T1."born in" FROM pets AS T1 -- a year', 'SELECT "born in" FROM Pets'),
    ],
)
def test_the_expert_spells_a_gold_plainly(env_with, gold, plain):
    assert first_query(env_with(gold)) == plain


def test_a_gold_that_needs_its_aliases_stays_as_it_is(env_with):
    gold = "SELECT a.Name FROM Pets AS a JOIN Pets AS b ON a.id < b.id WHERE b.id = 99"
    assert first_query(env_with(gold)) == gold


@given(st.lists(st.sampled_from([*"(),.'\" ;", *WORDS])))
def test_no_text_makes_the_speller_or_the_hint_raise(pieces):
    text = " ".join(pieces)
    assert "--" not in plainly(text.replace("'", "").replace('"', ""), TABLES)
    assert isinstance(plainly(text, TABLES), str)
    assert with_a_hint(f"no such column: {text}", TABLES).startswith(f"no such column: {text}")


@pytest.mark.parametrize(
    ("sql", "hint"),
    [
        ("SELECT pet_type FROM Pets", "pet_type. The column PetType is in Pets."),
        ("SELECT email FROM Owners", "email. The column Email_Address is in Owners."),
        ("SELECT o.PetType FROM Owners o", "o.PetType. The column PetType is in Pets."),
        (f"SELECT name {JOINED}", "name. The column Name is in Owners and Pets."),
        ("SELECT * FROM owner", "no such table: owner. Did you mean Owners?"),
        ("SELECT zzz FROM Pets", "no such column: zzz"),
    ],
)
def test_an_error_names_what_the_schema_has_instead(env_with, sql, hint):
    chat, *_ = env_with().step(call_text("query", {"sql": sql}))
    assert chat[-1]["content"].endswith(hint)


def test_after_a_failed_query_the_expert_runs_its_own(env_with):
    env = env_with()
    env.step(call_text("query", {"sql": "SELECT nope"}))
    assert first_query(env) == "SELECT Name FROM Pets"
    env.step(env.demonstrate())
    assert env.step(env.demonstrate())[-1]["success"]


@pytest.mark.skipif("MTRL_TEST_DATA" not in os.environ, reason="needs Spider")
def test_nearly_all_of_spiders_golds_lose_their_aliases():
    folder = Path(os.environ["MTRL_TEST_DATA"], "spider")
    rows = json.loads((folder / "dev.json").read_text())[::8]
    with gym.make("mtrl/sql", data=rows, databases=folder / "database", split="all") as env:
        queries = []
        for task in range(len(env.unwrapped.tasks)):
            env.reset(options={"task": task})
            queries.append(first_query(env.unwrapped))
    assert sum("T1." in row["query"] for row in rows) > 25
    assert sum("T1." in query.upper() for query in queries) <= 2
