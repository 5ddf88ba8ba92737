"""Requests for groups, and their results, are plain data."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest
from pydantic import TypeAdapter
from tiny_models import load

from mtrl.models.inference import LocalInference
from mtrl.rollouts.groups import GroupRequest, GroupResult, RolloutWorker, requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.runtime.launcher import ALONE

REQUESTS, RESULTS = TypeAdapter(list[GroupRequest]), TypeAdapter(list[GroupResult])


@pytest.fixture
def advance(warmed, coin):
    """Each call has a new worker, as another process would."""
    inference = LocalInference({"": load(f"{warmed}/model")})

    def advance(requests, times=1):
        with (
            closing(EnvPool(partial(gym.make, coin), 8)) as envs,
            closing(RolloutWorker(envs, inference, ALONE)) as worker,
        ):
            for request in requests:
                worker.submit(request)
            return [worker.advance(step=None) for _ in range(times)][-1]

    return advance


def sent(kind, values):
    return kind.validate_json(kind.dump_json(values))


@pytest.mark.parametrize("fields", [{}, {"branching": True}], ids=str)
def test_requests_and_results_survive_json(advance, fields):
    requests = requests_for([3, 1], 4, [7], Limits(32), **fields)
    results = advance(requests)
    assert [(result.group, result.segments_emitted) for result in results] == [(0, None), (1, None)]
    assert all(episode.turns and episode.outcome for r in results for episode in r.episodes)
    assert advance(sent(REQUESTS, requests)) == results == sent(RESULTS, results)


def test_another_worker_resumes_a_group_from_its_result(advance, tmp_path):
    [whole] = requests_for([2], 3, [0], Limits(32, segment=1), journals=tmp_path / "whole")
    request = replace(whole, journals=tmp_path / "cut")
    [paused] = sent(RESULTS, advance([request]))
    assert paused.segments_emitted == [1, 1, 1]
    [resumed] = advance([replace(request, segments_emitted=paused.segments_emitted)])
    [unbroken] = advance([whole], times=2)
    assert [(e.first_turn, e.messages, e.outcome) for e in resumed.episodes] == [
        (1, e.messages, e.outcome) for e in unbroken.episodes
    ]


def test_each_request_has_its_own_temperature(advance):
    greedy, hot = requests_for([0, 0], 6, [0], Limits(8))
    results = advance([replace(greedy, temperature=0), replace(hot, temperature=5)])
    assert [len({tuple(e.turns[0].ids) for e in r.episodes}) for r in results] == [1, 6]
