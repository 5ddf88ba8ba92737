import json
import random
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import permutations

import gymnasium as gym
import pytest
from scripted import answer, play, total
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.chat.actions import call_text
from mtrl.errors import EnvFailure
from mtrl.rewards.sql import execution_match
from mtrl.runs.fingerprint import Fingerprint

PETS = """CREATE TABLE pets (name TEXT, kind TEXT, age INT);
INSERT INTO pets VALUES ('Rex', 'Dog', 3), ('Tom', 'Cat', 5), ('Bo', 'Dog', 9);
CREATE TABLE notes (note TEXT);
INSERT INTO notes VALUES (CAST(x'4361e9' AS TEXT)), (NULL), (x'0001');"""
DOGS = "SELECT name, age FROM pets WHERE kind = 'Dog'"
ENDLESS = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) "


def query(sql):
    return call_text("query", {"sql": sql})


def write_database(folder, db_id="pets", script=PETS):
    (folder / db_id).mkdir(parents=True)
    with closing(sqlite3.connect(folder / db_id / f"{db_id}.sqlite")) as connection:
        connection.executescript(script)


def spider_row(gold=DOGS, db_id="pets", question="Which dogs are there?"):
    return {"db_id": db_id, "question": question, "query": gold, "sql": {"from": {}}}


@pytest.fixture
def spider(tmp_path):
    folder = tmp_path / "spider ?#%41"
    write_database(folder / "database", script=f"PRAGMA journal_mode = WAL; {PETS}")
    (folder / "train_spider.json").write_text(json.dumps([spider_row()]))
    return folder


@pytest.fixture
def with_gold(spider):
    return lambda gold: {"data": [spider_row(gold)], "databases": spider / "database"}


def shown(sql, **options):
    with gym.make("mtrl/sql", **options) as env:
        env.reset(seed=0)
        return env.step(query(sql))[0][-1]["content"]


def solves(sql, **options):
    return play([answer(sql)], name="mtrl/sql", **options)[-1]["success"]


def test_passes_the_check_and_the_audit():
    assert mtrl.check("mtrl/sql", tasks=8)["failures"] == []


def test_the_world_follows_its_seed_and_holds_each_kind_equally_often():
    tasks, other = (gym.make("mtrl/sql", world_seed=seed).unwrapped.tasks for seed in (0, 1))
    assert tasks[-1].answers != other[-1].answers
    kinds = Counter(task.kind for task in tasks)
    assert kinds == dict.fromkeys(["lookup", "count", "aggregate", "join"], 300)


def test_generated_worlds_are_the_same_in_another_process_and_need_no_torch():
    names = ["mtrl/sql", "mtrl/support"]
    program = f"""
import gymnasium, mtrl, sys
for env in map(gymnasium.make, {names}):
    env.reset(); env.step("Hello.")
    print(env.unwrapped.tasks[-40:])
print("torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert printed == [*(str(gym.make(name).unwrapped.tasks[-40:]) for name in names), "False"]


def test_held_out_databases_are_unseen():
    sides = (gym.make("mtrl/sql", split=split).unwrapped.tasks for split in ("train", "test"))
    train, test = ({task.info["db_id"] for task in tasks} for tasks in sides)
    assert (len(train), len(test), train & test) == (240, 60, set())


def test_only_the_column_that_the_glossary_names_solves_a_generated_task():
    with gym.make("mtrl/sql") as env:
        for number, task in enumerate(env.unwrapped.tasks[:12]):
            env.reset(options={"task": number})
            env.step(env.unwrapped.demonstrate())
            chat = env.step(query("SELECT field FROM glossary"))[0]
            right, fields = chat[3]["content"].split()[1], chat[-1]["content"].split()[1:]
            assert len(fields) == 3
            for field in fields:
                sql = task.answers[0].replace(right, field)
                assert solves(sql, task=number) == (field == right)


def test_the_tool_shows_the_first_rows(spider):
    assert shown(DOGS, data=spider) == "name | age\nRex | 3\nBo | 9"
    assert shown(DOGS + " AND 0", data=spider) == "name | age\n(no rows)"
    assert shown(ENDLESS + "SELECT n FROM r", shown_rows=2) == "n\n1\n2\n(more rows follow)"
    assert shown("SELECT * FROM notes", data=spider) == "note\nCa\\xe9\nNULL\n(a blob of 2 bytes)"
    assert shown("SELECT printf('%.2f%.3c', 1.5, '!') AS x") == "x\n1.50!!!"
    assert "kind | TEXT" in shown("PRAGMA table_info(pets)", data=spider)
    assert shown("SELECT value FROM json_each('[7]')") == "value\n7"


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("DELETE FROM pets", "only queries that read"),
        ("CREATE TEMP TABLE t (x)", "only queries that read"),
        ("ATTACH '{new}' AS other", "only queries that read"),
        ("VACUUM INTO '{new}'", "only queries that read"),
        ("PRAGMA query_only = OFF", "only queries that read"),
        ("UPDATE sqlite_master SET sql = ''", "may not be modified"),
        ("SELECT load_extension('{new}')", "not authorized"),
        ("SELECT zeroblob(1e9)", "larger than 100,000 bytes"),
        ("SELECT printf('%.*c', 2000000000, 'x')", "more than 0.2 seconds"),
        (ENDLESS + "SELECT count(*) FROM r", "more than 0.2 seconds"),
        (ENDLESS + "SELECT max(hex(randomblob(40000))) FROM r", "more than 0.2 seconds"),
        ("SELECT count(*) FROM " + ", ".join(["pets"] * 30), "more than 0.2 seconds"),
        (f"{DOGS}; DROP TABLE pets", "one statement"),
        (f"{DOGS}\0", "null character"),
        ("SELECT \ud800", "bindings"),
        ("-- nothing", "empty"),
        ("", "empty"),
    ],
)
def test_a_bad_query_is_an_error_or_a_wrong_answer_and_changes_nothing(spider, sql, reason):
    def files():
        return {path: path.read_bytes() for path in spider.rglob("*") if path.is_file()}

    before, sql = files(), sql.format(new=spider / "new")
    with gym.make("mtrl/sql", data=spider, max_query_seconds=0.2) as env:
        env.reset()
        assert reason in env.step(query(sql))[0][-1]["content"]
        assert env.step(query(DOGS))[-1]["rewards"]["rows"] == 0.2
        assert files() == before
        ending = env.step(answer(sql))[-1]
        assert ending["success"] == (env.unwrapped.transcript.answer == DOGS)  # if it is no query
        assert not any(r.exception for s in env.unwrapped.transcript.steps for r in s.results)


@pytest.mark.parametrize("match", ["spider", "bird"])
def test_a_huge_answer_is_wrong_without_being_read(spider, match):
    huge = "SELECT * FROM " + ", ".join(f"pets AS p{n}" for n in range(30))
    [info] = play([answer(huge)], name="mtrl/sql", data=spider, match=match)
    assert (info["success"], info["rewards"]["format"]) == (False, 0)  # no limit stopped it


@pytest.mark.parametrize(
    ("gold", "sql", "by_spider", "by_bird"),
    [
        (DOGS, f"```sql\n{DOGS};\n```", True, True),
        (DOGS, DOGS + " ORDER BY name", True, True),
        (DOGS + " ORDER BY age", DOGS + " ORDER BY name", False, True),
        (DOGS, DOGS.replace("name, age", "age, name"), True, False),
        (DOGS, DOGS.replace("age", "age * 1.0"), True, True),
        (DOGS, DOGS.replace("age", "age, kind"), False, False),
        (DOGS, " UNION ALL ".join([DOGS] * 9), False, True),
        (DOGS, "SELECT name, age FROM pets", False, False),
        (DOGS + " AND 0", "SELECT name FROM pets WHERE age > 99", True, True),
        (DOGS + " AND 0", "SELECT 1 WHERE 0", False, False),
        ("SELECT count(*) FROM pets", "SELECT count(*) FROM PETS", True, True),
        ("SELECT count(*) FROM pets", "WITH t(n) AS (SELECT 3) SELECT 3 FROM t", False, False),
    ],
)
def test_execution_match(with_gold, gold, sql, by_spider, by_bird):
    assert solves(sql, **with_gold(gold)) == by_spider
    assert solves(sql, **with_gold(gold), match="bird") == by_bird


def test_spiders_rule_agrees_with_trying_every_order_of_the_columns():
    rng, verdicts = random.Random(0), Counter()
    for _ in range(1500):
        width, height = rng.randint(1, 4), rng.randint(0, 4)
        gold = [tuple(rng.choices([0, 1, None], k=width)) for _ in range(height)]
        columns = [
            rng.sample(c, height) if rng.random() < 0.4 else c for c in zip(*gold, strict=True)
        ]
        rows = list(zip(*rng.sample(columns, len(columns)), strict=True))
        for sql, form in (("", Counter), ("ORDER BY 1", list)):
            orders = permutations(range(width))
            tables = ([tuple(row[n] for n in order) for row in rows] for order in orders)
            expected = any(form(table) == form(gold) for table in tables)
            assert execution_match(rows, gold, sql, "spider") == expected
            verdicts[sql, expected] += 1
    assert len(verdicts) == 4


@pytest.mark.parametrize(
    ("queries", "clue", "rows"),
    [
        (["SELECT DISTINCT kind FROM pets"] * 3, 0.2, 0),
        ([DOGS] * 3, 0.2, 0.2),
        (["SELECT * FROM pets", DOGS], 0.2, 0.2),
        (["SELECT 'Dog' FROM pets", "SELECT 'D' || 'og'", "SELECT name FROM pets"], 0, 0),
        (["VALUES ('Rex', 3), ('Bo', 9)"], 0, 0),
    ],
)
def test_turn_rewards_are_paid_once_and_only_for_reading_the_data(spider, queries, clue, rows):
    infos = play(map(query, queries), name="mtrl/sql", data=spider)
    assert (total(infos, "clue"), total(infos, "rows")) == (clue, rows)


@pytest.mark.parametrize("gold", ["SELECT nothing_here", ENDLESS + "SELECT count(*) FROM r"])
def test_a_failing_gold_names_its_task(with_gold, gold):
    with pytest.raises(EnvFailure, match=r"task 0 \(database pets\): its gold query failed"):
        solves(DOGS, **with_gold(gold), max_query_seconds=0.1)


def test_a_broken_database_names_its_task(spider):
    (spider / "database/pets/pets.sqlite").write_text("This is no database.")
    with pytest.raises(EnvFailure, match=r"task 0 .*pets\.sqlite: file is not a database"):
        solves(DOGS, data=spider)


def test_an_episode_may_move_between_threads_and_is_restored_as_it_was(spider):
    with gym.make("mtrl/sql", data=spider) as env, ThreadPoolExecutor(1) as thread:
        thread.submit(env.reset).result()
        env.step(query("SELECT oops"))
        chat = env.step(query("SELECT random()"))[0]
        env.unwrapped.restore(env.unwrapped.snapshot())
        after, *_, info = thread.submit(env.step, answer(DOGS)).result()
    assert (after[:-1], info["success"]) == (chat, True)


def test_spiders_test_file_uses_its_own_databases(spider):
    write_database(spider / "test_database", script="CREATE TABLE cats (name TEXT)")
    (spider / "test.json").write_text(json.dumps([spider_row("SELECT * FROM cats")]))
    for split, table in (("train", "pets"), ("test", "cats")):
        with gym.make("mtrl/sql", data=spider, test_data=spider / "test.json", split=split) as env:
            assert env.reset()[0][1]["content"].startswith(f"CREATE TABLE {table}")
            assert env.unwrapped.task.info == {"db_id": "pets"}


@pytest.mark.parametrize(
    ("file", "folder"),
    [("train.json", "train"), ("dev.json", "dev"), ("mini_dev_sqlite.json", "dev")],
)
def test_birds_layouts(tmp_path, file, folder):
    write_database(tmp_path / f"{folder}_databases")
    row = {"question_id": 7, "db_id": "pets", "question": "Which dogs?", "SQL": DOGS}
    row |= {"evidence": "A dog has kind Dog.", "difficulty": "simple"}
    (tmp_path / file).write_text(json.dumps([row]))
    with gym.make("mtrl/sql", data=tmp_path) as env:
        assert env.reset()[0][1]["content"].endswith("Hint: A dog has kind Dog.\nWhich dogs?")
        assert (env.unwrapped.task.id, env.unwrapped.task.kind) == ("7", "simple")
        rewards = [env.step(env.unwrapped.demonstrate())[1] for _ in range(2)]
    assert rewards == pytest.approx([1.4, 1.1])
    assert solves(f"{DOGS} UNION ALL {DOGS}", data=tmp_path / file)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([spider_row()] * 20 + [spider_row(db_id="lost")], "record 21: found no lost/lost.sqlite"),
        ([spider_row(db_id="../database/pets/pets")], "record 1: db_id must be a plain name"),
        ([spider_row(db_id="..")], "record 1: db_id must be a plain name"),
        ([{"db_id": "pets", "question": "Which?"}], "record 1: needs a db_id"),
        ([], "holds no questions"),
    ],
)
def test_bad_rows_are_named(spider, rows, message):
    (spider / "dev.json").write_text(json.dumps(rows))
    with pytest.raises(UsageError, match=rf"dev\.json.*{message}"):
        gym.make("mtrl/sql", data=spider / "dev.json")


def test_mistakes_in_the_options_say_the_way_out(spider):
    rows = [spider_row(question=f"Question {n}?") for n in range(5)]
    options = {"data": rows, "databases": spider / "database", "split": "test"}
    for given, message in [
        (options, "split_by to null"),
        ({"data": rows}, "the option databases"),
        ({"databases": spider}, "give the questions too"),
        ({"data": spider / "database"}, "holds none of train_spider.json"),
    ]:
        with pytest.raises(UsageError, match=message):
            gym.make("mtrl/sql", **given)
    assert len(gym.make("mtrl/sql", **options, split_by=None).unwrapped.tasks) == 1


CATS = DOGS.replace("Dog", "Cat")


@pytest.mark.parametrize(
    ("turns", "solved"),
    [
        ([query(DOGS), "There are two dogs: Rex and Bo."], True),
        ([query(CATS), query(DOGS), query("SELECT nope"), "Sorry."], True),
        ([query(DOGS), query(CATS), "There are two dogs."], False),
        ([query(DOGS), answer("Rex and Bo")], True),
        ([query(DOGS), "I used `SELECT` with a filter. Select one of them."], True),
        ([query(CATS), f"It should be:\n\n```sql\n{DOGS};\n```\nThat lists them."], True),
        ([query(DOGS), f"Or rather:\n```sql\n{CATS}\n```"], False),
        ([f"```sql\n{CATS}\n```\nNo, this:\n```\n{DOGS}\n```"], True),
        ([f"Run `{DOGS}` to see them."], True),
        ([f"The query is:\n{DOGS.replace(' FROM', chr(10) + 'FROM')};\n\nIt lists them."], True),
        ([f"The query is {DOGS}."], True),
        ([DOGS], True),
        ([DOGS.lower().replace("dog", "Dog")], True),
        (["Rex and Bo."], False),
        ([query(DOGS)] * 4, False),
    ],
)
def test_the_answer_is_the_query_in_the_reply_or_else_the_last_that_ran(with_gold, turns, solved):
    assert play(turns, name="mtrl/sql", **with_gold(DOGS))[-1]["success"] == solved


def test_giving_up_after_an_error_earns_less_than_a_wrong_query_that_runs(with_gold):
    gave_up, tried_again = (
        total(play([query("SELECT nope"), *more, "Sorry."], name="mtrl/sql", **with_gold(DOGS)))
        for more in ([], [query(CATS)])
    )
    assert (gave_up, tried_again) == pytest.approx((-0.1, 0.1 + 5 / 7))  # its share of the gold


def test_repeating_a_failed_query_earns_less_than_giving_up_or_trying_another(with_gold):
    repeated, gave_up, varied = (
        total(play([query("SELECT nope"), *more], name="mtrl/sql", **with_gold(DOGS)))
        for more in ([query("SELECT nope")] * 3, ["Sorry."], [query(f"SELECT {c}") for c in "xyz"])
    )
    assert (repeated, gave_up, varied) == pytest.approx((-0.3, -0.1, 0))


@pytest.mark.parametrize(
    ("gold", "sorts"),
    [
        ("SELECT a FROM t ORDER  BY a", True),
        ("SELECT a FROM t order\n/* by what? */ by a", True),
        ("SELECT a FROM t UNION SELECT a FROM (u) ORDER BY 1", True),
        ("SELECT a FROM t WHERE b = 'order by' -- ORDER BY a", False),
        ("SELECT a FROM t WHERE b = (SELECT b FROM u ORDER BY c LIMIT 1)", False),
        ("SELECT rank() OVER (ORDER BY a) FROM t", False),
    ],
)
def test_the_order_of_rows_counts_exactly_if_the_gold_sorts(gold, sorts):
    assert execution_match([(2,), (1,)], [(1,), (2,)], gold, "spider") is not sorts


@pytest.mark.parametrize(("rule", "right"), [("spider", False), ("spider-evaluator", True)])
def test_spiders_own_evaluator_ignores_distinct(with_gold, rule, right):
    options = with_gold("SELECT DISTINCT kind FROM pets WHERE name != 'distinct'") | {"match": rule}
    assert play(["SELECT kind FROM pets"], name="mtrl/sql", **options)[0]["success"] is right


def test_the_limit_on_memory_binds_no_other_connection(spider):
    assert "Rex" in shown(DOGS, data=spider)
    with closing(sqlite3.connect(":memory:")) as own:
        assert own.execute("PRAGMA hard_heap_limit").fetchone() == (0,)


def test_birds_databases_are_found_in_a_folder_within_their_folder(tmp_path):
    write_database(tmp_path / "train_databases" / "train_databases")
    (tmp_path / "train.json").write_text(json.dumps([spider_row()]))
    assert "Rex" in shown(DOGS, data=tmp_path)


def test_a_task_whose_gold_result_is_empty_is_not_trained_on(spider, tiny, tmp_path):
    golds = [DOGS, "SELECT name FROM pets WHERE age > 99", "SELECT count(*) FROM pets WHERE 0"]
    rows = [spider_row(gold, question=f"Q{n}?") for n, gold in enumerate(golds)]
    keys = {"warmup": 0, "steps": 1, "tasks_per_step": 3, "max_turn_tokens": 2, "model": tiny}
    keys |= {"data": rows, "test_data": rows[:1], "options": {"databases": spider / "database"}}
    mtrl.train("mtrl/sql", out=tmp_path / "run", progress=False, **keys)
    assert {e["question"] for e in log_of(tmp_path / "run", "episodes.jsonl", "train")} == {"Q0?"}


@pytest.mark.parametrize(
    ("turns", "paid"),
    [
        # The gold's terms are name, age, pets, where, kind and dog.
        ([query("SELECT name FROM pets")], [2 / 6]),
        ([query('SELECT p."name" AS called FROM pets AS p')], [2 / 6]),
        ([query("SELECT name FROM pets JOIN notes")], [2 / 8]),
        ([query("SELECT name, size FROM pets")], [2 / 7 / 2]),
        ([query("SELECT name FROM pets")] * 2 + ["Rex."], [2 / 6, 0, 0]),
        ([query("SELECT name, age FROM pets"), query("SELECT name FROM pets")], [3 / 6, 0]),
        ([query("SELECT name FROM pets"), answer(DOGS)], [2 / 6, 4 / 6]),
        ([query("SELECT name, age FROM pets WHERE age <> 5")], [1]),
        (["Name the pets where the kind is dog, by age."], [0]),
        ([call_text("query", {"sql": ["pets"]}), call_text("query", {}), query("")], [0, 0, 0]),
    ],
)
def test_a_query_is_paid_for_coming_closer_to_the_gold_than_those_before(spider, turns, paid):
    infos = play(turns, name="mtrl/sql", data=spider, split="all")
    assert [info["rewards"]["closer"] for info in infos] == pytest.approx(paid)


def test_a_run_from_before_the_reward_closer_resumes(with_gold, tmp_path):
    with gym.make("mtrl/sql", **with_gold(DOGS)) as env:
        now = Fingerprint.of({"train": {"": env.unwrapped}}, {})
    stored = {"version": 1, **now.model_dump(exclude={"rubric": {"closer", "repeat"}})}
    (tmp_path / "fingerprint.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match="gained the reward 'closer'"):
        now.require_as_in(tmp_path)
    del stored["inputs"]  # as b7a76ed wrote it
    (tmp_path / "fingerprint.json").write_text(json.dumps(stored))
    now.require_as_in(tmp_path)
