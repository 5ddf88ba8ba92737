"""A bundle as a taskset, and the environment that plays it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, cast

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

from mtrl import registry
from mtrl.envs import ChatEnv
from mtrl.types import Message


class BundleConfig(vf.TasksetConfig):
    bundle: str = "mtrl/search-qa"
    split: Literal["test", "train", "all"] = "test"
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    def make(self) -> ChatEnv:
        return cast(ChatEnv, registry.make(self.bundle, **self.options, split=self.split).unwrapped)


class BundleData(vf.TaskData):
    number: int
    tools: list[dict[str, Any]] = []  # noqa: RUF012 (pydantic copies it)


class BundleTask(vf.Task[BundleData, vf.State, vf.TaskConfig]):
    pass


class BundleTaskset(vf.Taskset[BundleTask, BundleConfig]):
    def load(self) -> Iterator[BundleTask]:
        with self.config.make() as env:
            tasks = env.tasks
        for number, task in enumerate(tasks):
            yield BundleTask(BundleData(id=task.id, number=number), self.config.task)


class BundleEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class BundleEnv(vf.Env[BundleEnvConfig]):
    """Each rubric part becomes a named reward. `info["turn_rewards"]` keeps them by turn."""

    async def run(self, task: BundleTask, agents: Any) -> None:
        with await asyncio.to_thread(self.taskset.config.make) as env:
            number, by_turn = task.data.number, []
            chat, info = await asyncio.to_thread(env.reset, seed=number, options={"task": number})
            async with agents.agent.interaction(task.with_data(tools=info["tools"])) as interaction:
                news = chat
                while "success" not in info:
                    segment = await interaction.turn(news)
                    if segment.terminated:
                        info = await asyncio.to_thread(env.conclude)
                    else:
                        reply, heard = message_to_wire(segment.messages[-1]), len(chat)
                        chat, _, _, _, info = await asyncio.to_thread(env.step, reply)
                        news = _answering(reply, chat[heard + 1 :])
                    by_turn.append(info["rewards"])
        totals = Counter[str]()
        for rewards in by_turn:
            totals.update(rewards)
        for part, total in totals.items():
            interaction.trace.record_reward(part, total)
        interaction.trace.record_metrics({"success": info["success"], **info["metrics"]})
        interaction.trace.info["turn_rewards"] = by_turn


def _answering(reply: Message, news: list[Message]) -> list[Message]:
    """A chat API wants a tool message for each native call, and none for a call made in text."""
    calls = [call["id"] for call in reply.get("tool_calls") or ()]
    if not calls:
        return [{"role": "user", "content": "\n".join(message["content"] for message in news)}]
    if news and news[0]["role"] == "tool":
        return news
    problem = "\n".join(message["content"] for message in news)
    return [{"role": "tool", "tool_call_id": call, "content": problem} for call in calls]
