"""The base environment: a task, some tools, a rubric, and turns until the episode ends."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar

import gymnasium as gym

from mtrl.chat import actions
from mtrl.chat.reading import arranged
from mtrl.chat.tool_prompts import usage_of
from mtrl.envs.core.observations import observation_of
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.core.replay import Memory, PastCall, Recording, Snapshot, may_change_the_state
from mtrl.envs.core.spaces import ChatSpace, ReplySpace
from mtrl.envs.core.time_limits import HOOKS, limited_runners
from mtrl.envs.tasks.loading import load_split, read_tasks
from mtrl.envs.tools.functions import Tool, Toolbox, ToolError, failed, in_place
from mtrl.envs.tools.mcp_tools import McpTools
from mtrl.errors import EnvFailure, NoDemonstrator, NotReplayable, UsageError, unknown
from mtrl.files.journal import Journal
from mtrl.redaction import learn_the_variables, redacted
from mtrl.rewards.answers import answer_is_exact
from mtrl.rewards.rubric import Parts, Rubric, named_parts
from mtrl.runtime.background import awaited
from mtrl.text import encodable, shorten
from mtrl.types import Action, Message, Step, Task, ToolCall, ToolResult, Transcript, copied

Info = dict[str, Any]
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
    """Those that change only the episode's state. They run again to rebuild it, and no others."""
    replayable: bool = False
    """True if nothing in an episode acts on the outside world, so that all of it may run again."""
    max_parallel: int | None = None
    """The most episodes that may run at once, where a service sets a limit."""
    journal: Journal | None = None
    lends_its_chat = False
    """Set by a wrapper that copies what it shows, so that a step need not copy the whole chat."""
    call_in_hand: ToolCall | None = None
    _running = _needs_on_end = _is_truncated = False

    def __init__(self, rubric: Parts | None = None, render_mode: str | None = None, **options: Any):
        self.imposed_options = IMPOSED.get({})
        options = {"rubric": rubric, **options, **self.imposed_options}
        render_mode = options.pop("render_mode", render_mode)
        rubric, imposed = options.pop("rubric"), IMPOSED.set({})
        try:  # its own hooks may make other environments
            gym.utils.EzPickle.__init__(self, rubric, render_mode, **options)
            self.options = self.Options.parse(options, "environment options")
            self.render_mode = render_mode
            learn_the_variables()
            redacted(self.options)  # so that its secrets are known, if an error quotes one
            parts = {} if rubric is None and self.own_parts else named_parts(rubric)
            self.rubric = Rubric(
                {**self.own_parts, **parts}, self.options.weights, self.options.judge
            )
            self.observation_space, self.action_space = ChatSpace(), ReplySpace()
            self.tasks, self.split_rule = load_split(self)
        finally:
            IMPOSED.reset(imposed)
        if not self.tasks:
            raise UsageError(f"{type(self).__name__} has no tasks")
        self.transcript = Transcript(self.tasks[0])
        self._served = McpTools(self.options)
        if self.runs_its_own_calls and self.options.mcp_servers():
            raise UsageError(
                f"{type(self).__name__} has its own tools, and cannot take the option mcp"
            )
        self._served.connect()
        if served := self._served.keeps_state:
            self.slow_tools, self.stateless = True, self.stateless and not any(served.values())
        self._toolbox = self._toolbox_of(self.tools())
        self._messages: list[Message] = []
        self._outside, self._asked_to_end = Memory(), list[str | None]()
        # The usual `restore` stays where it is, so that a replay's calls keep their limit.
        hooks = [*HOOKS, *["restore"] * self.has_own_hook("restore")]
        self._run_a_tool, self.rubric.runner = limited_runners(self, hooks, self.options)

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
        chat = copied(arranged(task.messages)) or [{"role": "user", "content": task.question}]
        if chat[0]["role"] == "system":  # it takes the place of the default, and of no other
            own = [instructions] * (instructions != ChatEnv.instructions)
            instructions = "\n".join([*own, actions.message_text(chat.pop(0))])
        return [{"role": "system", "content": self.write_system_prompt(instructions)}, *chat]

    def write_system_prompt(self, instructions: str) -> str:
        lines, in_full = [instructions], self.options.prompt_version > 1
        if self.options.think:
            lines.append(f"Begin each turn with {actions.THINK}...{actions.END_THINK}")
        lines += [usage_of(schema, in_full) for schema in self._toolbox.schemas]
        if self.answer_form != ChatEnv.answer_form or not self.has_own_hook("on_reply"):
            lines.append(f"When you know, reply {self.answer_form}")
        return "\n".join(lines)

    def on_reply(self, text: str) -> str | None:
        """For a turn with no tool call: the next user message, or None to take `text` as answer.

        A `ToolError` makes the turn invalid, and its words are shown to the policy.
        """
        return None

    def on_action(self, action: Action) -> Step:
        """What becomes of a turn. Override it to act on every turn, or to run calls yourself."""
        tools, converses = self._toolbox.tools, self.has_own_hook("on_reply")
        text = actions.without_thinking(action.text).strip()
        if (action.calls or action.error) and (tools or not converses):
            return Step(action, tuple(map(self._run, action.calls)))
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
        """Clean up, however the episode ended. It runs after the scoring."""

    def demonstrate(self) -> str:
        """An expert's next action, for the warm-up."""
        raise NoDemonstrator(
            f"{type(self).__name__} has no expert: give --demos, or skip with --warmup 0"
        )

    def unsound_tasks(self) -> Collection[int]:
        """The numbers of those whose reward cannot tell right from wrong. None is trained on."""
        return ()

    def cheats(self) -> Mapping[str, Sequence[str]]:
        """For `mtrl audit`, by name: actions that should earn no more than an honest failure."""
        return {}

    def end_episode(self, answer: str | None = None) -> None:
        """From a tool or a hook: end the episode with this turn, and perhaps with an answer."""
        self._asked_to_end = [None if answer is None else encodable(str(answer))]

    def remember(self, ask: Callable[[], Any]) -> Any:
        """What `ask` returns, as JSON. A restored or resumed episode does not ask again."""
        return copied(self._outside.remember(lambda: awaited(ask()), self.journal))

    def with_thought(self, thought: str, action: str) -> str:
        """For `demonstrate`: the action, after a thought if the options ask for one."""
        thinking = actions.THINK + thought + actions.END_THINK if self.options.think else ""
        return thinking + action

    @property
    def offered_tools(self) -> Mapping[str, Tool]:
        return self._toolbox.tools

    def tool_schemas(self) -> list[dict[str, Any]]:
        return copied(self._toolbox.schemas)  # type: ignore[no-any-return]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], Info]:
        self.abandon_episode()
        super().reset(seed=seed)
        generator = self.np_random.bit_generator.state
        task = self.tasks[index := self._task_index(options or {})]
        self._recording = Recording(seed, generator, copied(options))
        # Episodes of one task play side by side, and each may change its info.
        self.transcript = Transcript(replace(task, info=copied(task.info)) if task.info else task)
        self._outside.values, self._outside.calls = [], []
        if self.journal:  # a replay that broke off may have read ahead
            self._outside.values_to_replay.clear()
        self._asked_to_end, self._is_truncated = [], False
        awaited(self.on_reset())
        self._needs_on_end = True
        if self.has_own_hook("episode_tools"):
            self._toolbox = self._toolbox_of(awaited(self.episode_tools()), self._toolbox)
        opening = self._served.shown_in(list(awaited(self.opening_messages())))
        self._messages, self._running = copied(opening), True
        return copied(self._messages), {"task": index, "tools": self.tool_schemas()}

    def step(self, action: str | Message) -> tuple[list[Message], float, bool, bool, Info]:
        if not self._running:
            raise gym.error.ResetNeeded("the episode is over: call reset()")
        self._recording = replace(self._recording, actions=(*self._recording.actions, action))
        step = self.on_action(actions.parse_action(action))
        if self._asked_to_end and (answer := self._asked_to_end[0]) is not None:
            step = replace(step, action=replace(step.action, answer=answer))
        self._messages += actions.messages_of(step, len(self.transcript.steps))
        self.transcript = Transcript(self.transcript.task, (*self.transcript.steps, step))
        terminated = step.action.answer is not None or bool(self._asked_to_end)
        is_the_last = self._is_truncated or len(self.transcript.steps) >= self.options.max_turns
        truncated = is_the_last and not terminated

        rewards = dict.fromkeys(self.rubric.parts, 0.0) | self.rubric.score(self.transcript, "turn")
        info: Info = {"rewards": rewards, "invalid": step.invalid}
        if terminated or truncated:
            ending = self.conclude()
            info |= ending | {"rewards": rewards | ending["rewards"]}
        chat = self._messages if self.lends_its_chat else observation_of(self._messages)
        return chat, sum(info["rewards"].values()), terminated, truncated, info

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
            self._served.end_episode()

    def snapshot(self) -> Any:
        """The state of a running episode, for `restore` on this or an equal environment."""
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset()")
        chat, generator = tuple(self._messages), self.np_random.bit_generator.state
        past = tuple(self._outside.values), tuple(self._outside.calls)
        return Snapshot(self._recording, self.transcript, chat, generator, *past)

    def restore(self, snapshot: Any) -> None:
        """Go back to a snapshot, by playing its actions again unless `stateless`."""
        if not self.stateless or self._keeps_state:
            recording = snapshot.recording
            with self.replaying(snapshot, with_its_actions=not self.stateless):
                self.reset(seed=recording.seed, options=recording.options)
                for action in () if self.stateless else recording.actions:
                    if self._running:
                        self.step(action)
        if self.stateless:
            self._recording, self.transcript = snapshot.recording, snapshot.transcript
            self._messages, self._outside.values = [*snapshot.messages], [*snapshot.remembered]
            self._running, self._asked_to_end, self._outside.calls = True, [], [*snapshot.calls]
            self.np_random.bit_generator.state = snapshot.generator
        elif tuple(self._messages) != snapshot.messages:
            raise EnvFailure(
                f"{type(self).__name__} replied differently when its actions were replayed; "
                "use self.remember for what varies, or give it its own snapshot() and restore()"
            )

    @contextmanager
    def replaying(self, snapshot: Snapshot, with_its_actions: bool = True) -> Iterator[None]:
        """Within it, the snapshot's episode is told what it was told before."""
        if with_its_actions and not self.has_own_hook("restore"):
            self.require_replays({past.result.call.name for past in snapshot.calls})
        journal, self.journal, outside = self.journal, None, self._outside  # it holds these already
        outside.values_to_replay.extend(snapshot.remembered)
        outside.calls_to_replay.extend(snapshot.calls)
        self.np_random.bit_generator.state = snapshot.recording.generator
        try:
            yield
        finally:
            self.journal = journal
            outside.values_to_replay.clear()
            outside.calls_to_replay.clear()

    def require_replays(self, tools: Collection[str] | None = None) -> None:
        """Refuse to rebuild a state, where that might act on the outside world a second time."""
        name = type(self).__name__
        if self.acts_by_itself:
            raise UsageError(
                f"{name} cannot branch, because its turns would run again. If they never act on "
                "the outside world, set the option replayable"
            )
        for tool in self._toolbox.tools if tools is None else sorted(tools):
            if self._holds_state(tool) and not self._may_repeat(tool):
                raise UsageError(
                    f"{name} cannot branch, because the tool {tool} would run again. List the "
                    "tools that change only the episode's state in repeatable_tools, or if no "
                    "tool acts on the outside world, set the option replayable"
                )

    @property
    def acts_by_itself(self) -> bool:
        """Whether a turn may act on the outside world in a way that mtrl cannot record."""
        is_declared = self._is_replayable or self.repeatable_tools is not None
        return self.has_own_hook("on_action") and not is_declared

    def render(self) -> Any:
        if self.render_mode != "ansi":
            return None
        return "\n".join(f"{m['role']}: {actions.message_text(m)}" for m in self._messages)

    def close(self) -> None:
        with closing(self._served):
            self.abandon_episode()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A new one, as from a pickle; but it shares the tools, whose objects may not be copied."""
        kind: Any = type(self)
        return kind(*self._ezpickle_args, **self._ezpickle_kwargs)

    @classmethod
    def has_own_hook(cls, *hooks: str) -> bool:
        return any(getattr(cls, hook) is not getattr(ChatEnv, hook) for hook in hooks)

    @property
    def _keeps_state(self) -> bool:
        return self.has_own_hook(
            "on_reset", "episode_tools", "on_reply", "reset", "opening_messages"
        )

    @property
    def _is_replayable(self) -> bool:
        return self.replayable or self.options.replayable

    def _may_repeat(self, tool: str) -> bool:
        if self.repeatable_tools is not None and tool not in self._served.keeps_state:
            return tool in self.repeatable_tools
        needs_to = self._served.keeps_state.get(tool, self._keeps_state)
        return tool in (self.repeatable_tools or ()) or (self._is_replayable and needs_to)

    def _holds_state(self, tool: str) -> bool:
        """Whether its recorded result may not be enough to rebuild the episode."""
        if tool in self._served.keeps_state:
            return self._served.keeps_state[tool]
        if self.stateless or not self._keeps_state or self.repeatable_tools is not None:
            return False
        known, is_of_one_episode = self._toolbox.tools.get(tool), self.has_own_hook("episode_tools")
        return may_change_the_state(known.function, self, is_of_one_episode) if known else False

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

    def _toolbox_of(self, functions: Any, earlier: Toolbox | None = None) -> Toolbox:
        options, functions = self.options, self._served.beside(functions)
        return Toolbox(functions, options.max_result_chars, options.prompt_version, earlier)

    def _reply_to(self, action: Action, text: str) -> Step:
        plain = Action(action.text, tidy=bool(text) if action.answer is None else action.tidy)
        try:
            reply = awaited(self.on_reply(text))
        except ToolError as error:
            return Step(Action(action.text, error=encodable(str(error))))
        if reply is not None and not isinstance(reply, str):
            raise UsageError(f"on_reply must return a text or None, not {reply!r:.60}")
        if reply is None or self._asked_to_end:
            plain = replace(plain, answer=text if action.answer is None else action.answer)
        return Step(plain, reply=reply and encodable(shorten(reply, self.options.max_result_chars)))

    def _run(self, call: ToolCall) -> ToolResult:
        """A call that was made before gets the reply that it got then."""
        if self._asked_to_end:
            return failed(call, "the episode ended before this call")
        outside, repeats = self._outside, self._may_repeat(call.name)
        is_restoring = bool(outside.calls_to_replay)
        past = outside.recall(call, self._toolbox.tools.get(call.name), self.journal)
        if past and not repeats:
            if self._holds_state(call.name) and not (is_restoring and self.has_own_hook("restore")):
                self.require_replays([call.name] if is_restoring else [])
                raise NotReplayable(f"the tool {call.name} would have to run again")
            outside.skip(past)
            if past.generator:
                self.np_random.bit_generator.state = past.generator
            self._asked_to_end = past.ends
            return past.result
        # An MCP call keeps to its time limit by itself.
        runner = in_place if call.name in self._served.keeps_state else self._run_a_tool
        self.call_in_hand, known = call, len(outside.values)
        before = self.np_random.bit_generator.state
        try:
            result = self._toolbox.run(call, runner)
        finally:
            self.call_in_hand = None
        if past and not is_restoring:
            result = replace(past.result, value=result.value)
        after, asked = self.np_random.bit_generator.state, len(outside.values) - known
        made = PastCall(result, self._asked_to_end, asked, None if after == before else after)
        outside.note(made, None if past else self.journal, keeps_the_value=not repeats)
        return result
