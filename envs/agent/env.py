"""`mtrl/agent`: the observations are an agent's requests, and an action is a completion."""

import logging
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from time import monotonic
from typing import Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator, Field

from mtrl.chat import actions
from mtrl.config.base import Commas, Function, PathText, import_beside
from mtrl.envs.agent.endpoint import endpoint
from mtrl.envs.agent.exchange import AgentExit, AgentSession, Exchange, ModelReply, Request
from mtrl.envs.agent.runners import AgentRunner, FunctionRunner, ProgramRunner
from mtrl.envs.agent.upstream import Upstream
from mtrl.envs.agent.variables import fields_with_answers, variables_for
from mtrl.envs.core.chat_env import ChatEnv, GymStep, Info
from mtrl.envs.core.options import ChatOptions, from_flag
from mtrl.envs.core.spaces import observation_of
from mtrl.errors import EnvFailure, UsageError
from mtrl.redaction import scrubbed
from mtrl.rewards.answers import gives_answer
from mtrl.runtime.servers import chat_address
from mtrl.text import printable
from mtrl.types import Action, Message, Step, ToolResult, copied

_SECONDS_TO_WIND_DOWN = 30
_Words = Annotated[list[PathText], Field(min_length=1)]
_shown_errors: set[str] = set()


def _words(given: Any) -> Any:
    return shlex.split(given) if isinstance(given := from_flag(given), str) else given


class ExchangeOptions(ChatOptions):
    success_at: float = 1.0
    """The outcome that counts as a success."""
    max_agent_seconds: float = Field(600, gt=0, le=1e6)
    """How long the agent may take from one reply to its next request, or to its end."""


class AgentOptions(ExchangeOptions):
    agent: Function | None = None
    """A function of the task and the session, plain or async, that returns the outcome."""
    command: Annotated[_Words | None, BeforeValidator(_words)] = None
    """In place of `agent`: a program that prints its outcome or its answer last."""
    variables: Annotated[tuple[str, ...], Commas] = ()
    """The environment variables that the program gets, beside basic ones such as PATH."""
    shows_answers: bool = False
    """Put the gold answers in the program's task. A policy with a shell can then read them."""
    policy_models: Annotated[tuple[str, ...], Commas] = ()
    """Model names that mean the policy. Without `upstream`, the first that an episode asks for."""
    upstream: str | None = None
    """An OpenAI-compatible URL for embeddings and other models, with MTRL_UPSTREAM_API_KEY."""
    expert: Function | None = None
    """A function from the transcript so far to the next completion, for the warm-up."""
    lowest_outcome: float = 0.0
    """The outcome if the agent crashes or hangs, or its group's lowest if that is less."""


class ExchangeEnv(ChatEnv):
    """Something else owns the episode's loop, and calls the model through an endpoint.

    Beside what every environment gives, `info` holds the pending request's `tools`, its other
    parameters as `request`, and as `turn_rewards` what the agent has given to each turn so far.
    """

    Options = ExchangeOptions
    options: ExchangeOptions
    slow_tools = runs_its_own_calls = True
    lowest_outcome = 0.0
    policy_models: tuple[str, ...] = ()
    upstream: str | None = None
    _request: Request | None = None
    _runner: AgentRunner | None = None

    def start(self, session: AgentSession, on_end: Callable[[AgentExit], None]) -> AgentRunner:
        raise NotImplementedError

    def on_reset(self) -> None:
        seconds = self.options.max_agent_seconds
        upstream = Upstream(self.upstream, seconds) if self.upstream else None
        exchange = self._exchange = Exchange(self.policy_models, upstream, self.policy_is_served)
        self._url, self._given = endpoint().open(exchange), defaultdict[int, float](float)
        self._has_no_outcome, self._has_hung, self._crash = False, False, ""

        def start() -> None:
            self._runner = self.start(AgentSession(self._url, exchange.key, exchange), exchange.end)

        if not self._wait_for_the_agent(after=start):
            cause = self._fault() or exchange.unsupported
            cause = cause or _show_once(exchange.ending or AgentExit())
            if upstream and exchange.other_model:
                cause += f". {exchange.about_the_other_model()}"
            raise EnvFailure(f"the agent ended before it called the model: {cause}")

    def opening_messages(self) -> list[Message]:
        return self._pending.messages

    def tool_schemas(self) -> list[dict[str, Any]]:
        return copied(self._request.tools if self._request else [])  # type: ignore[no-any-return]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], Info]:
        chat, info = super().reset(seed=seed, options=options)
        return chat, info | self._about_the_request()

    def step(self, action: str | Message) -> GymStep:
        self._completion = action if isinstance(action, Mapping) else {}
        _, _, terminated, truncated, info = super().step(action)
        asked = self._exchange.answered[-1]
        said = asked.answer.result().message
        if self._request and not terminated:
            chat, info = self._request.messages, info | self._about_the_request()
        else:
            chat = [*asked.messages, said]
        if "given" in self.own_parts:  # also what it gave while it wound down
            turns = self._changed if "success" not in info else range(len(self.transcript.steps))
            info["rewards"]["given"] += self.rubric.weighted("given", self._given_at_the_end)
            info["turn_rewards"] = self._rewards_of(turns)
        info |= {"invalid": False, "new_messages": copied([said, *_after_the_last_turn(chat)])}
        return observation_of(chat), sum(info["rewards"].values()), terminated, truncated, info

    def on_action(self, action: Action) -> Step:
        """Whatever the model wrote goes to the agent, which decides what follows."""
        asked = self._pending
        reason = self._completion.get("finish_reason")
        start = thought.end() if (thought := actions.LEADING_THOUGHT.match(action.text)) else 0
        places = [(n, stop) for stop in asked.stop if (n := action.text.find(stop, start)) >= 0]
        place, stop_text = min(places, default=(0, ""))
        if stop_text:
            action, reason = actions.parse_action(action.text[:place]), "stop"
        if not (action.calls and asked.tools):
            action = Action(action.text, answer=action.answer, tidy=action.tidy)
        turn, usage = len(self.transcript.steps), self._completion.get("usage", {})
        said = self.completion_of(action, turn)
        finish: Any = "length" if reason == "length" else "tool_calls" if action.calls else "stop"
        read, written = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
        reply = ModelReply(said, finish, read, written, stop_text)

        following = self._wait_for_the_agent(after=lambda: self._exchange.reply(asked, reply))
        self._changed, self._given_at_the_end = {turn}, 0.0
        step = Step(replace(action, answer=None), reward=self._take_rewards())
        if following is None:
            text = actions.without_thinking(action.text).strip()
            self.end_episode(text if action.answer is None else action.answer)
            return step
        heard = _after_the_last_turn(following.messages)
        texts = {m.get("tool_call_id"): m["content"] for m in heard if m["role"] == "tool"}
        pairs = zip(action.calls, actions.call_ids(action, turn), strict=True)
        results = [(call, texts[call_id]) for call, call_id in pairs if call_id in texts]
        told = [message["content"] for message in heard if message["role"] == "user"]
        answers_it = following.messages[-len(heard) - 1 :][0]
        is_a_reply = told and actions.message_key(answers_it) == actions.message_key(said)
        return replace(
            step,
            results=tuple(ToolResult(c, t, not t.startswith("Error"), t) for c, t in results),
            reply="\n\n".join(told) if is_a_reply else None,
        )

    def completion_of(self, action: Action, turn: int) -> Message:
        """As servers give it, with a leading thought in a field of its own."""
        message = actions.as_message(action, actions.call_ids(action, turn))
        if thought := actions.LEADING_THOUGHT.match(text := message["content"]):
            message |= {"content": text[thought.end() :], "reasoning_content": thought[1].strip()}
        return message | ({"content": message["content"] or None} if action.calls else {})

    def wind_down(self) -> None:
        """A limit has ended the episode. The agent is refused, and may still give an outcome."""
        self._exchange.close()
        deadline = monotonic() + min(self.options.max_agent_seconds, _SECONDS_TO_WIND_DOWN)
        while self._exchange.next_request(max(0, deadline - monotonic())):
            pass

    def reply_with_nothing(self) -> bool:
        """Send an empty reply that counts as no turn, and say whether the agent asks again."""
        nothing = ModelReply({"role": "assistant", "content": ""}, "stop")
        return bool(self._wait_for_the_agent(lambda: self._pending.answer.set_result(nothing)))

    def own_score(self) -> float:
        if was_cut := self._exchange.ending is None:
            self.wind_down()
        self._changed, self._given_at_the_end = set(), self._take_rewards()
        ending = self._exchange.ending or AgentExit(error="it did not end")
        if fault := self._fault():
            raise EnvFailure(fault)
        if ending.answer is not None:
            task = self.transcript.task
            if not task.answers:
                raise UsageError("the program printed an answer, but its task has no gold answer")
            return float(gives_answer(ending.answer, task.answers, task.question))
        if ending.outcome is not None:
            return ending.outcome
        if ending.is_a_servers_fault or self._exchange.unsupported:
            cause = f"{_show_once(ending)} {self._exchange.unsupported}".strip()
            raise EnvFailure(f"the agent failed through no fault of the model: {cause}")
        self._crash, self._has_no_outcome = "" if was_cut else _show_once(ending), True
        return self.lowest_outcome

    def solved(self) -> bool:
        return not self._has_no_outcome and (self.transcript.score or 0) >= self.options.success_at

    def metrics(self) -> dict[str, float]:
        steps = self.transcript.steps
        used_a_tool = any(step.action.calls for step in steps)
        return {"tool_use": float(used_a_tool), "crash_rate": float(bool(self._crash))}

    def conclude(self) -> Info:
        info = super().conclude() | {"scores_lowest": self._has_no_outcome}
        info |= {"agent_error": self._crash} if self._crash else {}
        return info | {"turn_rewards": self._rewards_of(range(len(self.transcript.steps)))}

    def on_end(self) -> None:
        self._exchange.close()
        endpoint().close(self._url)
        if runner := self._runner:
            self._runner = None
            runner.stop()

    @property
    def _pending(self) -> Request:
        return cast(Request, self._request)

    def _wait_for_the_agent(self, after: Callable[[], None]) -> Request | None:
        """Call `after`, which lets the agent go on, and wait for its next request."""
        exchange, seconds = self._exchange, self.options.max_agent_seconds

        def wait() -> None:
            after()
            self._request = exchange.next_request(seconds)

        if exchange.upstream:
            exchange.upstream.during(wait, self.remember)
        else:
            wait()
        if self._request is None:
            self._has_hung = exchange.ending is None
            exchange.end(AgentExit(error=f"it hung: nothing came for {seconds:g} seconds"))
        return self._request

    def _fault(self) -> str:
        """Why the outcome says nothing of the policy, even if the agent has given one."""
        exchange = self._exchange
        if not exchange.upstream:
            return exchange.other_model and exchange.about_the_other_model()
        return exchange.upstream.fault(self._has_hung or exchange.ending is None)

    def _about_the_request(self) -> Info:
        limits = {"stop": list(self._pending.stop), "max_tokens": self._pending.max_tokens}
        return {"tools": self.tool_schemas(), "request": copied(self._pending.parameters) | limits}

    def _take_rewards(self) -> float:
        taken = self._exchange.take_rewards()
        for turn, value in taken:
            self._given[turn] += value
            self._changed.add(turn)
        return sum(value for _, value in taken)

    def _rewards_of(self, turns: Iterable[int]) -> dict[int, dict[str, float]]:
        turns = turns if "given" in self.own_parts else ()
        return {turn: {"given": self.rubric.weighted("given", self._given[turn])} for turn in turns}


class Agent(ExchangeEnv):
    Options = AgentOptions
    options: AgentOptions
    own_parts: ClassVar[Mapping[str, Any]] = {
        "given": {"score": "mtrl.rewards.answers:step_reward", "per": "turn"},
        "returned": {"score": "mtrl.rewards.answers:own_score", "per": "outcome"},
    }

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        chosen = self.options
        if (chosen.agent is None) == (chosen.command is None):
            raise UsageError("give either agent, a function, or command, a program")
        if chosen.command and not shutil.which(chosen.command[0]):
            raise UsageError(f"command: there is no program {chosen.command[0]!r}")
        self._agent, self._expert = (
            function and import_beside(function) for function in (chosen.agent, chosen.expert)
        )
        self.lowest_outcome, self.policy_models = chosen.lowest_outcome, chosen.policy_models
        self.upstream = chosen.upstream and str(chat_address(chosen.upstream, "upstream"))

    def start(self, session: AgentSession, on_end: Callable[[AgentExit], None]) -> AgentRunner:
        if self._agent:
            return FunctionRunner(self._agent, self.transcript.task, session, on_end)
        chosen, task = self.options, self.transcript.task
        hidden = None if chosen.shows_answers else self._fields_with_answers
        variables = variables_for(task, session, chosen.variables, hidden)
        return ProgramRunner(chosen.command or (), variables, on_end)

    @cached_property
    def _fields_with_answers(self) -> set[str]:
        return fields_with_answers(self.tasks)

    def demonstrate(self) -> str:
        return str(self._expert(self.transcript)) if self._expert else super().demonstrate()


def _after_the_last_turn(chat: list[Message]) -> list[Message]:
    turns = (index for index in reversed(range(len(chat))) if chat[index]["role"] == "assistant")
    return chat[next(turns, -1) + 1 :]


def _show_once(ending: AgentExit) -> str:
    """Errors of one type from one place count as the same."""
    error = ending.error or f"it returned {ending.outcome}"
    kind = re.sub(r":.*?(\([^()]*, line \d+\))?$", r"\1", error, count=1)
    if kind not in _shown_errors:
        _shown_errors.add(kind)
        said = printable(scrubbed(f"{error}\n{ending.traceback}".strip()))
        logging.getLogger("mtrl").warning("Warning: the agent failed. This is shown once: %s", said)
    return error
