"""Environments: chats in which an agent calls tools and then answers."""

from mtrl.envs.chat_env import ChatEnv, ChatOptions
from mtrl.envs.context import FoldResults, KeepLastTurns, Summarise
from mtrl.types import Task

__all__ = ["ChatEnv", "ChatOptions", "FoldResults", "KeepLastTurns", "Summarise", "Task"]
