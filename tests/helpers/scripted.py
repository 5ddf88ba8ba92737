"""Episodes played from a script, with no model."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from tiny_models import make_tokenizer

from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl import registry
from mtrl.chat.actions import answer_text, call_text
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.rollouts import collector
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.pool import EnvPool
from mtrl.trainers.credit.returns import look_ahead
from mtrl.types import Episode, Turn

answer = answer_text
HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"]).returncode != 0,
    reason="the local sandbox needs Linux's user namespaces",
)


TOKENIZER = make_tokenizer()


START, END = TOKENIZER.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])


CHAT = TagRenderer(TOKENIZER, END, 200)


def ids(text):
    return TOKENIZER.encode(text)


def said(text):
    return [*ids(text), END]


def search(query):
    return call_text("search", {"query": query})


def play(actions, task=0, name="mtrl/search-qa", **options):
    """The `info` of each step."""
    with gym.make(name, disable_env_checker=True, **options) as env:
        env.reset(options={"task": task})
        return [env.step(action)[-1] for action in actions]


def total(infos, part=None):
    return sum(v for info in infos for k, v in info["rewards"].items() if part in (None, k))


def scored(turn_rewards, outcome, group=0, **fields):
    """An episode whose turns but the last got a reply."""
    turns = [Turn([1], [2], [0.0], rewards={"t": r}, got_reply=True) for r in turn_rewards]
    turns[-1].got_reply = False
    return Episode("task", group, turns=turns, outcome={"o": outcome}, **fields)


def look_ahead_alone(group, options):
    return look_ahead([group], options)[0]


class ScriptedSampler(WholeTurns):
    """Gives one scripted turn for each request, and keeps the contexts that it was asked about."""

    def __init__(self, turns):
        super().__init__(self._next_turn)
        self.turns, self.contexts = list(turns), []

    def _next_turn(self, requests):
        [(context, _)] = requests
        self.contexts.append(list(context))
        return [[(token, -1.0) for token in self.turns.pop(0)]]


def roll_out(
    make_env, sampler, renderer, limits, tasks=(0,), group_size=1, parallel=1, step=None, **fields
):
    inference = OneSampler(renderer, sampler, getattr(sampler, "repeatable", True))
    with closing(EnvPool(make_env, parallel)) as envs:
        requests = requests_for(tasks, group_size, [0], limits, **fields)
        episodes = collector.play(requests, envs, inference, step)
    return collector.unless_all_failed(episodes)


def like_search_qa(folder, name, **changes):
    """Register a bundle that differs from it in those keys."""
    bundle = registry.BUNDLES["mtrl/search-qa"].model_dump(exclude_none=True) | changes
    (folder / "own.yaml").write_text(yaml.safe_dump({"version": 1, "bundles": {name: bundle}}))
    registry.register(folder / "own.yaml")
    return name
