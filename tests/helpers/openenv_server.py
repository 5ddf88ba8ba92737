"""Environments served by the real openenv, each under its own path. It prints its port."""

import random
import socket
import time
from enum import StrEnum

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from pydantic import BaseModel, Field, field_validator


class Direction(StrEnum):
    LEFT = "left"
    RIGHT = "right"


class Stride(BaseModel):
    direction: Direction
    length: int = Field(1, ge=0, description="In squares.")


class Move(Action):
    """Walk along the line."""

    stride: Stride

    @field_validator("stride")
    @classmethod
    def not_unlucky(cls, stride):
        if stride.length == 13:
            raise ValueError("unlucky")
        return stride


class Place(Observation):
    position: int
    goal: int


class Walk(Environment):
    """Each square to the right pays 0.125, and the goal pays 1 instead."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, goal=None):
        self.position, self.goal = 0, int(goal or random.Random(seed).randint(3, 9))
        return Place(position=0, goal=self.goal, reward=5, metadata={"secret": "xyzzy"})

    def step(self, action):
        if action.stride.length > 20:
            raise ValueError("That is too far.")
        moved = action.stride.length * (1 if action.stride.direction == "right" else -1)
        self.position += moved
        done = self.position == self.goal
        reward = 1 if done else moved / 8
        return Place(position=self.position, goal=self.goal, reward=reward, done=done)


class Say(Action):
    word: str = Field(max_length=20, description="One word.")


class Heard(Observation):
    text: str


class Parrot(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None):
        self.word = f"w{seed}"
        return Heard(text=f"Say {self.word}.")

    def step(self, action):
        if action.word == "sleep":
            time.sleep(1.5)
        return Heard(text="No.", reward=action.word == self.word, done=action.word == self.word)


class Till(MCPEnvironment):
    state = State()

    def __init__(self):
        tools, self.total = FastMCP("till"), 0

        @tools.tool
        def add(name: str, price: int) -> str:
            """Ring up an item."""
            if price < 0:
                raise ValueError("no refunds")
            self.total += price
            return f"{name} makes {self.total}"

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"task": "Ring up 5."})

    async def step_async(self, action):
        seen = await super().step_async(action)
        seen.done = self.total == 5
        seen.reward = -0.5 if getattr(seen, "error", None) else 1 if seen.done else 0.25
        return seen

    def _step_impl(self, action, **_):
        raise NotImplementedError


class OwnCall(CallToolAction):
    pass


def needs_a_key(app):
    async def guarded(scope, receive, send):
        is_known = (b"authorization", b"Bearer sesame") in scope["headers"]
        await (app if is_known else FastAPI())(scope, receive, send)

    return guarded


app = FastAPI()
app.mount("/walk", create_app(Walk, Move, Place))
app.mount("/walks", create_app(Walk, Move, Place, max_concurrent_envs=4))
app.mount("/parrot", create_app(Parrot, Say, Heard, max_concurrent_envs=4))
app.mount("/private", needs_a_key(create_app(Parrot, Say, Heard)))
app.mount("/till", create_app(Till, CallToolAction, CallToolObservation))
app.mount("/own-till", create_app(Till, OwnCall, CallToolObservation))
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
