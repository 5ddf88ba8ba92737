"""The environment: a state is described in words, and a reply names an action."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, Any, cast

import gymnasium as gym
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map
from numpy.random import default_rng
from pydantic import Field

from mtrl.config.base import Commas, Function, import_callable
from mtrl.envs.command_env import CommandEnv, as_command, refused
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.discrete.optimum import Optimum, Table
from mtrl.envs.discrete.wording import WORDINGS, Wording
from mtrl.errors import SetupError, UsageError, warn_once
from mtrl.rewards.moves import Move
from mtrl.types import Action, Step, Task

_ENOUGH_OPENINGS = 20
_HIDDEN_SEEDS_FOR_EACH = 10
_TRIAL_EPISODES, _TRIAL_TURNS = 10, 200


class GymnasiumOptions(GeneratedOptions):
    env_id: str = "Taxi-v4"
    """What gym.make takes. Write package.module:Name-v0 to import that module first."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its arguments, as in --options.env_kwargs.is_slippery false."""
    describe: Function | None = None
    """A function from an observation to text. Taxi, FrozenLake and CliffWalking need none."""
    actions: Annotated[tuple[str, ...], Commas] = ()
    """A name for each action, in order. Without names, the policy replies with numbers."""
    instructions: str | None = None
    """The rules, for the system prompt."""
    seeds: int = Field(2000, ge=2, le=100_000)
    """The seeds that are tried as tasks. Those that start in the same way count as one."""
    map_size: int = Field(4, ge=2, le=16)
    """The side of FrozenLake's generated maps."""
    idle_reward: float | None = Field(None, le=0)
    """For a turn that names no action, or is left unused. It is needed if a move can cost."""
    success_at: float | None = None
    """The return that is a success. It is needed unless only reaching a goal pays."""
    max_turns: int = Field(30, ge=1, le=10_000)
    """The turns in an episode. It takes the place of Gymnasium's own time limit."""


class World:
    """The Gymnasium environment of one copy, with its words."""

    def __init__(self, options: GymnasiumOptions):
        self._options = options
        self.env = self._make()
        core, space = self.env.unwrapped, self.env.action_space
        if not isinstance(space, gym.spaces.Discrete):
            raise UsageError(f"{options.env_id} must have discrete actions, and not {space}")
        self.wording = WORDINGS.get(f"{type(core).__module__}:{type(core).__name__}", Wording())
        if not (options.describe or self.wording.describe):
            raise UsageError(
                f"{options.env_id} needs the option describe: a function from an observation to "
                "text, or its path as package.module:name"
            )
        self._describe = options.describe and import_callable(options.describe)
        numbers = range(space.start, space.start + space.n)
        names = options.actions or self.wording.actions or [str(number) for number in numbers]
        self.actions = dict(zip(map(as_command, names), numbers, strict=False))
        if not len(names) == len(self.actions) == space.n or "" in self.actions:
            raise UsageError(f"actions: {options.env_id} needs {space.n} different names")
        has_a_map = {"desc", "map_name"} & options.env_kwargs.keys()
        self._generates_maps = isinstance(core, FrozenLakeEnv) and not has_a_map
        if "map_size" in options.model_fields_set and not self._generates_maps:
            warn_once("Note: map_size has no effect, because no FrozenLake map is generated.")
        self._map_seed: int | None = None
        self._rewards_on_the_way: set[float] = set()

    def reset(self, seed: int) -> str:
        """It returns the first observation, in words."""
        options = self._options
        if self._generates_maps and seed != self._map_seed:
            keeps_8x8 = "8x8" in options.env_id and "map_size" not in options.model_fields_set
            size = 8 if keeps_8x8 else options.map_size
            self.env.close()
            self.env, self._map_seed = self._make(desc=generate_random_map(size, seed=seed)), seed
            vars(self).pop("optimum", None)
        self.state = self.env.reset(seed=seed)[0]
        return self.wording.layout(self.env.unwrapped) + self.described()

    def step(self, number: int) -> tuple[float, bool, bool, dict[str, Any]]:
        """It refuses to go on without `idle_reward` or `success_at`, if a default would mislead."""
        options = self._options
        self.state, given, terminated, truncated, info = self.env.step(number)
        reward, is_known = float(given), self.wording.describe is not None
        if reward < 0 and options.idle_reward is None and not is_known:
            raise UsageError(
                f"{options.env_id} gave a reward of {reward:g}, so doing nothing could beat "
                "playing. Give the option idle_reward, for a turn that names no action"
            )
        self._rewards_on_the_way |= set() if terminated else {reward}
        pays_on_the_way = max(self._rewards_on_the_way, default=0) > 0
        ends_like_any_move = terminated and reward in self._rewards_on_the_way - {0}
        has_a_rule = is_known or options.success_at is not None or "is_success" in info
        if (terminated or truncated) and (pays_on_the_way or ends_like_any_move) and not has_a_rule:
            raise UsageError(
                f"the rewards of {options.env_id} do not show which ending is a success. Give "
                "the option success_at, the return that counts as one"
            )
        return reward, terminated, truncated, info

    def try_out(self) -> None:
        """A few random episodes, so that a missing option is asked for before a model loads."""
        rng = random.Random(0)
        for seed in range(0 if self.wording.describe else _TRIAL_EPISODES):
            self.reset(seed)
            for _ in range(_TRIAL_TURNS):
                if any(self.step(rng.choice(list(self.actions.values())))[1:3]):
                    break

    def described(self) -> str:
        if self._describe:
            return str(self._describe(self.state))
        assert self.wording.describe
        return self.wording.describe(self.env.unwrapped, self.state)

    def action_in(self, command: str) -> int | None:
        """A reply may say more, as long as it names only one action."""
        if command in self.actions:
            return self.actions[command]
        whole_words = {name: rf"(?<![\w-]){re.escape(name)}(?![\w-])" for name in self.actions}
        named = [name for name, pattern in whole_words.items() if re.search(pattern, command)]
        return self.actions[named[0]] if len(named) == 1 else None

    @cached_property
    def optimum(self) -> Optimum | None:
        """None unless a table of transitions describes all that the environment does."""
        core = self.env.unwrapped
        is_wrapped = bool(self.env.spec and self.env.spec.additional_wrappers)
        spaces, table = (core.observation_space, core.action_space), getattr(core, "P", None)
        from_zero = all(isinstance(s, gym.spaces.Discrete) and not s.start for s in spaces)
        is_whole = not (is_wrapped or getattr(core, "fickle_passenger", False))
        has_one = isinstance(table, dict) and from_zero and is_whole
        return Optimum(cast(Table, table), self._options.max_turns) if has_one else None

    def close(self) -> None:
        self.env.close()

    def _make(self, **more: Any) -> gym.Env[Any, Any]:
        options = self._options
        try:
            usual: dict[str, Any] = {"max_episode_steps": -1, "disable_env_checker": True}
            return gym.make(options.env_id, **usual | options.env_kwargs | more)
        except (gym.error.Error, ImportError, TypeError, ValueError) as error:
            raise SetupError(f"env_id: cannot make {options.env_id}: {error}") from error


class Discrete(CommandEnv):
    Options = GymnasiumOptions
    options: GymnasiumOptions

    def load_tasks(self) -> Sequence[Task]:
        world = self._world = World(self.options)
        if world.optimum and not world.optimum.is_deterministic:
            self.options = self.options.model_copy(update={"chance_decides": True})
        if not world.optimum and self.options.weights.get("true_advantage"):
            raise UsageError(f"true_advantage: {self.options.env_id} has no table of transitions")
        text = self.options.model_dump_json(exclude={"split"}, fallback=_identity)
        tasks, self._seeds = _tasks_of(_Key(self.options, text))
        if self.options.split == "test" and not self._seeds:
            warn_once(
                f"Warning: {self.options.env_id} has too few different starts to hold any out, so "
                "its test tasks differ from the training tasks only by their seeds."
            )
        return tasks

    def on_reset(self) -> None:
        world, self._won, self._has_ended = self._world, False, False
        task = self.transcript.task
        seeds = self._seeds.get(task.question) or [int(task.id)]
        self._scene = world.reset(seeds[self.np_random.integers(len(seeds)) if seeds[1:] else 0])
        self._start = world.state
        # The task's seed fixes the start. What chance does next must differ between its episodes.
        world.env.unwrapped.np_random = default_rng(self.np_random.integers(2**63))

    def opening(self) -> tuple[str, str]:
        world = self._world
        rules = self.options.instructions or world.wording.rules(world.env.unwrapped)
        return f"{rules}\nReply with one action: {', '.join(world.actions)}.", self._scene

    def on_command(self, command: str, action: Action) -> Step:
        world, left = self._world, self._turns_left
        optimum, number = world.optimum, world.action_in(command)
        if number is None:
            reason = f"Name one action. {world.described()}"
            delay = optimum.value(world.state, left - 1) if optimum else 0.0
            lost = self._idle_reward + delay - optimum.value(world.state, left) if optimum else None
            return Move(refused(action, reason), reward=self._idle_reward, advantage=lost)
        lost = float(optimum.advantages(world.state, left)[number]) if optimum else None
        reward, terminated, truncated, info = world.step(number)
        if terminated or truncated:
            ends_well = terminated and (reward > 0 or world.wording.any_ending_wins)
            self._won, self._has_ended = bool(info.get("is_success", ends_well)), True
        if not terminated:
            self._is_truncated = truncated
            return Move(action, reply=world.described(), reward=reward, advantage=lost)
        self.end_episode(command)
        return Move(action, reward=reward, advantage=lost)

    def own_score(self) -> float:
        """Where moves cost, breaking off by a token limit must not be a way to save them."""
        return 0.0 if self._has_ended else self._idle_reward * self._turns_left

    def solved(self) -> bool:
        """Running out of turns can also reach a negative `success_at`, and is no success."""
        if (enough := self.options.success_at) is None:
            return self._won
        return self._return >= enough and (enough > 0 or self.transcript.answer is not None)

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics() | {"return": self._return}
        if optimum := self._world.optimum:
            metrics["optimal_return"] = optimum.value(self._start, self.options.max_turns)
        return metrics

    def demonstrate(self) -> str:
        world = self._world
        if world.optimum is None:
            return super().demonstrate()
        best = world.optimum.best_action(world.state, self._turns_left)
        return self.with_thought("The best move.", list(world.actions)[best])

    def close(self) -> None:
        super().close()
        self._world.close()

    @property
    def _turns_left(self) -> int:
        return self.options.max_turns - len(self.transcript.steps)

    @property
    def _idle_reward(self) -> float:
        given = self.options.idle_reward
        return self._world.wording.idle_reward if given is None else given

    @property
    def _return(self) -> float:
        return sum(step.reward for step in self.transcript.steps) + self.own_score()


@dataclass(frozen=True)
class _Key:
    """Options may hold a dict and so have no hash. Their JSON text stands in for them."""

    options: GymnasiumOptions = field(compare=False)
    text: str


def _identity(value: object) -> str:
    return f"{value!r} {id(value)}"


@lru_cache(maxsize=8)  # a batch makes many copies of one environment
def _tasks_of(key: _Key) -> tuple[list[Task], dict[str, list[int]]]:
    """Tasks are split by their openings, so a held-out one starts where no training task does.

    Each opening comes with the seeds that show it, which differ in what they hide. With only a
    few openings, as in CliffWalking, the seed is all that tells tasks apart.
    """
    options, seeds = key.options, defaultdict[str, list[int]](list)
    with closing(World(options)) as world:
        world.try_out()
        for seed in range(options.seeds):
            seeds[world.reset(seed)].append(seed)
        if len(seeds) < _ENOUGH_OPENINGS:
            numbered = [Task(str(n), f"{options.env_id}, seed {n}") for n in range(options.seeds)]
            return numbered, {}
        tasks = [Task(str(first), opening) for opening, (first, *_) in seeds.items()]
        if world.optimum:  # the observation is the whole state, so one seed is enough
            return tasks, {task.question: [int(task.id)] for task in tasks}
        if len(seeds) < options.seeds:
            for seed in range(options.seeds, _HIDDEN_SEEDS_FOR_EACH * options.seeds):
                seeds[world.reset(seed)].append(seed)
    return tasks, seeds
