import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from safetensors.torch import load_file
from scripted import ROOT
from training import log_of, settled

import mtrl
from mtrl import envs, rewards, trainers
from mtrl.auditing.accuracy import JudgeConfig
from mtrl.auditing.rubric_audit import AuditConfig
from mtrl.cli.flags import app, keys_of
from mtrl.comparison.config import CompareConfig, CrossplayConfig
from mtrl.config import EvalConfig, TrainConfig
from mtrl.envs.adapters.openenv import OpenEnvOptions
from mtrl.envs.adapters.reasoning_gym import ReasoningOptions
from mtrl.envs.adapters.textarena import ArenaOptions
from mtrl.envs.adapters.verifiers import VerifiersOptions
from mtrl.envs.agent.env import AgentOptions
from mtrl.envs.code.env import CodeOptions
from mtrl.envs.games.ask_and_tell import AskAndTellOptions
from mtrl.envs.math.env import MathOptions
from mtrl.envs.quest.env import QuestOptions
from mtrl.envs.search.env import SearchOptions
from mtrl.envs.sql.env import SqlOptions
from mtrl.envs.support.env import SupportOptions
from mtrl.envs.tool_env import ToolOptions
from mtrl.files.records import is_hub_name
from mtrl.rewards.judges.judge import JudgeSettings
from mtrl.rewards.judges.questions import Question
from mtrl.runs.folder import read_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCS = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def output_of(example, *arguments, cwd):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


README_BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S)
SMALL = {"warmup": 2, "steps": 1, "tasks_per_step": 1, "eval_episodes": 2, "max_turn_tokens": 4}


def assert_trained(run, start, steps):
    """It returns the final held-out score."""
    result = json.loads((run / "result.json").read_text())
    assert (result["steps"], list(result["scores"])) == (steps, ["base", "warmup", "final"])
    assert result["tokens"] == log_of(run, "metrics.jsonl", "train")[-1]["total_tokens"] > 0
    before, after = (load_file(Path(own, "model.safetensors")) for own in (start, run / "model"))
    assert any(not after[name].equal(weights) for name, weights in before.items())
    return result["scores"]["final"]


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code"), README_BLOCKS, ids=lambda text: text[:24])
def test_the_readmes_code_runs(mtrl_, tiny, monkeypatch, language, code):
    if language == "python":
        monkeypatch.setattr(mtrl, "train", partial(mtrl.train, model=tiny, **SMALL), raising=False)
        exec(code, {})
        assert_trained(Path("runs/first"), tiny, steps=1)
        return
    line = code.strip().removeprefix("python3 run.py ")
    if line == "test":
        assert "python3 run.py test" in (ROOT / ".ci" / "run").read_text()
        return
    small = SMALL | ({"seeds": 1, "rates": 1} if line.startswith("compare") else {})
    for key, value in {"model": tiny, **small}.items():
        flag = f" --{key.replace('_', '-')} "
        line = re.sub(rf"{flag}\S+", "", line) + f"{flag}{value}"
    status, out, err = mtrl_(line)
    [folder] = Path("runs").iterdir()
    assert status == 0
    if line.startswith("compare"):
        result = json.loads((folder / "results.json").read_text())
        assert list(result["trainers"]) == ["mt-grpo", "grpo", "mt-ppo"]
        assert all(name in out for name in result["trainers"])
        assert "value_loss" in log_of(folder / "runs" / "mt-ppo-seed-0", "metrics.jsonl")[-1]
    else:
        assert all(text in err for text in ("sample episode", "reward", "advantage"))
        assert f"{assert_trained(folder, tiny, steps=1)['reward']:.2f} [" in out


def test_the_search_agent_solves_its_task(tmp_path):
    assert "final reward 1.30, success True" in output_of("search_agent.py", cwd=tmp_path)


@pytest.mark.slow
def test_the_multiply_example_trains(tmp_path, tiny):
    """A random model solves nothing in so few steps, but it must be learning the expert's turns."""
    out, run = output_of("multiply.py", tiny, cwd=tmp_path), tmp_path / "runs/multiply-mt-grpo-1"
    assert f"final: {assert_trained(run, tiny, steps=3)['success']:.0%} solved" in out
    losses = [step["loss"] for step in log_of(run, "metrics.jsonl", "warmup")]
    assert max(losses[-2:]) < min(losses[:2]) - 0.05
    mtrl.register(ROOT / "examples" / "multiply.yaml")
    with gym.make("examples/multiply") as env:
        env.reset(seed=0)
        first, last = (env.step(env.unwrapped.demonstrate()) for _ in range(2))
    assert (first[1] > 0, last[-1]["success"]) == (True, True)


@pytest.mark.slow
def test_the_notebook_example_goes_from_rows_to_a_model_that_has_learned(tmp_path):
    assert len((ROOT / "examples" / "notebook.py").read_text().splitlines()) <= 25
    assert "'final': " in output_of("notebook.py", cwd=tmp_path)
    scores = json.loads((tmp_path / "runs/stock/result.json").read_text())["scores"]
    assert scores["final"]["success"] > scores["base"]["success"] + 0.1
    assert (tmp_path / "runs/stock/model/model.safetensors").is_file()


def code_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def test_the_code_on_the_pages_about_python_runs(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = SMALL | {"model": tiny, "warmup": 0}
    monkeypatch.setattr(mtrl, "train", partial(mtrl.train, **small), raising=False)
    names = {}
    for page in ("python.md", "tools.md", "environments.md", "mixtures.md", "agents.md"):
        for code in code_of(page):
            exec(code, names)
    assert names["result"]["steps"] == names["trained"]["steps"] == 1
    assert names["trained"]["scores"]["final"]["crash_rate"] == 0
    assert list(names["mixed"]["scores"]["final"]["by_env"]) == ["mtrl/sql", "mtrl/support"]
    assert envs.Tool(names["ship"])({"to": {"street": "Elm"}})["to"].floor == 0
    shop = names["Shop"](data=[{"question": "Hello.", "item": "tea"}])
    shop.reset()
    actions = [
        "Yes?",
        '<tool_call>{"name": "sell", "arguments": {"item": "tea"}}</tool_call>',
        "Bye.",
    ]
    assert [shop.step(action)[1] for action in actions] == [0, 0, 1]


def test_the_constitution_example_trains(tmp_path, tiny):
    assert "after: reward" in output_of("constitution.py", tiny, tiny, "1", cwd=tmp_path)


def test_the_trl_example_trains(tmp_path, tiny):
    assert "rewards/turn_rewards/mean" in output_of("with_trl.py", tiny, cwd=tmp_path)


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
@pytest.mark.parametrize("script", ["one-gpu.sh", "eight-gpus.sh", "slurm.sbatch"])
def test_a_launch_script_builds_a_command_that_validates(tmp_path, monkeypatch, script):
    """Every program that it calls is a stub; those that would train write their arguments."""
    stubs = dict.fromkeys(["mtrl", "torchrun"], f'printf "%s\\n" "$@" > {tmp_path}/arguments')
    stubs |= {"srun": 'shift; "$@"', "scontrol": "echo node"}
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
    assert (config.fsdp, config.sampler) == ("slurm" in script, "vllm")


def test_the_docs_name_every_public_name_and_key():
    names = [*mtrl.__all__, *envs.__all__, *rewards.__all__, *trainers.__all__]
    configs = TrainConfig, EvalConfig, CompareConfig, CrossplayConfig, AuditConfig, JudgeConfig
    options = SearchOptions, MathOptions, CodeOptions, QuestOptions, AskAndTellOptions
    options += (
        JudgeSettings,
        Question,
        ToolOptions,
        VerifiersOptions,
        ReasoningOptions,
        ArenaOptions,
        SqlOptions,
        AgentOptions,
        OpenEnvOptions,
        SupportOptions,
    )
    names += [key for keys in (*configs, *options) for key in keys.model_fields]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", DOCS)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
