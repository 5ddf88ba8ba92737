"""A user's own credit rule or trainer, by file, import path or entry point."""

from pathlib import Path

import pytest
from tiny_models import load
from training import episode_of, trainer_for

import mtrl
from mtrl.runs.folder import RunFolder
from mtrl.trainers.catalog import trainers
from mtrl.types import Episode, Turn

GIGPO = Path(__file__).parent.parent / "examples" / "gigpo.py"
MINE = """
from mtrl.trainers import GRPO

class Doubled(GRPO):
    def credit(self, group):
        return [[2 * episode.reward for _ in episode.turns] for episode in group]

    def token_loss(self, ratio, advantages):
        return ratio * advantages**2

class Other: ...
def flat(group): return [1.0 for _ in group]
def nan(group): return [[float("nan")] for _ in group]
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """An installed package, whose entry points include a broken one."""
    (tmp_path / "my_rules.py").write_text(MINE)
    info = tmp_path / "my_rules-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-rules\nVersion: 1\n")
    points = "doubled = my_rules:Doubled\nbroken = gone:rule\ngrpo = my_rules:flat"
    (info / "entry_points.txt").write_text(f"[mtrl.trainers]\n{points}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def learn(tiny, trainer):
    policy = load(tiny)
    batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 0)]
    return trainer_for(policy, trainer=trainer).learn(batch)


@pytest.mark.parametrize("name", ["my_rules:Doubled", "my_rules.py:Doubled", "doubled"])
def test_a_class_sets_credit_and_loss(tiny, mine, name):
    assert learn(tiny, name)["loss"] == pytest.approx(2, abs=1e-4)


def test_plug_ins_are_listed_but_take_no_name_of_ours(mine):
    assert trainers()["doubled"].description == "From my-rules."
    assert trainers()["grpo"].path.startswith("mtrl.")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "my_rules:flat",
            r"a number for each turn \(here \[1, 1\] numbers\), but gave \[1.0, 1.0\]",
        ),
        ("my_rules:nan", "not finite"),
        ("my_rules:Other", "neither a function nor a subclass"),
        ("my_rules.py:Dubled", "did you mean 'Doubled'"),
        ("yours.py:rule", "yours.py: no such file"),
        ("broken", "cannot import 'gone:rule'"),
        (":rule", "package.module:name"),
    ],
)
def test_mistakes_are_named(tiny, mine, name, message):
    with pytest.raises(mtrl.UsageError, match=message):
        learn(tiny, name)


def test_the_example_gives_gigpos_worked_numbers(tiny):
    def episode(states, outcome):
        return Episode("t", 0, turns=[Turn([ord(s)]) for s in states], outcome={"o": outcome})

    group = [episode("ab", 1), episode("acdb", 1), episode("ab", 0), episode("ac", 0)]
    expected = [
        [0.99275, 0.83333],
        [0.82175, 0.905, 0.5, 0.83333],
        [-0.90725, -1.16667],
        [-0.90725, -0.905],
    ]
    advantages = trainer_for(load(tiny), trainer=f"{GIGPO}:gigpo").credit(group)
    assert advantages == [pytest.approx(turns, abs=1e-4) for turns in expected]
    assert len(GIGPO.read_text().splitlines()) < 30


@pytest.mark.parametrize("name", ["gigpo.py:gigpo", "gigpo:gigpo"])
def test_a_run_finds_its_file_again_from_elsewhere(warmed, coin, tmp_path, monkeypatch, name):
    monkeypatch.chdir(GIGPO.parent)
    keys = {"warmup": 0, "tasks_per_step": 2, "eval_episodes": 1, "max_turn_tokens": 32}
    mtrl.train(coin, trainer=name, model=warmed, out=tmp_path, steps=1, **keys)
    monkeypatch.chdir(tmp_path)
    assert mtrl.train(coin, out=tmp_path, steps=2, resume=True)["steps"] == 2
    assert RunFolder(tmp_path).read_config()["trainer"] == f"{GIGPO.resolve()}:gigpo"
