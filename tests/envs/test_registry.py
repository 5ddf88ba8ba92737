import sqlite3
import sys
from contextlib import closing

import gymnasium as gym
import pytest

import mtrl
from mtrl import registry
from mtrl.config.base import import_callable

FILE = """\
version: 1
bundles:
  {name}:
    env: mtrl.envs.search.env:SearchQA
    options: {{max_turns: 7}}
    rubric:
      right: {{score: mtrl.rewards.answers:answer_is_exact, per: outcome, weight: 2}}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_registers_its_bundles(tmp_path, encoding):
    path, name = tmp_path / "mine.yaml", f"mine/{encoding}"
    path.write_text(FILE.format(name=name), encoding=encoding, newline="\r\n")
    mtrl.register(path)
    mtrl.register(path)  # as a notebook's cell is run again
    env = gym.make(name).unwrapped
    assert (env.options.max_turns, env.rubric.parts["right"].weight) == (7, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "version"),
        ("options", "optons", "did you mean 'options'"),
        ("per: outcome", "per: step", r"rubric\.right\.per"),
        ("weight: 2", "weight: 2, weight: 3", "line 7: the key 'weight' is given twice"),
        ("options: {max_turns: 7}", "train: {step: 1}", "train: .*did you mean 'steps'"),
        ("    env", "\tenv", "line 4"),
        ("mine/bad", "mtrl/search-qa", "already registered"),
    ],
)
def test_a_bad_file_is_refused_by_line_or_key(tmp_path, old, new, message):
    path = tmp_path / "bad.yaml"
    path.write_text(FILE.format(name="mine/bad").replace(old, new))
    with pytest.raises(mtrl.UsageError, match=f"bad.yaml.*{message}"):
        mtrl.register(path)
    assert "mine/bad" not in gym.registry


def register_beside(folder, name, bundle):
    (folder / "mine.yaml").write_text(f"version: 1\nbundles:\n  {name}: {bundle}\n")
    mtrl.register(folder / "mine.yaml")


def test_databases_and_demos_are_found_from_the_files_folder(tmp_path):
    (folder := tmp_path / "elsewhere" / "dbs").mkdir(parents=True)
    with closing(sqlite3.connect(folder / "shop.sqlite")) as database:
        database.execute("CREATE TABLE items (name)")
    (folder.parent / "q.csv").write_text("db_id,question,query\nshop,Which?,SELECT 1\n")
    (demos := folder.parent / "demos.jsonl").touch()
    bundle = "env: mtrl.envs.sql.env:Sql, options: {data: q.csv, databases: dbs}"
    register_beside(folder.parent, "mine/sql", f"{{{bundle}, train: {{demos: demos.jsonl}}}}")
    assert gym.make("mine/sql").unwrapped.tasks[0].database == folder / "shop.sqlite"
    assert registry.require("mine/sql").train == {"demos": str(demos)}


@pytest.mark.parametrize(("group", "key"), [("options", "describe"), ("train", "task_sampler")])
def test_any_function_is_found_from_the_files_folder(tmp_path, monkeypatch, group, key):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / f"my_{key}.py").write_text("def function(): return 7")
    register_beside(folder, f"mine/{key}", f"{{{group}: {{{key}: 'my_{key}:function'}}}}")
    assert import_callable(f"my_{key}:function")() == 7


def test_a_file_cannot_take_a_built_in_name(tmp_path):
    (tmp_path / "mine.yaml").write_text(FILE.format(name="mtrl/sql"))
    with pytest.raises(mtrl.UsageError, match="'mtrl/sql' is already registered"):
        mtrl.register(tmp_path / "mine.yaml")
