import io
import json
import re

import gymnasium as gym
import pytest
from scripted import scored

from mtrl.cli import display
from mtrl.config.commands import TrainConfig
from mtrl.runs.folder import RunFolder
from mtrl.runs.terminal import episode_table

TRAINERS = (
    "gigpo dagger distill sft grpo grpo-merged mt-grpo mt-grpo-paper ppo mt-ppo "
    "trl-sft trl-grpo trl-mt-grpo"
)
QUICK = "--warmup 2 --steps 1 --tasks-per-step 2 --eval-episodes 2 --max-turn-tokens 32"


def test_list(mtrl_):
    listing = json.loads(mtrl_("list --json")[1])
    assert {"mtrl/search-qa", "mtrl/search-qa-paper"} <= set(listing["environments"])
    assert set(listing["trainers"]) == set(TRAINERS.split())
    assert "mt-grpo" in mtrl_("list")[1]


def test_train_shows_progress_a_sample_and_a_closing_table(mtrl_, warmed, coin):
    status, out, err = mtrl_(f"train {coin} --model {warmed} {QUICK}")
    assert status == 0
    assert all(text in err for text in ("ratio gap", "sample episode", "advantage"))
    assert all(text in out for text in ("before warm-up", "after mt-grpo", "paired 95%"))
    assert "runs/coin-mt-grpo-1" in out.replace("\\", "/")


def test_flags_win_over_a_config_file_and_eval_agrees_with_train(mtrl_, warmed, coin, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "version: '1'\nseed: 5\nclip: 0.1\noptions: {max_turns: 9, think: no}"
    )
    options = "--options.max_turns 2 --weights.heads 0.25"
    line = f"train {coin} --model {warmed} {QUICK} --config c.yaml --seed 6 {options} --out a"
    result = json.loads(mtrl_(f"{line} --json")[1])
    config = RunFolder(tmp_path / "a").read_config()
    assert (config["seed"], config["clip"], config["weights"]) == (6, 0.1, {"heads": 0.25})
    assert config["options"] == {"max_turns": 2, "think": False}

    scores = json.loads(mtrl_(f"eval {coin} --model a --episodes 2 {options} --json")[1])
    assert scores.items() >= result["scores"]["final"].items()
    again = json.loads(mtrl_(f"train {coin} --config a/config.yaml --out b --json")[1])
    assert again["scores"] == result["scores"]
    assert mtrl_(f"train {coin} --out a --resume --options.max-turns 2")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train mtrl/serch-qa", "did you mean 'mtrl/search-qa'"),
        ("train mtrl/search-qa --trainer mtgrpo", "did you mean 'mt-grpo'"),
        ("train mtrl/search-qa --stpes 3", "--steps"),
        ("train mtrl/search-qa --steps many", "steps"),
        ("train mtrl/search-qa --group-size 1", "group"),
        ("train mtrl/search-qa --options.max_trns 3", "did you mean 'max_turns'"),
        ("train mtrl/search-qa --weights.evidnce 1", "did you mean 'evidence'"),
        ("train mtrl/search-qa --data missing.json", "missing.json: no such file"),
        ("train mtrl/search-qa --config missing.yaml", "missing.yaml"),
        ("train mtrl/search-qa --demos missing.jsonl", "missing.jsonl"),
        ("train mtrl/search-qa --model ./missing/model", "cannot load the model"),
        ("eval mtrl/search-qa --episodes 0", "episodes"),
        ("play mtrl/search-qa --task 99999", "task must be"),
        ("trian", "train"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_leaves_nothing(mtrl_, tmp_path, line, message):
    status, out, err = mtrl_(line)
    assert (status, out) == (2, "")
    assert message in err
    assert err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_play(mtrl_, monkeypatch):
    task = gym.make("mtrl/search-qa").unwrapped.tasks[0]
    typed = f"<tool_call>nonsense\nsearch {task.evidence[0].title}\nanswer {task.answers[0]}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    _, out, err = mtrl_("play mtrl/search-qa --task 0 --json")
    assert (json.loads(out)["success"], json.loads(out)["reward"]) == (True, pytest.approx(1.8))
    assert "evidence +0.50" in err
    assert "Not solved" in mtrl_("play mtrl/search-qa")[1]  # the input has ended


def test_an_ascii_terminal_survives_other_scripts(mtrl_, tmp_path, monkeypatch):
    (tmp_path / "q.csv").write_text("question,answer,context\nZoë 中?,a,b", encoding="utf-8")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setattr("sys.stdout", terminal)
    assert mtrl_("play mtrl/search-qa --data q.csv")[0] == 0
    assert b"Zo? ??" in terminal.buffer.getvalue()


def test_model_text_is_never_markup_or_an_escape(capsys):
    episode = scored([0], 0, messages=[{"role": "assistant", "content": "[/b][red]\x1b[2J:cat:"}])
    display.console().print(episode_table(episode))
    assert "[/b][red]\ufffd[2J:cat:" in capsys.readouterr().out


def test_help_shows_the_common_settings_and_help_all_every_one(mtrl_):
    def settings_in(line):
        flags = re.findall(r"^│ --([\w-]+)", mtrl_(line)[1], re.M)
        return {flag.replace("-", "_") for flag in flags} & set(TrainConfig.model_fields)

    common = settings_in("train --help")
    assert (len(common), {"model", "trainer", "steps"} <= common) == (12, True)
    assert settings_in("train --help-all") == set(TrainConfig.model_fields)
