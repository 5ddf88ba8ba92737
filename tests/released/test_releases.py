"""What each release stored still opens."""

import json
import tarfile
from pathlib import Path

import gymnasium as gym
import pytest
from record import COIN, GAME, PLACEHOLDER, episodes_of
from safetensors.torch import load_file
from training import log_of

import mtrl
from mtrl.errors import log_once
from mtrl.runs.checkpoints import read_state
from mtrl.runs.folder import RunFolder
from mtrl.runs.migrations import require_the_same_tasks
from mtrl.runs.plots import draw_curve


@pytest.fixture(params=["510e928", "b7a76ed"])
def stored(tmp_path, request):
    log_once.cache_clear()
    with tarfile.open(Path(__file__).with_name(request.param) / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*"):
        if path.suffix in (".yaml", ".json"):
            path.write_text(path.read_text().replace(PLACEHOLDER, str(tmp_path)))
    return tmp_path


@pytest.mark.parametrize(("name", "env"), [("run", COIN), ("game", GAME)])
def test_its_run_goes_on_under_todays_rules_and_says_so(stored, name, env, mtrl_):
    run = stored / name
    before, episodes = json.loads((run / "result.json").read_text()), episodes_of(run)
    status, out, err = mtrl_(f"train {env} --out {run} --resume --json")
    assert (status, json.loads(out)["scores"]) == (0, before["scores"])
    assert "goes on under today's rules" in err
    assert mtrl.train(env, out=run, resume=True, steps=3)["steps"] == 3
    assert episodes_of(run)[: len(episodes)] == episodes
    old, new = (load_file(run / f"checkpoints/step-00000{n}/optimizer.safetensors") for n in (2, 3))
    assert 0 < old["0.step"] < new["0.step"]
    draw_curve(RunFolder(run), read_state(run / "checkpoints" / "step-000003"))
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert mtrl_(f"train {env} --config {name}/config.yaml --out new --steps 1")[0] == 0


@pytest.mark.parametrize("stored", ["510e928"], indirect=True)
def test_a_run_with_no_fingerprint_knows_its_tasks_by_its_checkpoint(stored):
    checkpoint = stored / "run" / "checkpoints" / "step-000002"
    tasks = [t for split in ("train", "test") for t in gym.make(COIN, split=split).unwrapped.tasks]
    require_the_same_tasks(checkpoint, tasks)
    with pytest.raises(mtrl.UsageError, match="its tasks have changed"):
        require_the_same_tasks(checkpoint, tasks[1:])


def test_its_unfinished_episodes_go_on_from_their_journals(stored):
    mtrl.train(COIN, out=stored / "segments", resume=True, steps=2)
    segments = log_of(stored / "segments", "episodes.jsonl", "train")
    paused = [e["group"] for e in segments if e["step"] == 1 and e["ending"] == "segment"]
    assert [e["group"] for e in segments if e["first_turn"] == 1] == paused != []


def test_its_evaluation_resumes_from_its_journals_to_the_same_result(stored):
    before = json.loads((stored / "eval" / "result.json").read_text())
    episodes, journals = episodes_of(stored / "eval"), sorted(stored.glob("eval/journals/*"))
    turns = [journal.read_text().count('"turn":') for journal in journals]
    result = mtrl.evaluate(COIN, out=stored / "eval", resume=True)
    assert (result["success"], result["reward"]) == (before["success"], before["reward"])
    assert episodes_of(stored / "eval") == episodes
    assert [journal.read_text().count('"turn":') for journal in journals] == turns


@pytest.mark.slow
def test_its_comparison_takes_another_trainer(stored):
    before = mtrl.compare(COIN, out=stored / "comparison", resume=True)
    after = mtrl.compare(COIN, out=stored / "comparison", resume=True, trainers="mt-grpo,grpo,ppo")
    assert list(after["trainers"]) == ["mt-grpo", "grpo", "ppo"]
    assert after["trainers"]["grpo"] == before["trainers"]["grpo"]


def test_its_folders_can_be_scored_viewed_audited_and_exported(stored, mtrl_):
    final = json.loads((stored / "run" / "result.json").read_text())["scores"]["final"]
    assert mtrl.evaluate(COIN, model=stored / "run", episodes=2)["reward"] == final["reward"]
    checkpoint = stored / "game" / "checkpoints" / "step-000002"
    assert mtrl.evaluate(GAME, model=checkpoint, episodes=2)["episodes"] == 2
    assert mtrl.audit(stored / "run")["episodes"] == 24
    assert mtrl_("export run --out chats.jsonl")[1] == "Wrote 24 episodes to chats.jsonl.\n"
    for name in ("run", "segments", "game", "eval", "comparison"):
        assert mtrl_(f"view {name} --out {name}.html")[0] == 0
        assert "Toss" in (stored / f"{name}.html").read_text()
