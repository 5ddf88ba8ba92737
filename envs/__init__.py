"""Environments: chats in which an agent calls tools and then answers."""

from typing import TYPE_CHECKING, Any

from mtrl.envs.agent.exchange import AgentSession
from mtrl.envs.context import FoldResults, KeepLastTurns, Summarise
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.partners import SimulatedUser
from mtrl.envs.tools.functions import Tool, ToolError
from mtrl.types import Task

if TYPE_CHECKING:
    from mtrl.envs.games.turn_based import TurnBased

__all__ = [
    "AgentSession",
    "ChatEnv",
    "ChatOptions",
    "FoldResults",
    "KeepLastTurns",
    "SimulatedUser",
    "Summarise",
    "Task",
    "Tool",
    "ToolError",
    "TurnBased",
]


def __getattr__(name: str) -> Any:
    if name == "TurnBased":  # only games need PettingZoo
        from mtrl.envs.games.turn_based import TurnBased

        return TurnBased
    raise AttributeError(f"module 'mtrl.envs' has no attribute {name!r}")
