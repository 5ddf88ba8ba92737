"""Real TextWorld games, which take a second or two each to make."""

import random
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import mtrl
from mtrl.envs.textworld import games

textworld = pytest.importorskip("textworld")
FEW = {"train_games": 2, "test_games": 1}
pytestmark = pytest.mark.slow


def make(**options):
    return gym.make("mtrl/textworld", **FEW | options)


def listed(chat):
    return chat[-1]["content"].rpartition("Commands: ")[2].split("; ")


def test_it_passes_check_and_audit():
    assert mtrl.check("mtrl/textworld", options=FEW, tasks=2)["failures"] == []


def test_a_run_ends_on_an_average_unless_told_otherwise(tmp_path):
    keys = {"model": "tiny", "options": FEW, "trainer": "sft", "steps": 2, "eval_episodes": 1}
    keys["max_turn_tokens"] = 4
    mtrl.train("mtrl/textworld", out=tmp_path / "default", **keys)
    mtrl.train("mtrl/textworld", out=tmp_path / "last", average_weights=False, **keys)
    default, last = (
        (tmp_path / run / "model/model.safetensors").read_bytes() for run in ("default", "last")
    )
    assert default != last


def test_a_game_is_the_one_that_tw_make_gives(tmp_path, monkeypatch):
    sizes = "--world-size 2 --nb-objects 3 --quest-length 4 --seed 8"
    program, made = str(Path(sys.executable).with_name("tw-make")), []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [program, "custom", *sizes.split(), "--output", str(tmp_path)])
        patch.setattr(textworld.helpers, "compile_game", lambda game, _: made.append(game))
        runpy.run_path(program, run_name="__main__")
    [theirs] = made
    with make(split="train") as env:
        chat, _ = env.reset(options={"task": 1})
        assert chat[1]["content"].startswith(theirs.objective.strip()[:200])
        assert "$$" not in chat[1]["content"] and ">" not in chat[1]["content"]
        steps = [env.step(command) for command in theirs.walkthrough]
    assert [step[1] for step in steps] == pytest.approx([0.1, 0.1, 0.1, 1.1])
    assert [step[2] for step in steps] == [False, False, False, True]
    assert steps[-1][-1]["success"]


def test_training_and_test_games_are_apart_in_every_world():
    seeds = [
        int(task.id) + attempt
        for world in (0, 1)
        for task in make(train_games=50, test_games=50, world_seed=world).unwrapped.tasks
        for attempt in range(games.ATTEMPTS)
    ]
    assert len(set(seeds)) == len(seeds)
    assert make(quest_length=8).unwrapped.options.max_turns == 16
    assert make(quest_length=8, max_turns=3).unwrapped.options.max_turns == 3


@pytest.mark.parametrize("task", range(3))
@pytest.mark.filterwarnings("ignore:Game .* is not fully supported")
def test_the_expert_wins_from_any_state_and_rewards_are_the_games_own(task):
    rng = random.Random(task)
    with make(show_commands=True, max_turns=40) as env:
        core = env.unwrapped
        chat, info = env.reset(options={"task": task})
        wanted = textworld.EnvInfos(intermediate_reward=True)
        twin = textworld.start(str(core._game.file()), wanted)
        twin.reset()
        while "success" not in info:
            wanders = len(core.transcript.steps) < 8
            choices = [command for command in listed(chat) if not command.startswith("eat")]
            command = rng.choice(choices) if wanders else core.demonstrate()
            chat, _, _, _, info = env.step(command)
            assert info["rewards"]["progress"] == 0.1 * twin.step(command)[0].intermediate_reward
    assert info["success"]


def test_no_command_of_the_interpreter_reaches_it(monkeypatch):
    attempts = ["save", "SCRIPT", "quit", "restart", "undo", "tw-extra-infos score", "look. save"]
    attempts += ["look then save", "take all and save", "look, save", "look\\nsave", "look \\x"]
    with make(max_turns=99) as env:
        env.reset(options={"task": 0})
        asked, plain = [], games.Interpreter.scene
        monkeypatch.setattr(
            games.Interpreter, "scene", lambda *given: asked.append(given[2]) or plain(*given)
        )
        assert all(env.step(attempt)[-1]["invalid"] for attempt in attempts)
        assert asked == []
        chat = env.step("> Take  the moon.")[0]
    assert (asked, chat[-1]["content"]) == ([("take the moon",)], "You can't see any such thing.")


def test_a_seed_without_a_quest_gives_way_to_the_next(monkeypatch):
    tried = []

    def refuse(options):
        tried.append(options.seeds["quest"])
        raise textworld.generator.QuestGenerationError

    monkeypatch.setattr(textworld.generator, "make_game", refuse)
    with pytest.raises(mtrl.UsageError, match="no quest of 30 steps in 2 rooms"):
        make(quest_length=30).reset()
    assert len(set(tried)) == games.ATTEMPTS
