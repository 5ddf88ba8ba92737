"""Training that goes wrong says so, and leaves the good weights on disk."""

import json
import re
import shutil
from pathlib import Path

import coin_env
import pytest
from training import log_of

import mtrl
from mtrl import EnvFailure
from mtrl.files.atomic import atomic_folder
from mtrl.models.policy import Policy
from mtrl.runs.trends import Collapse
from mtrl.trainers.algorithms.policy_gradient import PolicyGradient

KEYS = {"warmup": 0, "lora_rank": 0, "learning_rate": 1e-3, "tasks_per_step": 4}
KEYS |= {"max_turn_tokens": 32, "checkpoint_seconds": 1e6, "updates_per_step": 1}
GOOD = 0.6
pytestmark = pytest.mark.usefixtures("with_a_full_check")


@pytest.fixture(scope="module")
def skilled(warmed, coin, tmp_path_factory):
    """A model that mostly answers heads."""
    run = tmp_path_factory.mktemp("skilled") / "run"
    result = mtrl.train(coin, model=warmed, out=run, steps=12, **KEYS)
    assert result["scores"]["final"]["success"] >= GOOD
    return run


def ruin_at(monkeypatch, step):
    """As a learning rate that is far too high would."""
    update, steps = PolicyGradient.update, []

    def ruinous(self, *args, **keywords):
        metrics = update(self, *args, **keywords)
        steps.append(metrics)
        for weights in self.policy.trainable.values() if len(steps) == step else ():
            weights.data.neg_()
        return metrics

    monkeypatch.setattr(PolicyGradient, "update", ruinous)


def test_the_best_step_is_kept_though_no_checkpoint_was_due(warmed, coin, tmp_path, monkeypatch):
    ruin_at(monkeypatch, step=13)
    result = mtrl.train(coin, model=warmed, out=tmp_path, steps=16, **KEYS)
    [best] = (tmp_path / "checkpoints").glob("best-*")
    assert result["best_checkpoint"] == str(best)
    assert mtrl.evaluate(coin, model=best)["success"] >= GOOD


def test_a_run_that_ends_worse_ships_the_better_weights(skilled, coin, mtrl_, monkeypatch):
    ruin_at(monkeypatch, step=2)
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in KEYS.items())
    status, out, err = mtrl_(f"train {coin} --model {skilled} --steps 5 --out run --json {flags}")
    result = json.loads(out)
    *collapses, warning = result["warnings"]
    assert (status, warning in err, result["fallback"]["solved_at_the_end"]) == (0, True, 0)
    assert "Training made the model worse" in warning
    assert any("success has collapsed" in own for own in collapses)
    final = result["scores"]["final"]["success"]
    assert mtrl.evaluate(coin, model="run")["success"] == final >= GOOD
    assert mtrl.train(coin, out="run", resume=True)["fallback"] == result["fallback"]
    assert mtrl.evaluate(coin, model="run")["success"] == final
    assert mtrl_("export run --checkpoint last --out last")[0] == 0
    assert mtrl.evaluate(coin, model="last", max_turn_tokens=32)["success"] == 0


def test_so_does_one_whose_warm_up_did_the_harm(skilled, coin, tmp_path):
    keys = KEYS | {"warmup": 6, "sft_learning_rate": 1, "steps": 0}
    result = mtrl.train(coin, model=skilled, out=tmp_path, **keys)
    base, warmup, final = (own["success"] for own in result["scores"].values())
    assert (result["fallback"]["weights"], final) == ("base", base) and warmup < base
    assert mtrl.evaluate(coin, model=tmp_path)["success"] == base
    assert "from before any training" in (tmp_path / "model" / "README.md").read_text()


@pytest.mark.parametrize(("tasks", "warnings"), [(5, 0), (6, 1)])
def test_held_out_tasks_only_warn_and_only_beyond_chance(tasks, warnings, skilled, tmp_path):
    class Fickle(coin_env.Coin):
        def solved(self):
            return self.options.split == "train" or not (tmp_path / "metrics.jsonl").exists()

    result = mtrl.train(Fickle, model=skilled, out=tmp_path, steps=1, eval_episodes=tasks, **KEYS)
    assert "fallback" not in result and result["gain"]["success"] == -1
    said = ["success fell from 100.0% to 0.0%" in own for own in result["warnings"]]
    assert sum(said) == sum(said[-1:]) == warnings


@pytest.mark.parametrize("metric", ["success", "reward_std"])
def test_one_poor_batch_is_no_collapse(metric):
    collapse = Collapse()
    steps = [{"phase": "train", "step": 1, metric: s} for s in (0.5, 0, 0.5, 0.4, 0, 0, 0)]
    assert [len(collapse.warnings(step)) for step in steps] == [0, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("trainer", ["grpo", "sft"])
def test_more_steps_do_not_mix_two_final_scorings(trainer, warmed, coin, mtrl_):
    run = Path("run")
    keys = {"model": warmed, "trainer": trainer, "warmup": 0, "eval_episodes": 2, "out": run}
    mtrl.train(coin, steps=1, tasks_per_step=1, **keys)
    mtrl.train(coin, steps=2, resume=True, **keys)
    records = log_of(run, "episodes.jsonl", "final")
    assert [record["step"] for record in records] == [None, None, 2, 2]
    if trainer == "grpo":  # as release 510e928 stored them
        log = run / "episodes.jsonl"
        log.write_text(re.sub(r'("final", ?"step": ?)2', r"\1null", log.read_text()))
        assert {record["step"] for record in log_of(run, log.name, "final")} == {None}
    assert mtrl_(f"export {run} --phase final --out chats.jsonl")[0] == 0
    exported = map(json.loads, Path("chats.jsonl").read_text().splitlines())
    assert [chat["reward"] for chat in exported] == [record["reward"] for record in records[2:]]


def test_validation_chooses_the_model_on_tasks_that_nothing_else_sees(
    warmed, coin, tmp_path, monkeypatch
):
    asked, reset = [], coin_env.Coin.reset

    def watched(self, **keywords):
        chat, info = reset(self, **keywords)
        asked.append(chat[1]["content"])
        return chat, info

    monkeypatch.setattr(coin_env.Coin, "reset", watched)
    ruin_at(monkeypatch, step=13)
    keys = KEYS | {"warmup": 99, "sft_learning_rate": 1e-6, "validate_every": 6}
    result = mtrl.train(coin, model=warmed, out=tmp_path, steps=14, **keys)
    validations = log_of(tmp_path, "metrics.jsonl", "validation")
    by_step = {own["step"]: own["success"] for own in validations}
    assert (list(by_step), by_step[14], validations[0]["episodes"]) == ([0, 6, 12, 14], 0, 4)
    assert result["chosen_step"] == max(by_step, key=by_step.get)
    played = {e["messages"][1]["content"] for e in log_of(tmp_path, "episodes.jsonl")}
    assert [asked.count(question) for question in set(asked) - played] == [4] * 4
    exported = mtrl.evaluate(coin, model=tmp_path)["success"]
    assert result["scores"]["final"]["success"] == exported >= GOOD
    assert mtrl.train(coin, out=tmp_path, resume=True)["chosen_step"] == result["chosen_step"]
    assert mtrl.evaluate(coin, model=tmp_path)["success"] == exported


def test_validating_a_run_that_is_taken_further_equals_an_unbroken_one(warmed, coin, tmp_path):
    keys = KEYS | {"model": warmed, "validate_every": 2, "average_weights": True}
    mtrl.train(coin, out=tmp_path / "a", steps=5, **keys)
    mtrl.train(coin, out=tmp_path / "b", steps=3, **keys)
    mtrl.train(coin, out=tmp_path / "b", steps=5, resume=True)
    assert len({(tmp_path / own / "model/model.safetensors").read_bytes() for own in "ab"}) == 1


@pytest.mark.parametrize("journal", [False, True])
def test_a_tool_that_breaks_stops_the_run_which_resumes_once_it_is_mended(
    skilled, coin, tmp_path, monkeypatch, journal
):
    def pick(side: str) -> str:
        if is_broken and (tmp_path / "metrics.jsonl").exists():
            raise FileNotFoundError("the coin is gone")
        return "ok"

    monkeypatch.setattr(coin_env, "pick", pick)
    is_broken, keys = True, KEYS | {"checkpoint_seconds": 0, "journal": journal}
    with pytest.raises(EnvFailure, match=r"pick used to work.*FileNotFoundError: the coin"):
        mtrl.train(coin, model=skilled, out=tmp_path, steps=3, **keys)
    assert len(log_of(tmp_path, "metrics.jsonl", "train")) == 1
    is_broken = False
    result = mtrl.train(coin, out=tmp_path, resume=True)
    assert (result["steps"], result["faults"]["tool_exceptions"]) == (3, [])


def test_a_finished_model_stays_until_its_replacement_is_whole(
    skilled, coin, tmp_path, monkeypatch
):
    def full_disk(self, weights, folder):
        raise OSError("No space left on device")

    run = shutil.copytree(skilled, tmp_path / "run")
    before = [(run / name).read_bytes() for name in ("model/model.safetensors", "result.json")]
    monkeypatch.setattr(Policy, "export", full_disk)
    with pytest.raises(OSError, match="No space"):
        mtrl.train(coin, out=run, resume=True, steps=13)
    assert [(run / n).read_bytes() for n in ("model/model.safetensors", "result.json")] == before


def test_a_folder_whose_replacement_is_interrupted_is_put_back(tmp_path, monkeypatch):
    def interrupted(self, target):
        if self.name == ".model.partial":
            raise KeyboardInterrupt
        return rename(self, target)

    (tmp_path / "model" / "old").mkdir(parents=True)
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "model"):
        pass
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]


@pytest.mark.parametrize("log", ["metrics.jsonl", "episodes.jsonl"])
def test_a_torn_last_line_is_dropped(skilled, coin, tmp_path, log):
    run = shutil.copytree(skilled, tmp_path / "run")
    whole = (run / log).read_bytes()
    (run / log).write_bytes(whole[:-30])
    assert mtrl.train(coin, out=run, resume=True, steps=13)["steps"] == 13
    assert (run / log).read_bytes().startswith(whole[: whole.rfind(b"\n", 0, -1) + 1])
    assert [own["step"] for own in log_of(run, log, "train")][-1] == 13
