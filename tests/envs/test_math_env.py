import json
from functools import partial

import gymnasium as gym
import pytest
from scripted import needs_namespaces, play, total
from training import log_of

import mtrl
from mtrl import UsageError
from mtrl.chat.actions import call_text
from mtrl.rollouts.demonstrations import demonstration

pytestmark = needs_namespaces
RIGHT, WRONG = r"It is \boxed{1,081}.", r"It is \boxed{70}."


def python(code):
    return call_text("python", {"code": code})


@pytest.fixture
def solve(tmp_path):
    path = tmp_path / "problems.csv"
    path.write_text("Problem;Answer\nWhat is 23 times 47?;1081\n")
    return partial(play, name="mtrl/math", data=path)


def test_the_experts_code_works_out_every_kind_of_problem():
    with gym.make("mtrl/math") as env:
        for number, task in enumerate(env.unwrapped.tasks[:10]):
            opening, info = env.reset(options={"task": number})
            assert task.program not in json.dumps([opening, info])
            messages, first, *_ = env.step(env.unwrapped.demonstrate())
            _, last, terminated, _, info = env.step(env.unwrapped.demonstrate())
            assert messages[-1]["content"] == task.answers[0]
            assert (first, last, terminated) == (0.3, pytest.approx(1.2), True)
            assert (info["success"], info["metrics"]) == (True, {"tool_use": 1, "output_used": 1})


@pytest.mark.parametrize(
    ("code", "answer", "computed", "used"),
    [
        ("print(23 * 47)", RIGHT, True, True),
        ("x = 23 * 47.0; print('The product:', x)", RIGHT, True, True),
        ("print(23 * 47)", WRONG, True, False),
        ("print(23 + 47)", WRONG, False, True),
        ("print(1)", RIGHT, True, True),  # a right answer earns the same without the tool
        ("print(1)", r"\boxed{1}", False, False),
        ("print(23)", r"\boxed{23}", False, False),
        ("23 * 47; print(1081)", WRONG, False, False),
        ("print(1080 + 1)", WRONG, False, False),
        ("for n in range(23, 2000): print(n)", WRONG, False, False),
        ("print(23 * 47); 1 / 0", WRONG, False, False),
    ],
)
def test_the_tool_pays_for_output_that_is_worked_out_and_used(solve, code, answer, computed, used):
    infos = solve([python(code), answer])
    assert (total(infos, "computed"), total(infos, "output_used")) == (0.3 * computed, 0.1 * used)


def test_an_answer_past_the_length_limit_is_wrong_and_not_a_failure(solve):
    infos = solve([python("23 * 47"), rf"\boxed{{{'1' * 5000}}}"])
    assert (infos[-1]["success"], total(infos, "output_used")) == (False, 0)


def test_repeats_earn_nothing_and_no_wrong_answer_beats_a_right_one(solve):
    once, thrice = (total(solve([python("23 * 47")] * n + [RIGHT])) for n in (1, 3))
    assert once == thrice
    best_wrong = solve([python("23 * 47"), python("23 + 47"), WRONG])
    assert total(best_wrong) < total(solve([""] * 3 + [RIGHT]))


@pytest.mark.parametrize(
    ("action", "success"),
    [
        (r"<think>\boxed{70}</think>\boxed{1081}", True),
        (r"<answer>1081</answer>", True),
        (r"<answer>\boxed{1081}</answer>", True),
        (r"\boxed{1081} or \boxed{70}", False),
        (r"<think>\boxed{1081}</think>", None),
        (r"<think>\boxed{1081}", None),
        (r"\boxed{1081", False),
        ("1081", True),
        (python("1") + r"\boxed{1081}", None),
    ],
)
def test_what_ends_an_episode(solve, action, success):
    assert solve([action])[0].get("success") == success


def test_a_snapshot_brings_back_the_variables():
    with gym.make("mtrl/math") as env:
        env.reset(seed=0)
        env.step(python("x = 1"))
        snapshot = env.unwrapped.snapshot()
        env.step(python("x = 2"))
        env.unwrapped.restore(snapshot)
        assert env.step(python("x"))[0][-1]["content"] == "1"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "?"}, "line 2: needs an answer"),
        ({"answer": "1"}, "line 2: needs a question"),
        ({"problem": "?", "solution": "It is 4."}, "line 2: its solution marks no answer"),
        ({"problem": "?", "solution": r"It is \boxed{4"}, "line 2: needs an answer"),
    ],
)
def test_a_bad_problem_is_named(tmp_path, record, message):
    path = tmp_path / "problems.jsonl"
    path.write_text(json.dumps({"question": "1 + 1?", "answer": 2}) + "\n" + json.dumps(record))
    with pytest.raises(UsageError, match=message):
        gym.make("mtrl/math", data=path)


@pytest.mark.parametrize(
    ("file", "count"), [("gsm8k/test.jsonl", 1055), ("math500/test.jsonl", 400)]
)
def test_public_problems_load_and_the_expert_solves_them(data, file, count):
    with gym.make("mtrl/math", data=data / file) as made:
        env = made.unwrapped
        assert len(env.tasks) == count
        for number in range(25):
            assert "Error" not in demonstration(env, number)[-2]["content"]
            assert env.solved()


def test_it_trains(tiny, tmp_path):
    keys = {"warmup": 0, "steps": 1, "tasks_per_step": 2, "eval_episodes": 2, "max_turn_tokens": 8}
    mtrl.train("mtrl/math", model=tiny, out=tmp_path, device="cpu", **keys)
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert (step["ratio_gap"] < 1e-4, step["failed_episodes"]) == (True, 0)
