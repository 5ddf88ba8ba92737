"""Small trainers and batches, for tests of single updates."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import torch

from mtrl.config.commands import TrainConfig
from mtrl.models.inference import LocalInference
from mtrl.rollouts.collector import Collector
from mtrl.rollouts.demonstrations import Demonstrations
from mtrl.rollouts.pool import EnvPool
from mtrl.rows import Row
from mtrl.runs.folder import RunFolder
from mtrl.runs.launch import resolve_config
from mtrl.trainers.catalog import config_class, trainer_class
from mtrl.trainers.credit.groups import scored_groups
from mtrl.training.health import step_metrics
from mtrl.training.trainer import RLTrainer
from mtrl.types import Episode, Turn


def weights_of(policy):
    return torch.cat([weights.detach().flatten() for weights in policy.trainable.values()])


def logprobs_of(policy, ids):
    return next(policy.engine.score([Row([5, 6, *ids], list(range(2, 2 + len(ids))))], 1, 100))[
        1
    ].tolist()


def episode_of(policy, ids, outcome, group=0, **fields):
    turn = Turn([5, 6], ids, logprobs_of(policy, ids))
    return Episode("task", group, turns=[turn], outcome={"o": outcome}, **fields)


def algorithm_for(policy, **keys):
    config = TrainConfig(**{"updates_per_step": 1, **keys})
    return trainer_class(config.trainer)(config, policy, max_turns=3)


def trainer_for(policy, env, options=None, **keys):
    config, policies = TrainConfig(**{"updates_per_step": 1, **keys}), {"": policy}
    envs = EnvPool(partial(gym.make, env, **options or {}), config.parallel_episodes)
    collector = Collector(config, envs, LocalInference(policies))
    demos = Demonstrations(envs.wrapped, (), None, 0)
    return RLTrainer(config, trainer_class(config.trainer), policies, collector, demos)


def take_step(trainer, number):
    """Its episodes and metrics."""
    batch = trainer.collect(number)
    by_role = trainer.update(batch, trainer.give_credit(batch))
    metrics = step_metrics(batch.episodes, batch.by_role, by_role)
    return SimpleNamespace(episodes=batch.episodes, metrics=metrics)


def learn(algorithm, episodes, off_policy=False):
    if groups := scored_groups(episodes, algorithm.config.skip_invalid_episodes):
        algorithm.give_credit(groups)
    return algorithm.update(episodes, off_policy)


def settled(env, keys, out, resume):
    return resolve_config(env, keys, out, resume, config_class)


def gradient_of(algorithm, episodes, off_policy=False):
    """What the optimiser is handed in the first update."""
    seen = []

    def record(*_):
        seen.append(torch.cat([p.grad.flatten() for p in algorithm.policy.trainable.values()]))

    algorithm.learner.optimizer.register_step_pre_hook(record)
    learn(algorithm, episodes, off_policy)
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
