"""A user's own credit rule or trainer, by file, import path or entry point."""

import re
import sys

import pytest
from scripted import ROOT
from tiny_models import load
from training import algorithm_for, episode_of, learn, log_of

import mtrl
from mtrl.runs.folder import RunFolder
from mtrl.trainers.catalog import trainers
from mtrl.types import Episode, Turn

GIGPO = ROOT / "examples" / "gigpo.py"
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


def learned(tiny, trainer):
    policy = load(tiny)
    batch = [episode_of(policy, [7, 8], 1), episode_of(policy, [9, 10], 0)]
    return learn(algorithm_for(policy, trainer=trainer), batch)


@pytest.mark.parametrize("name", ["my_rules:Doubled", "my_rules.py:Doubled", "doubled"])
def test_a_class_sets_credit_and_loss(tiny, mine, name):
    assert learned(tiny, name)["loss"] == pytest.approx(2, abs=1e-4)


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
        learned(tiny, name)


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
    advantages = algorithm_for(load(tiny), trainer=f"{GIGPO}:gigpo").credit(group)
    assert advantages == [pytest.approx(turns, abs=1e-4) for turns in expected]
    assert len(GIGPO.read_text().splitlines()) < 30


@pytest.mark.parametrize("name", ["gigpo.py:gigpo", "gigpo:gigpo"])
def test_a_run_finds_its_file_again_from_elsewhere(warmed, coin, tmp_path, monkeypatch, name):
    monkeypatch.chdir(GIGPO.parent)
    # A test that registered an example has put its folder on the path.
    monkeypatch.setattr(sys, "path", [own for own in sys.path if own != str(GIGPO.parent)])
    keys = {"warmup": 0, "tasks_per_step": 2, "eval_episodes": 1, "max_turn_tokens": 32}
    mtrl.train(coin, trainer=name, model=warmed, out=tmp_path, steps=1, **keys)
    monkeypatch.chdir(tmp_path)
    assert mtrl.train(coin, out=tmp_path, steps=2, resume=True)["steps"] == 2
    assert RunFolder(tmp_path).read_config()["trainer"] == f"{GIGPO.resolve()}:gigpo"


OWN_SETTINGS = """
from pydantic import Field
from mtrl.trainers import GRPO

class Flat(GRPO):
    class Settings(GRPO.Settings):
        bonus: float = Field(1.0, gt=0)

    def credit(self, group):
        return [[self.config.bonus for _ in episode.turns] for episode in group]
"""
SMALL = "--warmup 0 --steps 1 --tasks-per-step 1 --eval-episodes 1 --max-turn-tokens 2"


def test_its_own_settings_are_flags_and_yaml_and_are_stored(mtrl_, coin, tiny, tmp_path):
    def advantages(run):
        episodes = log_of(tmp_path / run, "episodes.jsonl", "train")
        return {turn["advantage"] for episode in episodes for turn in episode["turns"]}

    (tmp_path / "flat.py").write_text(OWN_SETTINGS)
    (tmp_path / "c.yaml").write_text("trainer: flat.py:Flat\nbonus: 3")
    line = f"train {coin} --model {tiny} {SMALL}"
    assert mtrl_(f"{line} --trainer flat.py:Flat --bonus 2 --out a")[0] == 0
    assert mtrl_(f"train {coin} --out a --resume --steps 2")[0] == 0
    assert mtrl_(f"{line} --config c.yaml --out b")[0] == 0
    assert (advantages("a"), advantages("b")) == ({2}, {3})
    assert mtrl_(f"eval {coin} --model a/checkpoints/step-000002 --episodes 1")[0] == 0
    for flags, message in [
        ("--out a --resume --bonus 4", "its bonus is 2.0, not 4.0"),
        ("--config c.yaml --bonus -1", "bonus: Input should be greater than 0"),
        ("--config c.yaml --bonsu 1", "did you mean 'bonus'"),
        ("--bonus 1", "unknown flag '--bonus'"),
    ]:
        status, _, error = mtrl_(f"train {coin} {flags}")
        assert (status, message in error) == (2, True)


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--trainer grpo --gae turn --turn-coef 2 --discount 0.9", {"gae", "turn_coef"}),
        ("--trainer ppo --gae turn --leave-one-out", {"leave_one_out"}),
        ("--trainer sft --branching --learning-rate 0.1", {"branching", "learning_rate"}),
        ("--trainer training:by_parity --discount 0.9 --clip 0.1", {"discount"}),
    ],
)
def test_a_setting_that_the_trainer_ignores_gets_a_notice(mtrl_, coin, tiny, flags, ignored):
    line = f"train {coin} --model {tiny} --warmup 0 --steps 0 --eval-episodes 1 {flags}"
    status, _, error = mtrl_(line)
    assert (status, set(re.findall(r"Note: (\w+) has no effect", error))) == (0, ignored)


def test_a_stored_config_and_a_bundles_settings_get_no_notice(mtrl_, tiny):
    line = f"train mtrl/search-qa --model {tiny} --trainer ppo {SMALL} --steps 0 --out a"
    first = mtrl_(line.replace("--steps 1 ", ""))
    again = mtrl_("train mtrl/search-qa --config a/config.yaml --out b")
    assert [(status, "Note" in error) for status, _, error in (first, again)] == [(0, False)] * 2
