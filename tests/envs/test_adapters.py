import json
import random
import re

import gymnasium as gym
import pytest
from scripted import answer, needs_namespaces, play, total

import mtrl
from mtrl import UsageError
from mtrl.envs.adapters.reasoning_gym import DatasetScorer
from mtrl.envs.sandbox.interface import SandboxOptions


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
@pytest.mark.parametrize(
    ("name", "respelled"),
    [
        ("spiral_matrix", lambda gold: f"[{gold.replace(' ', ', ')}]"),
        ("string_insertion", lambda gold: repr(list(gold))),
        ("countdown", lambda gold: f"({gold})"),
        ("intermediate_integration", lambda gold: f"(sqrt(4) * ({gold})) / 2"),
    ],
)
def test_a_scorer_that_evaluates_the_answer_still_gives_its_own_scores(name, respelled):
    import reasoning_gym

    dataset = reasoning_gym.create_dataset(name, size=5, seed=0)
    answers = respelled(dataset[0]["answer"]), "7", "I can't say."
    expected = [dataset.score_answer(given, dataset[0]) for given in answers]
    assert expected[0] > expected[1]
    with gym.make("mtrl/reasoning-gym", dataset=name, config={"size": 5}) as env:
        for given, score in zip(answers, expected, strict=True):
            env.reset(options={"task": 0})
            assert 2 * env.step(answer(given))[-1]["rewards"]["score"] == score


def test_no_scorer_runs_an_answers_code(tmp_path):
    from reasoning_gym.factory import DATASETS, create_dataset

    mark = tmp_path / "mark"
    writes, run_by_the_library = f"open({str(mark)!r}, 'w').close()", []
    for name in sorted(set(DATASETS) - {"composite"}):
        dataset = create_dataset(name, size=1, seed=0)
        for given in (writes, f"sin({writes!r})"):
            DatasetScorer(dataset, name, {}, SandboxOptions()).score(given, 0)
            assert not mark.exists(), name
        if name in ("countdown", "spiral_matrix"):
            dataset.score_answer(writes, dataset[0])
            run_by_the_library.append(mark.exists())
            mark.unlink()
    assert run_by_the_library == [True, True]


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


@pytest.mark.parametrize("game", ["Countdown", "LogicPuzzle", "Minesweeper", "TowerOfHanoi"])
def test_other_games_keep_the_contract_and_their_prints_stay_out_of_the_json(mtrl_, game):
    status, out, _ = mtrl_(f"check mtrl/textarena --options.game {game}-v0 --tasks 2 --json")
    assert (status, json.loads(out)["failures"]) == (0, [])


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
