"""The boundary between a rollout and its environment: a message goes in, and plain data comes out.

Only `EnvHost` touches the Gymnasium environment, and only it reads `info`.
"""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import isclose, isfinite
from threading import Timer
from typing import Any, Literal, Protocol, TypeVar, cast

import gymnasium as gym

from mtrl.chat.actions import messages_of, parse_action, shared_length
from mtrl.envs.core.chat_env import ChatEnv, GymStep, Info
from mtrl.envs.core.replay import acts_by_itself
from mtrl.envs.tools.functions import as_json, failed
from mtrl.errors import Crash, EnvFailure, NotReplayable, UsageError, named, warn_once
from mtrl.files.journal import Journal
from mtrl.rewards.judges.questions import passages_in
from mtrl.runtime.background import Abandoned, Worker
from mtrl.runtime.outages import is_outage
from mtrl.sampling.scheduler import Pending
from mtrl.types import AGENT, Message, Step, ToolCall, copied

_T = TypeVar("_T")
_Ending = Literal["terminated", "turn_limit", "seconds"] | None
Rewards = dict[str, float]
SECONDS_TO_CLEAN_UP = 5
_HUNG = "it was still running when max_episode_seconds had passed"


@dataclass(frozen=True)
class Observation:
    """What the role that is to act sees: the first `kept` messages of its last chat, then `new`."""

    role: str
    kept: int
    new: list[Message]
    tools: list[dict[str, Any]] | None = None
    """None if they are as before."""
    request: dict[str, Any] | None = None
    """An outside agent's `stop`, `max_tokens` and other parameters for this turn."""
    steps: tuple[Step, ...] = ()
    """What the transcript has gained: the policy's turn, unless it was a summary, and partners'."""


@dataclass(frozen=True)
class EnvStep:
    """What the environment made of a turn."""

    observation: Observation
    rewards: Rewards
    invalid: bool
    ending: _Ending
    added: list[Message] | None
    """The turn's own messages, unless the observation is the whole chat of the role that acted."""
    errors: dict[str, str]
    """What reward functions raised, by their names."""
    turn_rewards: dict[int, Rewards]
    """What an outside agent has given to this or to earlier steps, by their numbers."""


@dataclass(frozen=True)
class Outcome:
    success: bool
    rewards: Rewards = field(default_factory=dict)
    role_rewards: dict[str, Rewards] = field(default_factory=dict)
    """In a game, each role's in place of `rewards`."""
    chats: dict[str, list[Message]] = field(default_factory=dict)
    """In a game, each role's whole chat."""
    metrics: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """What reward functions or an outside agent raised."""
    turn_rewards: dict[int, Rewards] = field(default_factory=dict)
    scores_lowest: bool = False
    """An outside agent gave no outcome, so the episode must rank last in its group."""
    steps: tuple[Step, ...] = ()
    """Those that no observation has brought, because the environment failed first."""


class WorkerLost(EnvFailure):
    """The episode's state was lost with its worker, and so it starts again."""


class EpisodeHost(Protocol):
    """An `EnvHost`, in this process or in a worker."""

    seconds_lost: float
    """On the way to a worker, and to workers that died. They are not the episode's."""

    async def reset(
        self,
        task: int,
        seed: int,
        training_step: int | None = None,
        seconds: float | None = None,
        journal: Journal | None = None,
        policy_is_served: bool = False,
    ) -> Observation: ...
    async def step(
        self, action: str | Message, training_step: int | None = None, seconds: float | None = None
    ) -> EnvStep: ...
    async def conclude(self) -> Outcome: ...
    def after_a_failure(self) -> Outcome: ...
    async def demonstrate(self) -> str: ...
    async def snapshot(self) -> Any: ...
    async def restore(self, snapshot: Any) -> None: ...


class EnvHost:
    """Holds one copy of an environment, and plays one episode on it at a time.

    `training_step` is what a rubric's weights may follow, and `seconds` limits each call.
    """

    def __init__(self, wrapped: gym.Env[Any, Any]):
        self.wrapped, self.core = wrapped, cast(ChatEnv, wrapped.unwrapped)
        self._rubric, self._runner = self.core.rubric, self.core.call_runner
        self._rubric.defers_judges = True
        self.worker: Worker | None = None
        self.is_in_a_call, self.seconds_lost, self._steps_told = False, 0.0, 0
        self.has_hung = False
        """A thread may still be at work in it, so no other episode gets it."""

    async def reset(
        self,
        task: int,
        seed: int,
        training_step: int | None = None,
        seconds: float | None = None,
        journal: Journal | None = None,
        policy_is_served: bool = False,
    ) -> Observation:
        self.core.policy_is_served = policy_is_served
        if journal and journal.next_kind and acts_by_itself(self.core):
            raise NotReplayable("its turns would have to run again")
        self._runner.journal, self._rubric.errors = journal, {}
        self._rubric.step, self._seconds = training_step, seconds
        self._chats: dict[str, list[Message]] = {}  # what each role saw last
        self._steps_told, self._last_info, self._from_wrappers = 0, Info(), Rewards()
        chat, info = await self._call(self.wrapped.reset, seed=seed, options={"task": task})
        return self._observe(chat, info)

    async def step(
        self, action: str | Message, training_step: int | None = None, seconds: float | None = None
    ) -> EnvStep:
        self._rubric.step, self._seconds = training_step, seconds
        try:
            chat, reward, terminated, truncated, info = await self._call(self.wrapped.step, action)
        except EnvFailure:
            if not (self.has_hung and (call := self._runner.running)):
                raise
            chat, reward, terminated, truncated, info = await self._score_a_hung_call(action, call)
        self._last_info, rewards = info, self._rewards_of(info["rewards"], outcome=False)
        if not isclose(reward, parts := sum(info["rewards"].values()), abs_tol=1e-6):
            if not isfinite(reward):
                raise EnvFailure(f"the environment returned a reward of {reward}")
            place = self._from_wrappers if terminated or truncated else rewards
            place["wrapper"] = float(reward) - parts  # as from a RewardWrapper
        limit: _Ending = "turn_limit" if truncated else "seconds" if self.has_hung else None
        return EnvStep(
            self._observe(chat, info),
            rewards,
            bool(info["invalid"]),
            "terminated" if terminated else limit,
            info.get("new_messages"),
            self._take_errors(),
            info.get("turn_rewards", {}),
        )

    async def conclude(self) -> Outcome:
        """End the episode where it stands, unless its last step has."""
        if self.has_hung:
            transcript = self.core.transcript = replace(self.core.transcript, solved=False)
            rewards = await self._call(self._rubric.score, transcript, "outcome")
            info: Info = {"rewards": rewards, "success": False, "metrics": {}}
        elif "success" not in (info := self._last_info):
            info = await self._call(self.wrapped.get_wrapper_attr("conclude"))
        by_role = info.get("outcomes", {}).items()
        return Outcome(
            bool(info["success"]),
            self._rewards_of(info["rewards"], outcome=True),
            {role: self._rewards_of(rewards, outcome=True) for role, rewards in by_role},
            info.get("chats", {}),
            as_json(info["metrics"]),
            self._take_errors() | ({AGENT: info["agent_error"]} if "agent_error" in info else {}),
            info.get("turn_rewards", {}),
            bool(info.get("scores_lowest")),
        )

    @property
    def knows_its_outcome(self) -> bool:
        """Whether `conclude` has nothing left to ask of the environment."""
        return "success" in self._last_info and not self.has_hung

    def after_a_failure(self) -> Outcome:
        """How far the episode had come."""
        return Outcome(bool(self.core.transcript.solved), steps=self._new_steps())

    async def demonstrate(self) -> str:
        action: str = await self._call(self.wrapped.get_wrapper_attr("demonstrate"))
        return action

    async def snapshot(self) -> Any:
        """Only `restore` can read it."""
        return await self._call(self.wrapped.get_wrapper_attr("snapshot"))

    async def restore(self, snapshot: Any) -> None:
        """After a `reset`. Each role's next observation is then its whole chat."""
        await self._call(self.wrapped.get_wrapper_attr("restore"), snapshot)
        self._chats, self._steps_told = {}, len(self.core.transcript.steps)

    def clean_up(self) -> None:
        """After any episode, including one that failed or that the run has left."""
        try:
            if self.worker:
                self.worker.call(self.core.abandon_episode, SECONDS_TO_CLEAN_UP)
            else:
                self.core.abandon_episode()
        except (Exception, SystemExit) as error:
            self.has_hung = self.has_hung or isinstance(error, Abandoned)
            warn_once(f"Warning: on_end failed after an unfinished episode: {named(error)}")
        self._runner.journal = self._rubric.errors = None  # the expert plays on the first copy too

    async def _call(self, method: Callable[..., _T], *args: Any, **keywords: Any) -> _T:
        """With a worker, all of an episode's calls run in its thread, beside sampling."""
        self.is_in_a_call = True
        try:
            if self.worker is None:
                result = method(*args, **keywords)
            else:
                future = self.worker.submit(partial(method, *args, **keywords))
                _give_up_after(self._seconds, future)
                result = await Pending(future, outside="environment")
        except (Exception, SystemExit) as error:  # a fault on one task must not cost all the others
            self.is_in_a_call = False
            if isinstance(error, Abandoned) and self.worker:
                self.has_hung, self._runner.journal = True, None
                self.worker.replace_thread()
                raise EnvFailure(f"the environment hung: {error}") from None
            if isinstance(error, EnvFailure | UsageError):
                raise
            kind = EnvFailure if is_outage(error) else Crash
            raise kind(f"the environment raised {named(error)}") from error
        self.is_in_a_call = False
        return result

    async def _score_a_hung_call(self, action: str | Message, call: ToolCall) -> GymStep:
        """A tool that hangs may be the policy's doing, and so that turn is scored."""
        transcript, reason = self.core.transcript, f"TimeoutError: {_HUNG}"
        result = replace(failed(call, reason), exception=reason)
        step = Step(parse_action(action), (result,), role=self._role)
        self.core.transcript = replace(transcript, steps=(*transcript.steps, step))
        new = messages_of(step, len(transcript.steps))
        rewards = await self._call(self._rubric.score, self.core.transcript, "turn")
        info = {"rewards": rewards, "invalid": True, "new_messages": new, "role": self._role}
        return self._chats.get(self._role, []) + new, sum(rewards.values()), False, False, info

    def _observe(self, chat: list[Message], info: Info) -> Observation:
        """Only what is new is copied, so that a turn costs the same however long the chat is."""
        role = self._role = info.get("role", "")
        chat = list.copy(chat)  # a long observation would copy each message that is taken from it
        kept, self._chats[role] = shared_length(chat, self._chats.get(role, [])), chat
        tools, request = info.get("tools"), info.get("request")
        return Observation(role, kept, copied(chat[kept:]), tools, request, self._new_steps())

    def _new_steps(self) -> tuple[Step, ...]:
        steps = self.core.transcript.steps[self._steps_told :]
        self._steps_told += len(steps)
        return tuple(map(self._as_data, steps))

    def _as_data(self, step: Step) -> Step:
        """A tool may return any object. Judges need only its passages, and the rest nothing."""
        is_judged = self._rubric.judges or self._rubric.rankers
        results = (replace(r, value=passages_in(r) if is_judged else None) for r in step.results)
        reward = float(step.reward)
        return Step(step.action, tuple(results), step.role, reply=step.reply, reward=reward)

    def _rewards_of(self, rewards: Rewards, outcome: bool) -> Rewards:
        return self._rubric.of_the(rewards, outcome) | (self._from_wrappers if outcome else {})

    def _take_errors(self) -> dict[str, str]:
        errors, self._rubric.errors = self._rubric.errors or {}, {}
        return errors


def _give_up_after(seconds: float | None, future: Future[Any]) -> None:
    def give_up() -> None:
        with suppress(InvalidStateError):
            future.set_exception(Abandoned(_HUNG))

    if seconds is not None:
        timer = Timer(min(seconds, 1e6), give_up)
        timer.daemon = True
        timer.start()
        future.add_done_callback(lambda _: timer.cancel())
