"""`mtrl/verifiers`: an environment of verifiers, which calls the model as an outside agent."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import Field

from mtrl.chat import actions
from mtrl.config.base import require_extra
from mtrl.envs.agent.endpoint import endpoint
from mtrl.envs.agent.env import ExchangeEnv, ExchangeOptions
from mtrl.envs.agent.exchange import AgentExit, AgentSession
from mtrl.envs.agent.runners import AgentRunner, FunctionRunner
from mtrl.envs.core.options import GeneratedOptions
from mtrl.errors import EnvFailure, UsageError
from mtrl.types import Action, Message, Task


class VerifiersOptions(ExchangeOptions, GeneratedOptions):
    taskset: str | None = None
    """The name of its installed package."""
    config: dict[str, Any] = Field(default_factory=dict)
    """verifiers' own `env` block."""
    size: int = Field(10_000, ge=1)
    """The most tasks to load, since a taskset may be endless."""
    user: str | None = None
    """For an environment with a simulated user: its model, as `URL#model` of a chat API."""


class Verifiers(ExchangeEnv):
    Options = VerifiersOptions
    options: VerifiersOptions

    def load_tasks(self) -> Sequence[Task]:
        require_extra("verifiers", "mtrl/verifiers")
        from mtrl.envs.adapters.verifiers_host import host_for

        options = self.options
        if options.taskset is None:
            raise UsageError("name the verifiers environment, as in --options.taskset my-package")
        config = json.dumps(options.config)
        self._host = host_for(
            options.taskset, config, options.max_turns, options.size, options.user
        )
        rows = [task.data for task in self._host.tasks]
        alike = len({row.prompt_text for row in rows}) < 2  # then its seeds differ, not its prompts
        return [
            Task(str(n), row.prompt_text + f" {n}" * alike, _answers(row))
            for n, row in enumerate(rows)
        ]

    def start(self, session: AgentSession, on_end: Callable[[AgentExit], None]) -> AgentRunner:
        traces = self._traces = list[Any]()

        async def agent(task: Task, _: AgentSession) -> float:
            traces.extend(
                await self._host.play(int(task.id), endpoint().shared_url, session.api_key)
            )
            return float(sum(trace.reward for trace in traces))

        return FunctionRunner(agent, self.transcript.task, session, on_end)

    def tool_schemas(self) -> list[dict[str, Any]]:
        brief = {actions.BRIEF: True} if self.options.tool_docs == "brief" else {}
        return [tool | brief for tool in super().tool_schemas()]

    def completion_of(self, action: Action, turn: int) -> Message:
        """With the thinking in its text, where verifiers' rewards look for it."""
        return actions.as_message(action, actions.call_ids(action, turn))

    def wind_down(self) -> None:
        """It gets empty replies, until verifiers ends the episode and scores it."""
        while self.reply_with_nothing():
            pass

    def own_score(self) -> float:
        score = super().own_score()
        if not self._traces:  # verifiers itself takes a model's bad output without failing
            raise EnvFailure("verifiers did not finish the episode within max_agent_seconds")
        return score

    def metrics(self) -> dict[str, float]:
        last = self._traces[-1]
        named = {name: reward.value for name, reward in last.rewards.items() if reward is not None}
        named |= {name: value for name, value in last.metrics.items() if value is not None}
        used_a_tool = any(step.tool_ran for step in self.transcript.steps)
        return {"tool_use": float(used_a_tool)} | {f"verifiers/{n}": v for n, v in named.items()}

    def demonstrate(self) -> str:
        golds = self.transcript.task.answers
        return golds[0] if golds else super().demonstrate()


def _answers(data: Any) -> tuple[str, ...]:
    return () if (answer := getattr(data, "answer", None)) is None else (str(answer),)
