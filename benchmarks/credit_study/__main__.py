"""How well each credit rule tracks the true advantage: python -m benchmarks.credit_study

Every rule is the trainer's own code, given the same number of sampled tokens for a task. PPO's
critic is `tiny`, and is first trained on other tasks.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.credit_study.world import TARGETS, KnownPolicy, State, Truth
from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl.config import TINY, TrainConfig, with_defaults
from mtrl.models.sources import load_policy
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import Batch
from mtrl.rollouts.limits import Limits
from mtrl.stats import bootstrap_interval
from mtrl.trainers.catalog import trainer_class
from mtrl.types import Episode

ENV, GROUP_SIZE, CRITIC_TASKS_PER_STEP = "mtrl/search-qa", 8, 6
GIGPO = f"{Path(__file__).parents[2] / 'examples' / 'gigpo.py'}:gigpo"
RULES: dict[str, dict[str, Any]] = {
    "grpo": {"trainer": "grpo"},
    "grpo-merged": {"trainer": "grpo-merged"},
    "mt-grpo": {"trainer": "mt-grpo"},
    "mt-grpo+branching": {"trainer": "mt-grpo", "branching": True},
    "gigpo (the example)": {"trainer": GIGPO},
    # The policy is scripted by the turn, so the turn is the step.
    "ppo": {"trainer": "ppo", "gae": "turn"},
    "mt-ppo": {"trainer": "mt-ppo", "gae": "turn"},
}

Group = list[Episode]


class Study:
    def __init__(self, tasks: int, draws: int, critic_steps: int):
        self._keys = with_defaults({}, {"model": TINY, "options": {"hops": 3}})
        config = TrainConfig(**self._keys)
        self._policy = load_policy(ENV, config, lora_rank=0)
        self._envs = pool_of(ENV, config, "train").__enter__()
        sampler = WholeTurns(KnownPolicy(self._policy, self._envs.env.tasks))
        self._inference = OneSampler(self._policy.renderer, sampler)
        self._tasks, self._critic_steps = list(range(tasks)) * draws, critic_steps
        self._truths = [Truth.of(self._envs.env, task) for task in range(tasks)]

    def measure(self, keys: dict[str, Any]) -> dict[str, Any]:
        config = TrainConfig(**self._keys | keys)
        trainer = trainer_class(config.trainer)(config, self._policy)
        step_size, others = (
            CRITIC_TASKS_PER_STEP,
            range(len(self._truths), len(self._envs.env.tasks)),
        )
        for step in range(self._critic_steps if "ppo" in config.trainer else 0):
            tasks = others[step * step_size : (step + 1) * step_size]
            trainer.give_credit(self._play(tasks, GROUP_SIZE, False, seed=1 + step))
        size = self._affordable_branches() if config.branching else GROUP_SIZE
        groups = self._play(self._tasks, size, config.branching, seed=0)
        if "ppo" in config.trainer:  # one batch, so that the critic has not seen these tasks
            trainer.give_credit(groups)
        else:
            for group in groups:
                trainer.give_credit([group])
        pairs = list(zip(groups, (self._truths[task] for task in self._tasks), strict=True))
        figures: dict[str, Any] = {"episodes": size, "tokens": _tokens(groups)}
        for target, name in enumerate(TARGETS):
            cosines = np.array([gradient_cosine(*pair, target) for pair in pairs])
            by_task = cosines.reshape(-1, len(self._truths)).mean(axis=0).tolist()
            figures[name] = correlation(pairs, target), fmean(by_task), *bootstrap_interval(by_task)
        return figures

    def _affordable_branches(self) -> int:
        budget, size = _tokens(self._play(self._tasks, GROUP_SIZE, False, seed=0)), GROUP_SIZE
        while _tokens(self._play(self._tasks, size + 1, True, seed=0)) <= budget:
            size += 1
        return size

    def _play(self, tasks: Sequence[int], size: int, branching: bool, seed: int) -> list[Group]:
        batch = Batch(self._envs, tasks, size, [seed], Limits(99), branching=branching)
        episodes = play(batch, self._inference)
        return [episodes[first : first + size] for first in range(0, len(episodes), size)]


def credited(group: Group) -> list[tuple[State, str, float]]:
    """Each sampled turn's state, action and advantage."""
    return [
        (tuple(earlier.text for earlier in episode.turns[:k]), turn.text, turn.advantage)
        for episode in group
        for k, turn in enumerate(episode.turns)
        if turn.advantage is not None
    ]


def correlation(pairs: Sequence[tuple[Group, Truth]], target: int) -> float:
    both = [
        (given, truth.advantages[state][action][target])
        for group, truth in pairs
        for state, action, given in credited(group)
    ]
    return float(np.corrcoef(np.transpose(both))[0, 1])


def gradient_cosine(group: Group, truth: Truth, target: int) -> float:
    """Between the group's policy gradient and the exact one, for a table of logits."""
    estimate: dict[tuple[State, str], float] = defaultdict(float)
    for state, taken, advantage in credited(group):
        for action, chance in truth.policy[state].items():
            estimate[state, action] += advantage * ((action == taken) - chance)
    exact = {
        (state, action): truth.reach[state] * chance * truth.advantages[state][action][target]
        for state, policy in truth.policy.items()
        for action, chance in policy.items()
    }
    lengths = np.linalg.norm(list(estimate.values())) * np.linalg.norm(list(exact.values()))
    return (
        float(sum(value * exact[key] for key, value in estimate.items()) / lengths)
        if lengths
        else 0.0
    )


def _tokens(groups: Sequence[Group]) -> float:
    return fmean(sum(episode.sampled_tokens for episode in group) for group in groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=60)
    parser.add_argument("--draws", type=int, default=5, help="groups of each task")
    parser.add_argument("--critic-steps", type=int, default=40)
    study = Study(**vars(parser.parse_args()))
    titles = (f"{name}: correlation | {name}: gradient cosine" for name in TARGETS)
    print("rule | episodes | tokens", *titles, sep=" | ")
    for rule, keys in RULES.items():
        figures = study.measure(keys)
        cells = ("{:.2f} | {:.2f} [{:.2f}, {:.2f}]".format(*figures[name]) for name in TARGETS)
        print(rule, figures["episodes"], f"{figures['tokens']:.0f}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
