"""Environments: chats in which an agent calls tools and then answers."""

from mtrl.envs.chat_env import ChatEnv, ChatOptions
from mtrl.types import Task

__all__ = ["ChatEnv", "ChatOptions", "Task"]
