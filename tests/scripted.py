"""Episodes played from a script, with no model."""

import shutil
import subprocess
from contextlib import nullcontext

import gymnasium as gym
import pytest
import yaml

from mtrl import registry
from mtrl.actions import answer_text, call_text
from mtrl.types import Episode, Turn

answer = answer_text
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"]).returncode != 0,
    reason="the local sandbox needs Linux's user namespaces",
)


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


class ScriptedSampler:
    """Gives one scripted turn per draw, and keeps the contexts that it was asked about."""

    repeatable = True

    def __init__(self, turns):
        self.turns, self.contexts = list(turns), []

    def draw(self, contexts):
        [context] = contexts
        self.contexts.append(list(context.ids))
        return [[(token, -1.0) for token in self.turns.pop(0)]]

    def open(self):
        return nullcontext(self)


def like_search_qa(folder, name, **changes):
    """Register a bundle that differs from it in those keys."""
    bundle = registry.BUNDLES["mtrl/search-qa"].model_dump(exclude_none=True) | changes
    (folder / "own.yaml").write_text(yaml.safe_dump({"version": 1, "bundles": {name: bundle}}))
    registry.register(folder / "own.yaml")
    return name
