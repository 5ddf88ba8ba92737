"""A run knows what it was made of, and which tasks its model has seen."""

import shutil

import pytest
import torch
from chat_servers import scripted_server
from safetensors.torch import load_file, save_file
from sums_env import agent, register, write_tasks
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.text import question_key

QUICK = {"warmup": 0, "steps": 1, "tasks_per_step": 1, "eval_episodes": 2, "max_turn_tokens": 2}


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "start")


def rewrite(model, change):
    path = model / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path, {"format": "pt"})


def retrain(model):
    rewrite(model, lambda own: own | {"model.norm.weight": own["model.norm.weight"] + 0.1})


def questions_in(folder, phase):
    return {e["messages"][1]["content"] for e in log_of(folder, "episodes.jsonl", phase)}


CHANGES = {
    "tasks have changed": lambda at, env: write_tasks(at, range(90)),
    r"tasks have changed \(\w+: from \d0 ": lambda at, env: write_tasks(at, answer=lambda n: n),
    "option max_turns was 4 and is now 6": lambda at, env: register(at, env, max_turns=6),
    "weight of its rubric's reward 'solved' was 1": lambda at, env: register(at, env, weight=2),
    "score of its rubric's reward": lambda at, env: register(
        at, env, score="sums_env:nan_if_wrong"
    ),
    "model has other weights": lambda at, env: retrain(at / "start"),
}


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_resuming_something_else_is_refused_by_name(tmp_path, model, command):
    env, out = register(tmp_path), tmp_path / "out"
    keys = QUICK if command == "train" else {"episodes": 2, "max_turn_tokens": 2}
    getattr(mtrl, command)(env, model=model, out=out, **keys)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for difference, change in CHANGES.items():
        change(tmp_path, env)
        with pytest.raises(UsageError, match=difference):
            getattr(mtrl, command)(env, out=out, resume=True)
        assert {path: path.read_bytes() for path in before} == before
        write_tasks(tmp_path)
        register(tmp_path, env)


def test_files_that_were_only_written_again_and_another_precision_are_no_change(tmp_path, model):
    env = register(tmp_path)
    first = mtrl.evaluate(env, model=model, out=tmp_path / "a", episodes=2, max_turn_tokens=2)
    mtrl.evaluate(env, model=model, out=tmp_path / "b", episodes=1, precision="bf16")
    write_tasks(tmp_path)
    rewrite(model, dict)
    assert mtrl.evaluate(env, out=tmp_path / "a", resume=True) == first
    assert len({(tmp_path / own / "fingerprint.json").read_text() for own in "ab"}) == 1


def test_a_served_evaluation_does_not_score_old_replies_against_new_tasks(tmp_path):
    env = register(tmp_path)
    with scripted_server(agent) as server:
        mtrl.evaluate(env, model="m", base_url=server.url, out=tmp_path / "out")
        write_tasks(tmp_path, range(10, 100))
        with pytest.raises(UsageError, match=r"from 20 with the digest .* to 18 with"):
            mtrl.evaluate(env, out=tmp_path / "out", resume=True)


def test_a_run_is_scored_with_its_options_on_tasks_it_never_saw(tmp_path, tiny):
    env, run = register(tmp_path), tmp_path / "run"
    options = {"test_fraction": 0.05, "max_turns": 1}
    mtrl.train(env, model=tiny, out=run, options=options, **QUICK | {"eval_episodes": 99})
    for number, within in enumerate(["", "model", "checkpoints/step-000001"] * 2):
        if number == 3:  # the second round must find the tasks by the run's config
            (run / "fingerprint.json").unlink()
        outs = [tmp_path / f"{name}{number}" for name in "ab"]
        usual = mtrl.evaluate(env, model=run / within, out=outs[0])
        wider = mtrl.evaluate(env, model=run / within, out=outs[1], options={"test_fraction": 0.5})
        assert (usual["trained_tasks"], wider["trained_tasks"], wider["tokens"]) == (0, 45, 2)
        assert [questions_in(out, "score") for out in outs] == [questions_in(run, "final")] * 2


def test_training_tasks_in_another_file_are_not_held_out(tmp_path, tiny, caplog):
    env, run = register(tmp_path), tmp_path / "run"
    mtrl.train(env, model=tiny, out=run, **QUICK)
    seen = sorted((f"What is {n} plus 7?" for n in range(100)), key=question_key)[50:60]
    (other := tmp_path / "other.csv").write_text("question,answer\n" + ",1\n".join([*seen, ""]))
    with pytest.raises(UsageError, match="none is held out"):
        mtrl.evaluate(env, model=run, data=other)
    assert mtrl.evaluate(env, model=run, data=other, split="all")["trained_tasks"] == 10
    mtrl.train(env, model=run, data=other, out=tmp_path / "next", **QUICK)
    assert "trained on 2 of the 2 test tasks" in caplog.text


def test_a_run_is_scored_as_it_was_trained_after_its_registry_has_changed(tmp_path, tiny):
    env = register(tmp_path, max_turns=1)
    mtrl.train(env, model=tiny, out=tmp_path / "run", **QUICK)
    register(tmp_path, env, max_turns=3)
    mtrl.evaluate(env, model=tmp_path / "run", out=tmp_path / "out", episodes=1)
    assert "max_turns: 1" in (tmp_path / "out" / "eval.yaml").read_text()


def test_a_lora_is_not_put_on_other_weights(tmp_path, model):
    env = register(tmp_path)
    mtrl.train(env, model=model, out=tmp_path / "run", **QUICK)
    retrain(model)
    with pytest.raises(UsageError, match="whose weights have changed"):
        mtrl.evaluate(env, model=tmp_path / "run/checkpoints/step-000001")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda own: {f"_orig_mod.{k}": v for k, v in own.items()}, "missing.*_orig_mod"),
        (lambda own: {k: v for k, v in own.items() if ".1." not in k}, "missing.*layers.1"),
        (lambda own: own | {"model.norm.weight": torch.ones(3)}, "another shape"),
        (lambda own: own | {"model.layers.9.mlp.up_proj.weight": torch.ones(3)}, "no place"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, model, change, problem):
    rewrite(model, change)
    with pytest.raises(UsageError, match=problem):
        mtrl.evaluate(register(tmp_path), model=model)


def test_a_spare_head_and_a_resume_with_nothing_to_resume_get_a_note(tmp_path, model, caplog):
    rewrite(model, lambda own: own | {"v_head.weight": torch.ones(3)})
    mtrl.train(register(tmp_path), model=model, out=tmp_path / "typo", resume=True, **QUICK)
    assert "v_head.weight" in caplog.text
    assert f"nothing to resume in {tmp_path / 'typo'}" in caplog.text
