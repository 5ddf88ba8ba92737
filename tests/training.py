"""Small trainers and batches, for tests of single updates."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import torch

from mtrl.config import TrainConfig
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.folder import RunFolder
from mtrl.trainers.catalog import trainer_class
from mtrl.types import Episode, Row, Turn


def weights_of(policy):
    return torch.cat([weights.detach().flatten() for weights in policy.trainable.values()])


def logprobs_of(policy, ids):
    return next(policy.engine.score([Row([5, 6, *ids], list(range(2, 2 + len(ids))))], 1, 100))[
        1
    ].tolist()


def episode_of(policy, ids, outcome, group=0, **fields):
    turn = Turn([5, 6], ids, logprobs_of(policy, ids))
    return Episode("task", group, turns=[turn], outcome={"o": outcome}, **fields)


def trainer_for(policy, env=None, **keys):
    rollouts = env and Rollouts(partial(gym.make, env), 64)
    config = TrainConfig(**{"updates_per_step": 1, **keys})
    return trainer_class(config.trainer)(config, policy, rollouts, None)


def gradient_of(trainer, episodes):
    """What the optimiser is handed in the first update."""
    seen = []

    def record(*_):
        seen.append(torch.cat([p.grad.flatten() for p in trainer.policy.trainable.values()]))

    trainer.learner.optimizer.register_step_pre_hook(record)
    trainer.learn(episodes)
    return seen[0]


def log_of(run, name, phase=None):
    records = (record for _, record in RunFolder(Path(run)).read_log(name))
    return [record for record in records if phase in (None, record["phase"])]


def by_parity(group):
    """A credit rule that gives even a random model something to learn."""
    return [[(-1) ** turn.ids[0] for turn in episode.turns] for episode in group]


def first_only(group):
    return [[float(episode is group[0])] * len(episode.turns) for episode in group]


def no_credit(group):
    return [[0.0] * len(episode.turns) for episode in group]
