import gymnasium as gym
import pytest

import mtrl
from mtrl.registry import BUNDLES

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


def test_a_users_bundle_wins_over_a_newer_built_in_one(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(gym.registry, "mtrl/sql", gym.registry["mtrl/sql"])
    monkeypatch.setitem(BUNDLES, "mtrl/sql", BUNDLES["mtrl/sql"])
    (tmp_path / "mine.yaml").write_text(FILE.format(name="mtrl/sql"))
    mtrl.register(tmp_path / "mine.yaml")
    assert gym.make("mtrl/sql").unwrapped.options.max_turns == 7
    assert "your own mtrl/sql is used" in caplog.text
