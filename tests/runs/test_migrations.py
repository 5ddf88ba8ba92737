"""What earlier releases stored, in the cases that the runs under tests/released do not hold."""

import json

import gymnasium as gym
import pytest

import mtrl
from mtrl import UsageError
from mtrl.envs import ChatEnv
from mtrl.runs.fingerprint import Fingerprint
from mtrl.runs.migrations import migrated_config, migrated_slots, unmarked_best

ROWS = [{"question": f"What is {n} plus 7?", "answer": n + 7} for n in range(10)]


@pytest.mark.parametrize("names", [[""], ["test/a", "test/b"]], ids=["alone", "mixture"])
def test_a_moved_class_and_an_option_that_is_gone_are_no_change(tmp_path, names):
    spec = gym.envs.registration.EnvSpec("test/plain", "mtrl.envs:ChatEnv")
    env = gym.make(spec, data=ROWS).unwrapped
    assert isinstance(env, ChatEnv)
    now = Fingerprint.of({"train": dict.fromkeys(names, env)}, {})

    def resume_with(**changes):
        stored = now.model_dump(exclude={"inputs"})
        stored["options"].get(names[0], stored["options"]).update(changes)
        (tmp_path / "fingerprint.json").write_text(json.dumps(stored))
        now.require_as_in(tmp_path)

    resume_with(env="mtrl.envs.chat_env:ChatEnv", an_option_that_is_gone=2)
    with pytest.raises(UsageError, match="env was 'mine:Other'"):
        resume_with(env="mine:Other")


def test_the_first_table_of_segments_becomes_todays():
    slots = [[7, 1, 2, -1], [8, 0, -1, -1]]
    assert migrated_slots({"groups": [[7, 2, 1, 0], [8, 3, 0, 0]]}) == slots
    assert migrated_slots({"slots": slots}) == slots


def test_of_checkpoints_that_name_no_best_the_last_with_the_most_success_is():
    assert unmarked_best({"a": [], "b": [1, 0], "c": [0.5], "d": [0.25]}) == "c"
    assert unmarked_best({"a": []}) is None


def test_the_first_prompts_are_kept_by_stored_files_and_by_nothing_else(tmp_path):
    first = {"tool_docs": "brief", "result_format": "str", "plain_questions": True}
    options = {"prompt_version": 1, "test/b": {"prompt_version": 2, "max_turns": 3}}
    migrated = migrated_config({"options": options}, 2)["options"]
    assert migrated == first | {"test/b": {"max_turns": 3}}

    bundle = {"options": {"data": ROWS, "prompt_version": 1}}
    (path := tmp_path / "r.yaml").write_text(
        json.dumps({"version": 1, "bundles": {"test/first-prompts": bundle}})
    )
    mtrl.register(path)
    assert dict(gym.make("test/first-prompts").unwrapped.options).items() >= first.items()
    with pytest.raises(UsageError, match="prompt_version"):
        gym.make("test/first-prompts", prompt_version=1)
