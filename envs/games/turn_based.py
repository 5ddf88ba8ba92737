"""A game behind PettingZoo's turn-based API."""

from typing import Any, cast

import gymnasium as gym
from pettingzoo import AECEnv

from mtrl.envs.factories import Factory
from mtrl.envs.games.game import Game, roles_in
from mtrl.errors import UsageError
from mtrl.types import Message


class _Observation(list[Message]):
    dtype = None  # PettingZoo compares it with the space's


class TurnBased(AECEnv):  # type: ignore[misc]
    """`infos[agent]` holds its `tools`, its last `rewards` by part, and at the end `success`."""

    def __init__(self, name: str, **options: Any):
        entry_point = gym.spec(name).entry_point
        if not roles_in(entry_point.make if isinstance(entry_point, Factory) else str(entry_point)):
            raise UsageError(f"{name} has only one role")
        self._game = cast(Game, gym.make(name, **{"partners": {}, **options}).unwrapped)
        self.metadata = {"name": name, "render_modes": ["ansi"], "is_parallelizable": False}
        self.render_mode, self.possible_agents = self._game.render_mode, list(self._game.players)

    def observation_space(self, agent: str) -> Any:
        return self._game.observation_space

    def action_space(self, agent: str) -> Any:
        return self._game.action_space

    def observe(self, agent: str) -> list[Message]:
        return _Observation(self._game.chat_of(agent))

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """PettingZoo asks that options which are not known be passed over."""
        known = {key: value for key, value in (options or {}).items() if key == "task"}
        self.agent_selection = self._game.reset(seed=seed, options=known)[1]["role"]
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {"tools": self._game.tool_schemas(agent)} for agent in self.agents}

    def step(self, action: str | Message | None) -> None:
        actor = self.agent_selection
        if self.terminations[actor] or self.truncations[actor]:
            self._was_dead_step(action)
            return
        _, _, terminated, truncated, info = self._game.step(action or "")
        ending = {key: info[key] for key in ("success", "metrics") if key in info}
        for agent in self.agents:
            parts = info["rewards"] if agent == actor else info.get("outcomes", {}).get(agent, {})
            self.rewards[agent] = sum(parts.values())
            self.terminations[agent], self.truncations[agent] = terminated, truncated
            self.infos[agent] = self.infos[agent] | ending | ({"rewards": parts} if parts else {})
        self._cumulative_rewards[actor] = 0.0
        self._accumulate_rewards()
        self.agent_selection = info["role"]

    def render(self) -> Any:
        return self._game.render()

    def close(self) -> None:
        self._game.close()
