"""The base environment: a task, some tools, a rubric, and turns until the episode ends."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar, cast

import gymnasium as gym

from mtrl.chat import actions
from mtrl.chat.reading import arranged
from mtrl.envs.core import replay
from mtrl.envs.core.calls import CallRunner
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.core.spaces import ChatSpace, ReplySpace, observation_of
from mtrl.envs.tasks.loading import load_split, read_tasks
from mtrl.envs.tasks.splits import SplitRule
from mtrl.envs.tools.functions import Tool, ToolError
from mtrl.errors import EnvFailure, NoDemonstrator, UsageError, unknown
from mtrl.redaction import learn_the_variables, redacted
from mtrl.rewards.answers import answer_is_exact
from mtrl.rewards.rubric import Parts, Rubric, named_parts
from mtrl.runtime.background import awaited
from mtrl.text import encodable, shorten
from mtrl.types import Action, Message, Step, Task, Transcript, copied

Info = dict[str, Any]
GymStep = tuple[list[Message], float, bool, bool, Info]
IMPOSED: ContextVar[Mapping[str, Any]] = ContextVar("imposed")
"""Options for the environment that a user's function is making, which it need not pass on."""


class ChatEnv(gym.Env[list[Message], str | Message], gym.utils.EzPickle):
    """Subclasses override the hooks from `load_tasks` to `cheats`, all of which are optional."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012 (Gymnasium's attribute)
    Options: ClassVar[type[ChatOptions]] = ChatOptions
    instructions: str = "Answer the question."
    answer_form: ClassVar[str] = actions.answer_text("...")
    own_parts: ClassVar[Mapping[str, Any]] = {}
    """For an environment that brings its own rewards. A given rubric adds to them."""
    stateless: bool = False
    """True if the chat is all the state that an episode has. `restore` then replays nothing."""
    runs_its_own_calls: ClassVar[bool] = False
    slow_tools: bool = False
    """True if a step waits on something outside. Copies then step in threads, beside sampling."""
    repeatable_tools: Collection[str] | None = None
    """The tools that change only the episode's state. Only they run again to rebuild it."""
    replayable: bool = False
    """True if nothing in an episode acts on the outside world, so that all of it may run again."""
    max_parallel: int | None = None
    """The most episodes that may run at once, where a service sets a limit."""
    policy_is_served: bool = False
    """Set by the rollout. A model behind a chat API can be sent images, and any parameter."""
    _running = _needs_on_end = _is_truncated = False

    def __init__(self, rubric: Parts | None = None, render_mode: str | None = None, **options: Any):
        self.imposed_options = IMPOSED.get({})
        options = {"rubric": rubric, **options, **self.imposed_options}
        render_mode = options.pop("render_mode", render_mode)
        rubric = options.pop("rubric")
        token = IMPOSED.set({})  # its own hooks may make other environments
        try:
            gym.utils.EzPickle.__init__(self, rubric, render_mode, **options)
            self.options = self.Options.parse(options, "environment options")
            self.render_mode = render_mode
            learn_the_variables()
            redacted(self.options)  # this learns their secrets, in case an error quotes one
            parts = {} if rubric is None and self.own_parts else named_parts(rubric)
            self.rubric = Rubric(
                {**self.own_parts, **parts}, self.options.weights, self.options.judge
            )
            self.observation_space, self.action_space = ChatSpace(), ReplySpace()
            self.split_rule = SplitRule(self.options.split_by, self.options.test_data is not None)
            self.tasks = load_split(self)
        finally:
            IMPOSED.reset(token)
        if not self.tasks:
            raise UsageError(f"{type(self).__name__} has no tasks")
        self.transcript = Transcript(self.tasks[0])
        self._messages: list[Message] = []
        if self.runs_its_own_calls and self.options.mcp_servers():
            raise UsageError(
                f"{type(self).__name__} has its own tools, and cannot take the option mcp"
            )
        self.call_runner = CallRunner(self)
        if self.mcp_keeps_state:
            self.slow_tools = True
            self.stateless = self.stateless and not any(self.mcp_keeps_state.values())
        self.call_runner.offer(self.tools())

    def load_tasks(self) -> Sequence[Task]:
        """Every task, held-out ones included. By default, those of the option `data`."""
        return read_tasks(self, self.options.data)

    def load_test_tasks(self) -> Sequence[Task] | None:
        """For tasks with a split of their own. `load_tasks` then gives only those to train on."""
        return None

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Typed functions. The policy is shown what they return, and structured data as JSON."""
        return ()

    def on_reset(self) -> Any:
        """Set up this episode. `self.transcript.task` is its task."""

    def episode_tools(self) -> Sequence[Callable[..., Any]]:
        """This episode's tools."""
        return self.tools()

    def opening_messages(self) -> list[Message]:
        """The system prompt, and then the task's question or its own opening chat."""
        task, instructions = self.transcript.task, self.instructions
        chat = [{"role": "user", "content": task.question}]
        if task.messages:
            chat = copied(arranged(task.messages))
        # A task's system message replaces the default instructions, and is added to custom ones.
        if chat[0]["role"] == "system":
            custom = [instructions] * (instructions != ChatEnv.instructions)
            instructions = "\n".join([*custom, actions.message_text(chat.pop(0))])
        return [{"role": "system", "content": self.write_system_prompt(instructions)}, *chat]

    def write_system_prompt(self, instructions: str) -> str:
        """It says how to think and to answer. Showing the tools is left to the renderer."""
        lines = [instructions, *self._request_to_think()]
        if self.answer_form != ChatEnv.answer_form or not self.has_own_hook("on_reply"):
            lines.append(f"When you know, reply {self.answer_form}")
        return "\n".join(lines)

    def _request_to_think(self) -> list[str]:
        return [f"Begin each turn with {actions.THINK}...{actions.END_THINK}"] * self.options.think

    def on_reply(self, text: str) -> str | None:
        """For a turn with no tool call: the next user message, or None to take `text` as answer.

        A `ToolError` makes the turn invalid, and its words are shown to the policy.
        """
        return None

    def on_action(self, action: Action) -> Step:
        """What becomes of a turn. Override it to act on every turn, or to run calls yourself."""
        tools, converses = self.offered_tools, self.has_own_hook("on_reply")
        text = actions.without_thinking(action.text).strip()
        if (action.calls or action.error) and (tools or not converses):
            return Step(action, tuple(map(self.call_runner.run, action.calls)))
        if action.answer is None:
            if tools and actions.tries_to_call(text, tools):
                return Step(Action(action.text, error=actions.BAD_CALL))
            if not converses and (action.cut_off or not text):
                return Step(Action(action.text, error=actions.NO_ACTION))
        return self._reply_to(action, text)

    def solved(self) -> bool:
        return bool(answer_is_exact(self.transcript))

    def own_score(self) -> float | None:
        """For an environment that brings its own reward."""
        return None

    def metrics(self) -> dict[str, float]:
        """Measures of the episode that do not depend on the rubric's weights."""
        return {"tool_use": float(any(step.tool_ran for step in self.transcript.steps))}

    def on_end(self) -> Any:
        """Clean up after the scoring, however the episode ended, and also if `on_reset` raised."""

    def demonstrate(self) -> str:
        """An expert's next action, for the warm-up and for groups in which every episode fails."""
        raise NoDemonstrator(
            f"{type(self).__name__} has no expert: give --demos, or skip with --warmup 0"
        )

    def unsound_tasks(self) -> Collection[int]:
        """The numbers of the tasks whose reward cannot tell right from wrong. They are left out."""
        return ()

    def cheats(self) -> Mapping[str, Sequence[str]]:
        """For `mtrl audit`, by name: actions that should earn no more than an honest failure."""
        return {}

    def end_episode(self, answer: str | None = None) -> None:
        """From a tool or a hook: end the episode with this turn, and perhaps with an answer."""
        self.call_runner.ends = [None if answer is None else encodable(str(answer))]

    def remember(self, ask: Callable[[], Any]) -> Any:
        """What `ask` returns, as JSON. A restored or resumed episode does not ask again."""
        return copied(self.call_runner.remember(ask))

    def with_thought(self, thought: str, action: str) -> str:
        """For `demonstrate`: the action, after a thought if the options ask for one."""
        thinking = actions.THINK + thought + actions.END_THINK if self.options.think else ""
        return thinking + action

    @property
    def offered_tools(self) -> Mapping[str, Tool]:
        return self.call_runner.toolbox.tools

    @property
    def mcp_keeps_state(self) -> Mapping[str, bool]:
        """For each tool of an MCP server, whether it may keep state."""
        return self.call_runner.mcp.keeps_state if self.call_runner.mcp else {}

    def tool_schemas(self) -> list[dict[str, Any]]:
        return copied(self.call_runner.toolbox.schemas)  # type: ignore[no-any-return]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], Info]:
        self.abandon_episode()
        super().reset(seed=seed)
        self._reset_arguments = {"seed": seed, "options": copied(options)}
        self._first_generator = self.np_random.bit_generator.state
        task = self.tasks[index := self._task_index(options or {})]
        # Episodes of one task play side by side, and each may change its info.
        self.transcript = Transcript(replace(task, info=copied(task.info)) if task.info else task)
        self._actions_taken, self._is_truncated = list[str | Message](), False
        self.call_runner.begin_episode()
        self._needs_on_end = True
        try:
            awaited(self.on_reset())
        except BaseException:
            with suppress(Exception):  # on_end may look for what on_reset had not yet made
                self.abandon_episode()
            raise
        if self.has_own_hook("episode_tools"):
            self.call_runner.offer(awaited(self.episode_tools()))
        self._messages, self._running = copied(list(awaited(self.opening_messages()))), True
        return copied(self._messages), {"task": index, "tools": self.tool_schemas()}

    def step(self, action: str | Message) -> GymStep:
        if not self._running:
            raise gym.error.ResetNeeded("the episode is over: call reset()")
        self._actions_taken.append(action)
        terminated, truncated, info = self._take_turn(action)
        reward = sum(info["rewards"].values())
        return observation_of(self._messages), reward, terminated, truncated, info

    def conclude(self) -> Info:
        """End the episode where it stands, and score its outcome."""
        self._running = False
        try:
            self.transcript = replace(self.transcript, score=awaited(self.own_score()))
            self.transcript = replace(self.transcript, solved=bool(awaited(self.solved())))
            return {
                "rewards": self.rubric.score(self.transcript, "outcome"),
                "success": self.transcript.solved,
                "metrics": awaited(self.metrics()),
            }
        finally:
            self.abandon_episode()

    def abandon_episode(self) -> None:
        """End the episode, if one is running, without scoring it."""
        needed, self._running, self._needs_on_end = self._needs_on_end, False, False
        try:
            if needed:
                awaited(self.on_end())
        finally:
            if self.call_runner.mcp:
                self.call_runner.mcp.end_episode()

    def snapshot(self) -> Any:
        """The state of a running episode, for `restore` on this or an equal environment."""
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset()")
        return replay.EnvSnapshot(
            self._reset_arguments,
            self._first_generator,
            tuple(self._actions_taken),
            self.transcript,
            list(self._messages),
            self.np_random.bit_generator.state,
            tuple(self.call_runner.values),
            tuple(self.call_runner.calls),
        )

    def restore(self, snapshot: Any) -> None:
        """Go back to a snapshot, by playing its actions again unless `stateless`."""
        if not self.stateless:
            replay.require_restorable(self, snapshot)
            play_again(self, snapshot)
            if self._messages != snapshot.messages:
                raise EnvFailure(
                    f"{type(self).__name__} replied differently when its actions were replayed; "
                    "use self.remember for what varies, or give it its own snapshot() and restore()"
                )
            return
        if replay.keeps_state(self):  # its hooks may have set something up for the task
            play_again(self, replace(snapshot, actions=()))
        self._reset_arguments, self._first_generator = snapshot.reset, snapshot.first_generator
        self._actions_taken, self._messages = [*snapshot.actions], [*snapshot.messages]
        self.transcript, self._running, runner = snapshot.transcript, True, self.call_runner
        runner.ends, runner.values, runner.calls = [], [*snapshot.remembered], [*snapshot.calls]
        self.np_random.bit_generator.state = snapshot.generator

    def require_replays(self) -> None:
        replay.require_repeatable(self, self.offered_tools)

    def render(self) -> Any:
        if self.render_mode != "ansi":
            return None
        return "\n".join(f"{m['role']}: {actions.message_text(m)}" for m in self._messages)

    def close(self) -> None:
        try:
            self.abandon_episode()
        finally:
            if self.call_runner.mcp:
                self.call_runner.mcp.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A new one, as from a pickle; but it shares the tools, whose objects may not be copied."""
        kind: Any = type(self)
        return kind(*self._ezpickle_args, **self._ezpickle_kwargs)

    @classmethod
    def has_own_hook(cls, *hooks: str) -> bool:
        return any(getattr(cls, hook) is not getattr(ChatEnv, hook) for hook in hooks)

    def _take_turn(self, action: str | Message) -> tuple[bool, bool, Info]:
        """It returns whether the episode is terminated or truncated, and the `info`."""
        step = self.on_action(actions.parse_action(action))
        if (ends := self.call_runner.ends) and ends[0] is not None:
            step = replace(step, action=replace(step.action, answer=ends[0]))
        self._messages += actions.messages_of(step, len(self.transcript.steps))
        self.transcript = Transcript(self.transcript.task, (*self.transcript.steps, step))
        terminated = step.action.answer is not None or bool(ends)
        is_the_last = self._is_truncated or len(self.transcript.steps) >= self.options.max_turns

        rewards = dict.fromkeys(self.rubric.parts, 0.0) | self.rubric.score(self.transcript, "turn")
        info: Info = {"rewards": rewards, "invalid": step.invalid}
        if terminated or is_the_last:
            ending = self.conclude()
            info |= ending | {"rewards": rewards | ending["rewards"]}
        return terminated, is_the_last and not terminated, info

    def _task_index(self, options: Mapping[str, Any]) -> int:
        for key in options:
            if key != "task":
                raise UsageError(unknown("reset option", str(key), ["task"]))
        if "task" not in options:
            return int(self.np_random.integers(len(self.tasks)))
        if options["task"] not in range(len(self.tasks)):
            last = len(self.tasks) - 1
            raise UsageError(f"task must be a number from 0 to {last}, not {options['task']!r}")
        return int(options["task"])

    def _reply_to(self, action: Action, text: str) -> Step:
        plain = Action(action.text, tidy=bool(text) if action.answer is None else action.tidy)
        try:
            reply = awaited(self.on_reply(text))
        except ToolError as error:
            return Step(Action(action.text, error=encodable(str(error))))
        if reply is not None and not isinstance(reply, str):
            raise UsageError(f"on_reply must return a text or None, not {reply!r:.60}")
        if reply is None or self.call_runner.ends:
            plain = replace(plain, answer=text if action.answer is None else action.answer)
        return Step(plain, reply=reply and encodable(shorten(reply, self.options.max_result_chars)))


def play_again(env: gym.Env[Any, Any], snapshot: replay.EnvSnapshot) -> None:
    """`env` is a `ChatEnv`, or wraps one. It gets the results that it got before."""
    core = cast(ChatEnv, env.unwrapped)
    core.np_random.bit_generator.state = snapshot.first_generator
    with core.call_runner.replaying(snapshot.remembered, snapshot.calls):
        env.reset(**snapshot.reset)
        for action in snapshot.actions:
            if any(env.step(action)[2:4]):
                break
