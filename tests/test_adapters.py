import random
import re

import gymnasium as gym
import pytest
from scripted import answer, needs_namespaces, play, total

import mtrl
from mtrl import UsageError


def test_reasoning_gym_gives_its_own_tasks_and_scores():
    import reasoning_gym

    dataset = reasoning_gym.create_dataset("leg_counting", size=5, seed=3)
    options = {
        "name": "mtrl/reasoning-gym",
        "dataset": "leg_counting",
        "config": {"size": 5, "seed": 3},
    }
    for given in (dataset[2]["answer"], f"{dataset[2]['answer']} or 0", "none"):
        infos = play([answer(given)], task=2, **options)
        assert 2 * total(infos, "score") == dataset.score_answer(given, dataset[2])
        assert infos[-1]["success"] == (given == dataset[2]["answer"])


@needs_namespaces
def test_a_scorer_that_evaluates_the_answer_does_so_in_the_sandbox(tmp_path):
    import reasoning_gym

    dataset = reasoning_gym.create_dataset("spiral_matrix", size=5, seed=0)
    options = {"name": "mtrl/reasoning-gym", "dataset": "spiral_matrix", "config": {"size": 5}}
    as_a_list = f"[{dataset[0]['answer'].replace(' ', ', ')}]"
    assert (
        2 * total(play([answer(as_a_list)], **options), "score")
        == dataset.score_answer(as_a_list, dataset[0])
        > 0
    )
    writes = f"[(open)({str(tmp_path / 'mark')!r}, 'w').close()]"
    assert not play([answer(writes)], **options)[-1]["success"]
    assert not (tmp_path / "mark").exists()
    dataset.score_answer(writes, dataset[0])
    assert (tmp_path / "mark").exists()


def test_textarena_games_can_be_interleaved_and_leave_the_global_generator_alone():
    def bisect(env, task):
        env.reset(options={"task": task})
        low, high, info = 1, 20, {}
        while "success" not in info:
            guess = (low + high) // 2
            chat, reward, *_, info = env.step(f"<think>[0]</think>[{guess}]")
            low, high = (
                (guess + 1, high) if re.search("higher", chat[-1]["content"]) else (low, guess - 1)
            )
            yield guess, reward

    state, envs = random.getstate(), [gym.make("mtrl/textarena") for _ in range(2)]
    alone = [list(bisect(envs[0], task)) for task in (1, 2)]
    together = list(zip(bisect(envs[0], 1), bisect(envs[1], 2), strict=False))
    assert together == list(zip(*alone, strict=False))
    assert alone[0] != alone[1]
    assert ([game[-1][1] for game in alone], random.getstate()) == ([1, 1], state)


@pytest.mark.parametrize(("name", "warmup"), [("mtrl/reasoning-gym", 2), ("mtrl/textarena", 0)])
def test_they_train(tiny, tmp_path, name, warmup):
    keys = {
        "warmup": warmup,
        "steps": 1,
        "tasks_per_step": 2,
        "eval_episodes": 2,
        "max_turn_tokens": 4,
    }
    assert mtrl.train(name, model=tiny, out=tmp_path, **keys)["scores"]["final"]["episodes"] == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("reasoning-gym", {"dataset": "chain_sun"}, "did you mean 'chain_sum'"),
        ("reasoning-gym", {"config": {"terms": 1}}, "terms"),
        ("textarena", {"game": "GuessTheNumbr-v0"}, "did you mean 'GuessTheNumber-v0'"),
        ("textarena", {"game": "TicTacToe-v0"}, "with one player"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(UsageError, match=message):
        gym.make(f"mtrl/{name}", **options).reset()
