"""Refilling the batch, and tools that run while the model samples."""

import asyncio
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from scripted import answer, roll_out
from tiny_models import load, make_tokenizer

from mtrl import EnvFailure
from mtrl.chat.actions import call_text
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.envs import ChatEnv, Task
from mtrl.models.engine import Context
from mtrl.models.local_sampler import LocalSampler
from mtrl.models.tree import node_pool
from mtrl.rollouts.limits import Limits
from mtrl.sampling.scheduler import Pending, run_together

TOKENIZER = make_tokenizer()
CHAT = TagRenderer(TOKENIZER, None, 200)
RUBRIC = {"right": {"score": "mtrl.rewards.answers:answer_is_exact", "per": "outcome"}}


class Errands(ChatEnv):
    """`errand` is what its tool does, given the task's number."""

    def __init__(self, errand, slow_tools=True):
        super().__init__(RUBRIC)
        self._errand, self.slow_tools = errand, slow_tools

    def load_tasks(self):
        return [Task(str(n), f"Errand {n}.", ("done",)) for n in range(8)]

    def tools(self):
        def go() -> str:
            self._errand(int(self.transcript.task.id))
            return "ok"

        return [go]


class Talker(LocalSampler):
    """One token a draw: task n dawdles for 10 n tokens, calls the tool, and then answers."""

    def __init__(self, repeatable, on_draw=lambda tasks: None):
        super().__init__(decoder=None)
        self.repeatable, self._on_draw, self._left, self.batches = repeatable, on_draw, {}, []

    def draw(self, contexts):
        for context in contexts:
            if context not in self._left:
                task = int(TOKENIZER.decode(context.ids).partition("Errand ")[2][0])
                turns = ["~" * 10 * task + call_text("go", {}), answer("done")]
                self._left[context] = task, TOKENIZER.encode("<|im_end|>".join([*turns, ""]))
        self.batches.append([self._left[context][0] for context in contexts])
        self._on_draw(self.batches[-1])
        return [[(self._left[context][1].pop(0), -1.0)] for context in contexts]


def play(sampler, tasks, errand=lambda task: None, parallel=8, **options):
    make = partial(Errands, errand, **options)
    return roll_out(make, sampler, CHAT, Limits(500), tasks, 1, parallel)


def test_an_ended_episodes_place_is_taken_at_once():
    sampler = Talker(True)
    episodes = play(sampler, [0, 7, 1], parallel=2, slow_tools=False)
    assert [(episode.task_id, episode.success) for episode in episodes] == [
        (n, True) for n in "071"
    ]
    assert list(dict.fromkeys(tuple(sorted(b)) for b in sampler.batches)) == [(0, 7), (1, 7), (7,)]


@pytest.mark.parametrize("repeatable", [True, False])
def test_slow_tools_run_together(repeatable):
    together = threading.Barrier(4, timeout=20)
    episodes = play(Talker(repeatable), [2] * 4, lambda _: together.wait())
    assert [episode.messages[3]["content"] for episode in episodes] == ["ok"] * 4


@pytest.mark.parametrize(("repeatable", "draws"), [(True, 4), (False, 60)])
def test_the_model_samples_while_a_tool_runs(repeatable, draws):
    """The tool of task 0 returns only after that many draws without it."""
    enough = threading.Event()
    waited = []
    sampler = Talker(repeatable, lambda _: sampler.batches.count([7]) >= draws and enough.set())
    episodes = play(sampler, [0, 7], lambda task: task or waited.append(enough.wait(20)))
    assert (waited, [episode.success for episode in episodes]) == ([True], [True, True])


def test_a_repeatable_run_does_not_depend_on_how_long_its_tools_take():
    def batches(errand):
        play(sampler := Talker(True), [0, 1, 2, 3, 1], errand, parallel=3)
        return sampler.batches

    assert batches(lambda task: time.sleep(0.05 * (task % 2))) == batches(lambda task: None)


def test_a_failure_in_a_thread_fails_its_episode_alone():
    def errand(task):
        if task == 1:
            raise EnvFailure("down")

    assert [e.failure for e in play(Talker(False), [0, 1, 2], errand)] == [None, "down", None]


def test_the_cache_forgets_ended_episodes_and_keeps_the_rest_right(tiny, monkeypatch):
    monkeypatch.setattr(node_pool, "_LEAST_CAPACITY", 1)
    tree, flat = load(tiny).engine.decoder(), load(tiny, prefix_tree=False).engine.decoder()
    rng, contexts = np.random.default_rng(0), []
    for _ in range(60):
        contexts.append(Context([5, 6, 7, *rng.integers(3, 6, 20).tolist()], None))
        if len(contexts) > 4:
            contexts.pop(rng.integers(4)).in_use = False
        present = [context for context in contexts if rng.random() < 0.8] or contexts
        guesses = [rng.integers(3, 6, 2).tolist() for _ in present]
        with torch.no_grad():
            logits, rows = tree.next_logits(present, guesses)
            expected, _ = flat.next_logits(present, guesses)
        torch.testing.assert_close(logits[[own[0] for own in rows]], expected, atol=1e-5, rtol=0)
        for context in present:
            context.ids += rng.integers(3, 6, rng.integers(1, 3)).tolist()
    assert tree.cache.capacity < 400  # of the 1,600 nodes that have passed through


@pytest.mark.parametrize("slow_tools", [False, True])
def test_it_runs_inside_an_event_loop_and_lets_a_tool_start_its_own(slow_tools):
    async def as_a_notebook_does():
        return play(Talker(True), [0], slow_tools=slow_tools)

    with_a_loop = play(
        Talker(True), [0], lambda _: asyncio.run(asyncio.sleep(0)), 1, slow_tools=slow_tools
    )
    for [episode] in (with_a_loop, asyncio.run(as_a_notebook_does())):
        assert episode.messages[3]["content"] == "ok"


def test_a_crowd_of_calls_that_return_together_does_not_hold_up_sampling():
    calls, waiting, batches = [Pending(outside="environment") for _ in range(100)], [], []

    def step():
        batches.append(len(waiting))
        while waiting:
            waiting.pop().future.set_result(None)
        return False

    async def episode(call):
        await call
        waiting.append(turn := Pending(decoded=step))
        await turn

    async def return_them_all():
        for call in calls:
            call.future.set_result(None)

    run_together([*map(episode, calls), return_them_all()])
    assert batches == [32, 32, 32, 4]
