"""How well each credit rule tracks the true advantage: python -m benchmarks.credit_study

Every rule is the trainer's own code, given the same number of sampled tokens for a task. PPO's
critic is `tiny`, and is first trained on other tasks.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.credit_study.world import TARGETS, KnownPolicy, State, Truth
from benchmarks.scripted_inference import OneSampler, WholeTurns
from mtrl.config.commands import TINY, TrainConfig, with_defaults
from mtrl.evaluation.stats import bootstrap_interval
from mtrl.models.sources import load_policy
from mtrl.rollouts.collector import play
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.trainers.catalog import trainer_class
from mtrl.trainers.credit.branches import weigh_turns
from mtrl.trainers.credit.groups import scored_groups
from mtrl.types import Episode, Turn

ENV, GROUP_SIZE, CRITIC_TASKS_PER_STEP = "mtrl/search-qa", 8, 6
TURNS = 4
RULES: dict[str, dict[str, Any]] = {
    "grpo": {"trainer": "grpo"},
    "grpo-merged": {"trainer": "grpo-merged"},
    "mt-grpo": {"trainer": "mt-grpo"},
    "mt-grpo, scaled": {"trainer": "mt-grpo", "scale_rewards": True},
    "mt-grpo, branching": {"trainer": "mt-grpo", "branching": True},
    "mt-grpo-paper": {"trainer": "mt-grpo-paper"},
    "gigpo": {"trainer": "gigpo"},
    # The policy is scripted by the turn, so the turn is the step.
    "ppo": {"trainer": "ppo", "gae": "turn"},
    "mt-ppo": {"trainer": "mt-ppo", "gae": "turn"},
}

Group = list[Episode]
Gradient = dict[tuple[State, str], float]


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
            trainer.give_credit(self._play(tasks, GROUP_SIZE, 1 + step))
        size = self._affordable_branches() if config.branching else GROUP_SIZE
        groups = self._play(self._tasks, size, 0, config.branching)
        for group in groups if config.branching else ():
            weigh_turns(group, size)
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
        return figures | {"by_turn": gradient_by_turn(pairs)}

    def _affordable_branches(self) -> int:
        tasks, size = self._tasks[: len(self._truths)], GROUP_SIZE
        budget = _tokens(self._play(tasks, GROUP_SIZE, 0))
        while _tokens(self._play(tasks, size + 1, 0, branching=True)) <= budget:
            size += 1
        return size

    def _play(
        self, tasks: Sequence[int], size: int, seed: int, branching: bool = False
    ) -> list[Group]:
        requests = requests_for(tasks, size, [seed], Limits(99), branching=branching)
        return scored_groups(play(requests, self._envs, self._inference))


def credited(group: Group) -> list[tuple[State, Turn, float]]:
    """Each sampled turn, between its state and its advantage."""
    return [
        (tuple(earlier.text for earlier in episode.turns[:k]), turn, turn.advantage)
        for episode in group
        for k, turn in enumerate(episode.turns)
        if turn.advantage is not None
    ]


def correlation(pairs: Sequence[tuple[Group, Truth]], target: int) -> float:
    both = [
        (given, truth.advantages[state][turn.text][target])
        for group, truth in pairs
        for state, turn, given in credited(group)
    ]
    return float(np.corrcoef(np.transpose(both))[0, 1])


def gradients(group: Group, truth: Truth, target: int) -> tuple[Gradient, Gradient]:
    """The group's policy gradient and the exact one, for a table of logits."""
    estimate: Gradient = defaultdict(float)
    for state, turn, advantage in credited(group):
        for action, chance in truth.policy[state].items():
            estimate[state, action] += turn.weight * advantage * ((action == turn.text) - chance)
    exact = {
        (state, action): truth.reach[state] * chance * truth.advantages[state][action][target]
        for state, policy in truth.policy.items()
        for action, chance in policy.items()
    }
    return estimate, exact


def gradient_by_turn(pairs: Sequence[tuple[Group, Truth]]) -> list[float]:
    """The mean gradient of each turn along the true one, over the first turn's. 1 is no bias."""
    along, length = np.zeros(TURNS), np.zeros(TURNS)
    for estimate, exact in (gradients(*pair, target=0) for pair in pairs):
        for (state, action), value in exact.items():
            along[len(state)] += estimate.get((state, action), 0.0) * value
            length[len(state)] += value**2
    return [float(ratio) for ratio in along / length / (along[0] / length[0])]


def gradient_cosine(group: Group, truth: Truth, target: int) -> float:
    estimate, exact = gradients(group, truth, target)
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
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    arguments = parser.parse_args()
    study = Study(arguments.tasks, arguments.draws, arguments.critic_steps)
    titles = (f"{name}: correlation | {name}: gradient cosine" for name in TARGETS)
    print("rule | episodes | tokens", *titles, "gradient by turn", sep=" | ")
    for rule in arguments.rules:
        figures = study.measure(RULES[rule])
        cells = ("{:.2f} | {:.2f} [{:.2f}, {:.2f}]".format(*figures[name]) for name in TARGETS)
        sizes = figures["episodes"], f"{figures['tokens']:.0f}"
        by_turn = ", ".join(f"{ratio:.2f}" for ratio in figures["by_turn"])
        print(rule, *sizes, *cells, by_turn, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
