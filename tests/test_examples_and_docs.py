import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from families import tokenizer_of
from pages import DOCS, PROSE, README, blocks_of, code_of
from safetensors.torch import load_file
from scripted import ROOT, play, total
from tiny_models import save_model
from training import log_of, settled

import mtrl
from mtrl import envs
from mtrl.chat.actions import call_text
from mtrl.cli.flags import app, keys_of
from mtrl.envs.search.env import SearchOptions
from mtrl.files.records import is_hub_name
from mtrl.runs.folder import read_config


def output_of(example, *arguments, cwd):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """As `output_of`, but in this process, which saves importing torch again."""

    def run(example, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [example, *arguments])
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
        return capsys.readouterr().out

    return run


SMALL = {"warmup": 2, "steps": 1, "tasks_per_step": 1, "eval_episodes": 2, "max_turn_tokens": 4}


def assert_trained(run, start, steps):
    """It returns the final held-out score."""
    result = json.loads((run / "result.json").read_text())
    assert (result["steps"], list(result["scores"])) == (steps, ["base", "warmup", "final"])
    assert result["tokens"] == log_of(run, "metrics.jsonl", "train")[-1]["total_tokens"] > 0
    before, after = (load_file(Path(own, "model.safetensors")) for own in (start, run / "model"))
    assert any(not after[name].equal(weights) for name, weights in before.items())
    return result["scores"]["final"]


def train_instead(monkeypatch, **changes):
    """A page's `mtrl.train` then takes few steps, with these settings in place of its own."""
    train = mtrl.train

    def small(env, **keys):
        return train(env, **keys | SMALL | changes)

    monkeypatch.setattr(mtrl, "train", small, raising=False)


@pytest.mark.slow
def test_the_readmes_commands_run(mtrl_, tiny):
    line, test = code_of(README, "sh")[0].splitlines()
    assert f"\n{test}\n" in (ROOT / ".ci" / "run").read_text()
    for key, value in {"model": tiny, **SMALL}.items():
        flag = f" --{key.replace('_', '-')} "
        line = re.sub(rf"{flag}\S+", "", line) + f"{flag}{value}"
    status, out, err = mtrl_(line.removeprefix("python3 run.py "))
    [folder] = Path("runs").iterdir()
    assert status == 0
    assert all(text in err for text in ("sample episode", "reward", "advantage"))
    assert f"{assert_trained(folder, tiny, steps=1)['reward']:.2f} [" in out


def test_the_readmes_example_trains_and_rewards_the_call(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_instead(monkeypatch, model=tiny, warmup=0)
    run_the_python_on(README)
    assert json.loads(Path("runs/orders/result.json").read_text())["steps"] == 1
    script = [call_text("parcel_of", {"order": "A100"}), call_text("track", {"parcel": 100})]
    infos = play([*script, "It has reached Rome."], name="me/orders")
    assert [sum(info["rewards"].values()) for info in infos] == [0.3, 0, 1]


def test_the_search_agent_solves_its_task(tmp_path):
    assert "final reward 1.30, success True" in output_of("search_agent.py", cwd=tmp_path)


@pytest.mark.slow
def test_the_multiply_example_trains(tmp_path, tiny, run_here):
    """A random model gives RL no signal, but it must be learning the expert's turns."""
    run_here("multiply.py", tiny)
    run = tmp_path / "runs/multiply-mt-grpo-1"
    assert all(step["imitated_groups"] for step in log_of(run, "metrics.jsonl", "train"))
    first = log_of(run, "metrics.jsonl", "warmup")[0]["loss"]
    assert log_of(run, "metrics.jsonl", "train")[-1]["imitation_loss"] < first - 0.01
    mtrl.register(ROOT / "examples" / "multiply.yaml")
    with gym.make("examples/multiply") as env:
        env.reset(seed=0)
        first, last = (env.step(env.unwrapped.demonstrate()) for _ in range(2))
    assert (first[1] > 0, last[-1]["success"]) == (True, True)


@pytest.mark.slow
def test_the_notebook_example_goes_from_rows_to_a_model_that_has_learned(tmp_path, run_here):
    assert len((ROOT / "examples" / "notebook.py").read_text().splitlines()) <= 25
    assert "'final': " in run_here("notebook.py")
    scores = json.loads((tmp_path / "runs/stock/result.json").read_text())["scores"]
    assert scores["final"]["success"] > scores["base"]["success"] + 0.1
    assert (tmp_path / "runs/stock/model/model.safetensors").is_file()


def run_the_python_on(*pages):
    names = {}
    for page in pages:
        for block in blocks_of(DOCS / page):
            if block.file:
                Path(block.file).write_text(block.code)
            elif block.language == "python":
                exec(block.code, names)
    return names


def test_the_guides_python_runs(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_instead(monkeypatch, model=tiny, warmup=0)
    guides = "training.md", "tools.md", "environments.md", "data.md", "agents.md", "trainers.md"
    with_python = {page.name for page in PROSE if code_of(page, "python")}
    assert with_python == {*guides, "README.md", "tutorial.md", "from-trl.md"}
    names = run_the_python_on(*guides)
    assert names["result"]["steps"] == names["trained"]["steps"] == 1
    assert names["trained"]["scores"]["final"]["crash_rate"] == 0
    assert list(names["mixed"]["scores"]["final"]["by_env"]) == ["mtrl/sql", "mtrl/support"]
    assert envs.Tool(names["ship"])({"street": "Elm"}) == {"sent": True, "to": "Elm", "boxes": 1}
    shop = names["Shop"](data=[{"question": "Hello.", "item": "tea"}])
    shop.reset()
    actions = "Yes?", call_text("sell", {"item": "tea"}), "Bye."
    assert [shop.step(action)[1] for action in actions] == [0, 0, 1]

    own = {"trainer": names["Bonus"], "length_bonus": 0.1, "task_sampler": names["easy_first"]}
    assert mtrl.train("mtrl/search-qa", out="own", **own)["steps"] == 1
    assert read_config(Path("own/config.yaml"))["length_bonus"] == 0.1


@pytest.mark.slow
def test_one_task_in_three_libraries_trains_and_gives_the_same_reward(tmp_path, monkeypatch):
    import trl

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))  # for verifiers' tool server
    model = str(save_model(tmp_path / "m", tokenizer=tokenizer_of("qwen3")))
    train_instead(monkeypatch, model=model, warmup=0)
    short = {"max_steps": 1, "max_completion_length": 4, "use_cpu": True, "bf16": False}
    made = []

    def small_trainer(_, rewards, config, *others, **keys):
        made.append(trl_trainer(model, rewards, config, *others, **keys))
        return made[-1]

    trl_trainer, trl_config = trl.GRPOTrainer, trl.GRPOConfig
    monkeypatch.setattr(trl, "GRPOTrainer", small_trainer)
    monkeypatch.setattr(trl, "GRPOConfig", lambda out, **keys: trl_config(out, **keys | short))
    run_the_python_on("from-trl.md")
    assert made[0].state.global_step == log_of(Path("runs/mtrl"), "metrics.jsonl")[-1]["step"] == 1

    call = call_text("add", {"a": 3, "b": 17})
    chat = [{"tool_calls": [{}]}, {"content": "20"}, {"content": "20"}]
    in_trl = sum(reward([chat], answer=["20"])[0] for reward in made[0].reward_funcs)
    in_mtrl = total(play([call, "<answer>20</answer>"], task=3, name="me/sums"))
    in_verifiers = total(play([call, "20"], task=3, name="mtrl/verifiers", taskset="sums"))
    assert [in_trl, in_mtrl, in_verifiers] == pytest.approx([1.2] * 3)


def test_the_constitution_example_trains(run_here, tiny, monkeypatch):
    train_instead(monkeypatch)
    monkeypatch.setattr(mtrl, "evaluate", partial(mtrl.evaluate, episodes=2, max_turn_tokens=4))
    assert "after: reward" in run_here("constitution.py", tiny, tiny, "1")


def test_the_trl_example_trains(run_here, tiny):
    assert "rewards/turn_rewards/mean" in run_here("with_trl.py", tiny)


def test_the_papers_config_validates(tmp_path):
    keys = read_config(ROOT / "examples" / "paper.yaml")
    env = keys.pop("env")
    _, config = settled(env, keys, tmp_path, resume=False)
    SearchOptions.parse(config.env_options(), "options")
    assert is_hub_name(config.data)
    assert (env, config.group_size, config.steps * config.passes) == (
        "mtrl/search-qa-paper",
        21,
        300,
    )


@pytest.mark.skipif(not shutil.which("bash"), reason="no bash")
@pytest.mark.parametrize("script", ["one-gpu.sh", "eight-gpus.sh", "slurm.sbatch", "ray.sbatch"])
def test_a_launch_script_builds_a_command_that_validates(tmp_path, monkeypatch, script):
    """Every program that it calls is a stub; those that would train write their arguments."""
    stubs = dict.fromkeys(["mtrl", "torchrun"], f'printf "%s\\n" "$@" > {tmp_path}/arguments')
    stubs |= {"srun": 'shift; "$@"', "scontrol": "echo node", "ray": ""}
    stubs |= {"srun": ""} if "ray" in script else {}
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_NNODES", "SLURM_JOB_ID"], "2")
    monkeypatch.chdir(ROOT)
    command = ["bash", ROOT / "examples" / "launch" / script]
    subprocess.run(command, env={"PATH": f"{tmp_path}:{os.defpath}", **slurm}, check=True)
    arguments = (tmp_path / "arguments").read_text().splitlines()
    _, given, _ = app.parse_args(arguments[arguments.index("train") :], exit_on_error=False)
    keys = keys_of(*given.args, given.kwargs["job"].config, given.kwargs.get("flags"))
    _, config = settled(*given.args, keys, tmp_path / "run", resume=False)
    expected = (False, "auto", 8) if "ray" in script else ("slurm" in script, "vllm", 0)
    assert (config.fsdp, config.sampler, config.env_workers) == expected
