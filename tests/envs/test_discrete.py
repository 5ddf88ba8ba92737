"""Gymnasium's discrete environments, played as text."""

import random

import gymnasium as gym
import numpy as np
import pytest
from scripted import play, total

import mtrl
from mtrl.envs.discrete.optimum import Optimum

NAME = "mtrl/gymnasium"
DRY_LAKE = {"env_id": "FrozenLake-v1", "env_kwargs": {"is_slippery": False}, "seeds": 60}
CLIFF = {"env_id": "CliffWalking-v1", "seeds": 10}
TAXI = {"seeds": 100}


def roll_out(env, task, choose, seed=0):
    env.reset(seed=seed, options={"task": task})
    infos = [env.step(choose())[-1]]
    while "success" not in infos[-1]:
        infos.append(env.step(choose())[-1])
    return infos


@pytest.mark.parametrize("options", [TAXI, CLIFF, {"env_id": "FrozenLake-v1", "seeds": 40}])
def test_it_passes_check_and_audit(options):
    assert mtrl.check(NAME, options=options, tasks=2)["failures"] == []


def test_taxi_is_gymnasiums_own_step_for_step():
    names, rng = ["south", "north", "east", "west", "pickup", "dropoff"], random.Random(0)
    with gym.make(NAME, **TAXI) as env, gym.make("Taxi-v4") as plain:
        chat, _ = env.reset(options={"task": 3})
        state, _ = plain.reset(seed=int(env.unwrapped.transcript.task.id))
        for _ in range(29):
            row, column, _, _ = plain.unwrapped.decode(state)
            assert chat[-1]["content"].startswith(f"Taxi: row {row}, column {column}. Passenger")
            chat, reward, *_ = env.step(f"I go {names[(action := rng.randrange(6))].title()}.")
            state, theirs, *_ = plain.step(action)
            assert reward == pytest.approx(0.05 * theirs)


@pytest.mark.parametrize("options", [TAXI, CLIFF, DRY_LAKE])
def test_true_advantages_add_up_to_what_an_episode_lost(options):
    rng = random.Random(0)
    with gym.make(NAME, weights={"true_advantage": 1}, **options) as env:
        core = env.unwrapped
        moves = [*core._world.actions, "no action", "up or down, north or south"]
        for task in range(10):
            best = roll_out(env, task, core.demonstrate)
            assert best[-1]["success"] and total(best, "true_advantage") == 0
            clumsy = roll_out(
                env, task, lambda: rng.choice(moves) if rng.random() < 0.3 else core.demonstrate()
            )
            figures = clumsy[-1]["metrics"]
            assert figures["optimal_return"] == best[-1]["metrics"]["return"]
            lost = figures["return"] - figures["optimal_return"]
            assert total(clumsy, "true_advantage") == pytest.approx(lost)


def test_known_optima():
    assert Optimum(gym.make("CliffWalking-v1").unwrapped.P, 30).value(36, 30) == -13
    # Gymnasium's registration gives 0.74 as the optimum of this lake within its 100 steps.
    lake = Optimum(gym.make("FrozenLake-v1").unwrapped.P, 100)
    assert lake.value(0, 100) == pytest.approx(0.74, abs=0.005)


def test_on_a_slippery_lake_the_expert_wins_as_often_as_the_optimum_says():
    with gym.make(NAME, env_id="FrozenLake-v1", env_kwargs={"map_name": "4x4"}, seeds=2) as env:
        ends = [roll_out(env, 0, env.unwrapped.demonstrate, seed)[-1] for seed in range(150)]
    optimum = ends[0]["metrics"]["optimal_return"]
    assert 0.2 < optimum < 0.8
    assert np.mean([end["success"] for end in ends]) == pytest.approx(optimum, abs=0.12)


@pytest.mark.parametrize("options", [{}, DRY_LAKE])
def test_no_held_out_task_starts_as_a_training_task_does(options):
    def openings(split):
        with gym.make(NAME, split=split, **options) as env:
            tasks = range(len(env.unwrapped.tasks))
            return [env.reset(options={"task": task})[0][1]["content"] for task in tasks]

    train, test = openings("train"), openings("test")
    assert test and len({*train, *test}) == len(train) + len(test)


def test_breaking_off_saves_nothing():
    with gym.make(NAME, **TAXI) as env:
        env.reset(options={"task": 0})
        early = [env.step("north")[-1], env.unwrapped.conclude()]
    assert total(early) == pytest.approx(total(play(["north"] * 30, 0, NAME, **TAXI)))


def hand(observation):
    return f"You have {observation[0]}, and the dealer shows {observation[1]}."


def test_a_users_environment_needs_only_a_description_and_the_cost_of_idling(tiny, tmp_path):
    options = {"env_id": "Blackjack-v1", "describe": hand, "seeds": 200, "idle_reward": -1}
    with gym.make(NAME, **options) as env:
        chat, _ = env.reset(options={"task": 0})
        assert chat[0]["content"].endswith("Reply with one action: 0, 1.")
        assert chat[1]["content"] == hand(gym.make("Blackjack-v1").reset(seed=0)[0])
        _, _, terminated, _, info = env.step("0")
    assert terminated and info["success"] == (info["metrics"]["return"] > 0)
    keys = {"steps": 1, "tasks_per_step": 1, "eval_episodes": 1, "max_turn_tokens": 4}
    options |= {"actions": "stick,hit", "max_turns": 2}
    assert mtrl.train(NAME, options=options, model=tiny, out=tmp_path, **keys)["steps"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_id": "Pendulum-v1"}, "must have discrete actions"),
        ({"env_id": "CartPole-v1"}, "needs the option describe"),
        ({"env_id": "Taxy-v4"}, "cannot make Taxy-v4.*Taxi"),
        ({"env_kwargs": {"rainy": True}}, "cannot make Taxi-v4.*rainy"),
        (
            {"env_kwargs": {"fickle_passenger": True}, "weights": {"true_advantage": 1}},
            "Taxi-v4 has no table of transitions",
        ),
        ({"actions": ["go", "stop"]}, "needs 6 different names"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(mtrl.UsageError, match=message):
        gym.make(NAME, **options)


@pytest.mark.parametrize(
    ("env_id", "options", "missing"),
    [
        ("MountainCar-v0", {"success_at": -190}, "idle_reward"),
        ("Blackjack-v1", {}, "idle_reward"),
        ("CartPole-v1", {}, "success_at"),
    ],
)
def test_it_asks_for_the_rule_where_a_guess_would_favour_losing(env_id, options, missing):
    with pytest.raises(mtrl.UsageError, match=missing):
        gym.make(NAME, env_id=env_id, describe=str, seeds=30, **options)


def test_running_out_of_turns_cheaply_is_no_success():
    options = {"success_at": -190, "idle_reward": -1, "max_turns": 3, "seeds": 30}
    infos = play(["1"] * 3, name=NAME, env_id="MountainCar-v0", describe=str, **options)
    assert (infos[-1]["metrics"]["return"], infos[-1]["success"]) == (-3, False)


def test_the_inner_environments_time_limit_truncates():
    with gym.make(NAME, env_kwargs={"max_episode_steps": 2}, **TAXI) as env:
        env.reset(seed=0)
        assert [env.step("north")[2:4] for _ in range(2)] == [(False, False), (False, True)]


def test_what_an_opening_hides_differs_between_its_episodes():
    """Standing on 13 against a ten wins about one hand in five."""
    with gym.make(NAME, env_id="Blackjack-v1", describe=str, idle_reward=-1, seeds=500) as env:
        task = [own.question for own in env.unwrapped.tasks].index("(13, 10, 0)")
        wins = [roll_out(env, task, lambda: "0", seed)[-1]["success"] for seed in range(300)]
    assert 0.1 < np.mean(wins) < 0.35
