"""The expert corrects a failed episode in the states that followed its first mistake."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import CHAT, ScriptedSampler, said

from benchmarks.scripted_inference import OneSampler
from mtrl.envs import Task
from mtrl.envs.command_env import CommandEnv, refused
from mtrl.rollouts.groups import RolloutWorker, requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.runtime.launcher import ALONE
from mtrl.types import Step, context_ids

CODE = "abcd"


class Lock(CommandEnv):
    """It opens to the letters of the code, in order. Another letter does nothing, and ? is none."""

    def load_tasks(self):
        return [Task("0", "Open it.")]

    def on_reset(self):
        self.entered = 0

    def opening(self):
        return "Say a letter.", "It is shut."

    def on_command(self, command, action):
        if not command.isalpha():
            return Step(refused(action, "That is no letter."))
        self.entered += command == CODE[self.entered]
        if self.solved():
            self.end_episode(command)
            return Step(action)
        return Step(action, reply=f"{self.entered} done")

    def solved(self):
        return self.entered == len(CODE)

    def demonstrate(self):
        return CODE[self.entered]


class FollowsAScript(Lock):
    def solved(self):
        return self.was_told

    def on_command(self, command, action):
        self.was_told = command == CODE[-1]
        return super().on_command(command, action)

    def on_reset(self):
        self.entered, self.was_told = 0, False

    def demonstrate(self):
        return CODE[min(len(self.transcript.steps), len(CODE) - 1)]


class KnowsOnlyItsOwnPath(Lock):
    def demonstrate(self):
        assert self.entered == len(self.transcript.steps)
        return super().demonstrate()


def lesson_from(*episodes, env=Lock, max_turns=8, corrects=True):
    """What is imitated for a group: each trained letter, after the letters of its context."""
    sampler = ScriptedSampler(said(letter) for episode in episodes for letter in episode)
    [request] = requests_for([0], len(episodes), [0], Limits(16), imitates=True, corrects=corrects)
    with (
        closing(EnvPool(lambda: env(max_turns=max_turns), 1)) as envs,
        closing(RolloutWorker(envs, OneSampler(CHAT, sampler, True), ALONE)) as worker,
    ):
        worker.submit(request)
        [result] = worker.advance(0)
    turns = result.demonstration or result.episodes[0].demonstration or []
    return [
        (letters_in(context_ids(turns[:k], turn)), CHAT.decode(turn.ids[:-1]))
        for k, turn in enumerate(turns)
        if not turn.copied
    ]


def letters_in(context):
    return "".join(part[:1] for part in CHAT.decode(context).split("assistant\n")[1:])


PLAIN = [("", "a"), ("a", "b"), ("ab", "c"), ("abc", "d")]
AFTER_AXY = [*PLAIN[:2], ("ax", "b"), ("axy", "b"), ("axyb", "c"), ("axybc", "d")]


@pytest.mark.parametrize("others", [[], ["axyzzzzz"], [CODE]])
def test_the_expert_answers_each_state_after_the_mistake_and_then_finishes(others):
    assert lesson_from("axyzzzzz", *others) == AFTER_AXY


def test_each_different_mistake_is_corrected_and_their_shared_beginning_is_taught_once():
    after_abq = [("abq", "c"), ("abqq", "c"), ("abqqc", "d")]
    assert lesson_from("axyzzzzz", "abqqqqqq") == [*PLAIN[:3], *AFTER_AXY[2:], *after_abq]


def test_the_expert_takes_over_while_it_can_still_finish():
    expected = [*PLAIN[:2], ("ax", "b"), ("axb", "c"), ("axbc", "d")]
    assert lesson_from("axyzz", max_turns=5) == expected


def test_a_solved_group_is_taught_nothing_though_it_made_mistakes():
    assert lesson_from("axbcd", CODE) == []


@pytest.mark.parametrize(
    "keys", [{"env": FollowsAScript}, {"env": KnowsOnlyItsOwnPath}, {"corrects": False}]
)
def test_without_a_true_recovery_only_a_failed_group_gets_the_demonstration(keys):
    assert lesson_from("xyzzzzzz", **keys) == PLAIN
    assert lesson_from("xyzzzzzz", CODE, **keys) == []


@given(st.text("abcx?", min_size=8, max_size=8))
def test_whatever_the_model_did_every_imitated_turn_is_right_in_its_context(episode):
    lesson = lesson_from(episode)
    assert lesson[0] == PLAIN[0] and lesson[-1][1] == CODE[-1]
    for context, letter in lesson:
        entered = 0
        for typed in context:
            entered += typed == CODE[entered]
        assert letter == CODE[entered]
