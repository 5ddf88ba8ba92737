"""That the benchmark against TRL counts rightly, and gives both sides the same work. No timing."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
from families import tokenizer_of
from scripted import answer, search
from tiny_models import load, save_model
from torch.utils.flop_counter import FlopCounterMode

import mtrl
from benchmarks import versus_trl
from benchmarks.speed import meter, side, trl_settings
from benchmarks.speed.jobs import StepFailed
from benchmarks.speed.summary import summarise, table
from benchmarks.speed.trl_settings import ROWS
from benchmarks.speed.work import Work
from mtrl.rows import Row


def test_the_quiz_takes_its_turns_whatever_the_model_does():
    mtrl.register(Path(side.__file__).with_name("bundles.yaml"))
    for actions in ([answer("x")] * 8, [search("a")] * 8, [search("a"), "?", answer("x")] * 3):
        env = gym.make("speed/eight-turn")
        chat, _ = env.reset(options={"task": 0})
        for turn, action in enumerate(actions[:8], 1):
            before, (chat, reward, terminated, truncated, info) = chat, env.step(action)
            assert chat[: len(before)] == before
            assert (terminated, truncated) == (turn == 8, False)
            assert reward == pytest.approx(sum(info["rewards"].values()))
        assert "success" in info


def test_work_counts_distinct_tokens_their_ancestors_and_their_logits():
    rows = [Row([1, 2, 3, 4, 9], [3, 4]), Row([1, 2, 3, 5, 9], [3]), Row([1, 2, 6, 9], [3])]
    assert Work.of(rows) == Work(tokens=6, pairs=1 + 2 + 3 + 4 + 4 + 3, logits=3)


def test_useful_flops_are_what_torch_counts_in_the_linear_layers(tiny):
    policy, row = load(tiny, lora_rank=0), Row(list(range(5, 45)), list(range(20, 40)))
    with FlopCounterMode(display=False) as counter:
        [(_, logprobs, _)] = policy.engine.score([row], 1, 100)
        logprobs.sum().backward()
    counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    logits_again = 2 * 20 * policy.model.lm_head.weight.numel()  # which is not useful
    assert Work(39, 0, 20).flops(policy.model, backward=True) == counted - logits_again


def test_both_sides_play_and_train_the_same_batch(tiny, monkeypatch):
    monkeypatch.setattr(meter, "matmul_rate", lambda *_: 1e9)
    keys = {"model": tiny, "tasks_per_step": 2, "max_turn_tokens": 5, "device": "cpu"}
    ours, theirs = (side.run("speed/single-turn", keys, trl) for trl in (None, {ROWS: 2}))
    for name in ("episodes", "turns", "sampled_tokens", "tokens"):
        assert ours[name] == theirs[name]
    assert ours["needed_in_update"] < ours["tokens"]
    assert ours["update_model_tokens"] == 2 * ours["needed_in_update"]  # to learn, then to measure
    assert theirs["update_model_tokens"] >= theirs["tokens"]

    timed = {"rollout_seconds": 1, "update_seconds": 2}
    result = summarise(
        [ours | timed] * 2, [theirs | timed | {"update_seconds": s} for s in (5, 17)]
    )
    assert (result["speedup"], result["speedups"]) == (4, [2, 6])
    assert "| **Speedup** | **4.0×** |" in table({"single-turn": result})


def test_tuning_takes_the_best_of_each_phase_and_passes_over_a_failure(monkeypatch):
    def take_step(env, keys, settings):
        if settings[ROWS] == 16:
            raise StepFailed("out of memory")
        rollouts = 1 if "cache_implementation" in settings else 2
        return {
            "tokens": 10,
            "rollout_seconds": rollouts,
            "update_seconds": abs(settings[ROWS] - 4),
        }

    monkeypatch.setattr(trl_settings, "take_step", take_step)
    ways, keys = trl_settings.generations(1000, False), {"tasks_per_step": 2, "group_size": 8}
    assert trl_settings.fastest("", keys, ways, False) == {
        "cache_implementation": "static",
        ROWS: 4,
    }


def test_spider_gives_both_sides_the_same_questions_in_the_models_format(
    data, tmp_path, monkeypatch, capsys
):
    model = save_model(tmp_path, tokenizer=tokenizer_of("qwen3"), max_position_embeddings=8192)

    def take_step(env, keys, settings=None):
        return side.run(env, keys | {"max_turn_tokens": 2}, settings)

    monkeypatch.setattr(meter, "matmul_rate", lambda *_: 1e9)
    monkeypatch.setattr(versus_trl, "take_step", take_step)
    monkeypatch.setattr(versus_trl, "fastest", lambda *_: {ROWS: 1})
    toy = f"--json --workloads spider --spider-model {model} --repeats 1 --tasks 2 --group-size 2"
    toy += " --tune"
    monkeypatch.setattr("sys.argv", ["versus_trl.py", *toy.split()])
    versus_trl.main()
    result = json.loads(capsys.readouterr().out)["spider"]
    assert result["mtrl"]["tokens"] == result["trl"]["tokens"] > 400
    assert result["mtrl"]["bandwidth_share"] > 0
