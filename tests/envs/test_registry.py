import gymnasium as gym
import pytest

import mtrl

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


def test_a_file_cannot_take_a_built_in_name(tmp_path):
    (tmp_path / "mine.yaml").write_text(FILE.format(name="mtrl/sql"))
    with pytest.raises(mtrl.UsageError, match="'mtrl/sql' is already registered"):
        mtrl.register(tmp_path / "mine.yaml")
