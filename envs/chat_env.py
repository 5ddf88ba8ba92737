"""The base environment: a task, some tools, a rubric, and turns until an answer."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Literal, TypeVar

import gymnasium as gym
from pydantic import Field
from pydantic_core import to_jsonable_python

from mtrl import actions
from mtrl.envs.tools import Toolbox
from mtrl.errors import EnvFailure, UsageError, unknown
from mtrl.files.journal import Journal
from mtrl.rewards.answers import exact_match
from mtrl.rewards.rubric import Rubric
from mtrl.settings import Settings, Weight
from mtrl.text import question_key
from mtrl.types import Action, Message, Step, Task, ToolCall, ToolResult, Transcript

Info = dict[str, Any]
_T = TypeVar("_T")
_ROLES = ("system", "user", "assistant", "tool")
_SAMPLE_CHARACTERS = list("abcdefghijklmnopqrstuvwxyz0123456789 .,?\né中")


class ChatOptions(Settings):
    split: Literal["all", "train", "test"] = "all"
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The share of tasks that is held out."""
    max_turns: int = Field(4, ge=1)
    think: bool = False
    """Ask for thinking before each action. It is allowed either way."""
    max_result_chars: int = Field(20_000, ge=1)
    chance_decides: bool = False
    """Even the expert sometimes loses, and so `mtrl check` does not ask that it always win."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for rubric parts, by name."""
    judge: dict[str, Any] = Field(default_factory=dict)
    """New settings for the back ends of the rubric's judges, such as model and base_url."""


@dataclass(frozen=True)
class _Recording:
    """How an episode began, and the actions since."""

    seed: int | None
    generator: Mapping[str, Any]
    options: dict[str, Any] | None
    actions: tuple[str | Message, ...] = ()


@dataclass(frozen=True)
class _Snapshot:
    recording: _Recording
    transcript: Transcript
    messages: tuple[Message, ...]
    generator: Mapping[str, Any]


class ChatEnv(gym.Env[list[Message], str | Message], gym.utils.EzPickle):
    """Subclasses give `load_tasks` and `tools`, and may override the other hooks below them."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012 (Gymnasium's attribute)
    Options: ClassVar[type[ChatOptions]] = ChatOptions
    instructions: str = "Answer the question."
    answer_form: ClassVar[str] = actions.answer_text("...")
    stateless: ClassVar[bool] = False
    """True if the chat is all the state that an episode has. `restore` then replays nothing."""
    slow_tools: bool = False
    """True if a step waits on something outside. Copies then step in threads, beside sampling."""
    repeatable_tools: Collection[str] = ()
    """Those that touch nothing outside, and so may run again to rebuild a resumed episode."""
    max_parallel: int | None = None
    """The most episodes that may run at once, where a service sets a limit."""
    journal: Journal | None = None
    lends_its_chat = False
    """Set by a wrapper that copies what it shows, so that a step need not copy the whole chat."""

    def __init__(
        self,
        rubric: Mapping[str, Mapping[str, Any]],
        render_mode: str | None = None,
        **options: Any,
    ):
        gym.utils.EzPickle.__init__(self, rubric, render_mode, **options)
        self.options = self.Options.parse(options, "environment options")
        self.render_mode = render_mode
        self.rubric = Rubric(rubric, self.options.weights, self.options.judge)
        self.observation_space = ChatSpace()
        self.action_space = ReplySpace()
        self.tasks = self._tasks_of_split()
        if not self.tasks:
            raise UsageError(f"{type(self).__name__} has no tasks")
        self.transcript = Transcript(self.tasks[0])
        self._toolbox = Toolbox(self.tools(), self.options.max_result_chars)
        self._messages: list[Message] = []
        self._running = False

    def load_tasks(self) -> Sequence[Task]:
        """Every task, held-out ones included."""
        raise NotImplementedError

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Typed functions. The policy is shown `str` of what they return."""
        return ()

    def solved(self) -> bool:
        return exact_match(self.transcript.answer, self.transcript.task.answers)

    def own_score(self) -> float | None:
        """For an environment that brings its own reward."""
        return None

    def metrics(self) -> dict[str, float]:
        """Measures of the episode that do not depend on the rubric's weights."""
        return {"tool_use": float(any(step.tool_ran for step in self.transcript.steps))}

    def demonstrate(self) -> str:
        """An expert's next action, for the warm-up."""
        raise UsageError(
            f"{type(self).__name__} has no demonstrator: give --demos, or skip with --warmup 0"
        )

    def cheats(self) -> Mapping[str, Sequence[str]]:
        """For `mtrl audit`, by name: actions that should earn no more than an honest failure."""
        return {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], Info]:
        super().reset(seed=seed)
        generator = self.np_random.bit_generator.state
        index = self._task_index(options or {})
        task = self._prepared(self.tasks[index])
        self._recording = _Recording(seed, generator, copied(options))
        self.transcript, self._running = Transcript(task), True
        self._messages = [
            {"role": "system", "content": self._system_prompt()},
            {"role": "user", "content": task.question},
        ]
        tools = [copied(tool.schema) for tool in self._toolbox.tools.values()]
        return copied(self._messages), {"task": index, "tools": tools}

    def step(self, action: str | Message) -> tuple[list[Message], float, bool, bool, Info]:
        if not self._running:
            raise gym.error.ResetNeeded("the episode is over: call reset()")
        self._recording = replace(self._recording, actions=(*self._recording.actions, action))
        step = self._act(self._parse(action))
        self.transcript = Transcript(self.transcript.task, (*self.transcript.steps, step))
        terminated = step.action.answer is not None
        truncated = not terminated and len(self.transcript.steps) >= self.options.max_turns

        rewards = dict.fromkeys(self.rubric.parts, 0.0) | self.rubric.score(self.transcript, "turn")
        info: Info = {"rewards": rewards, "invalid": step.invalid}
        if terminated or truncated:
            ending = self.conclude()
            info |= ending | {"rewards": rewards | ending["rewards"]}
        chat = self._messages if self.lends_its_chat else copied(self._messages)
        return chat, sum(info["rewards"].values()), terminated, truncated, info

    def conclude(self) -> Info:
        """End the episode where it stands, and score its outcome."""
        self._running = False
        self.transcript = replace(self.transcript, score=self.own_score())
        self.transcript = replace(self.transcript, solved=self.solved())
        return {
            "rewards": self.rubric.score(self.transcript, "outcome"),
            "success": self.transcript.solved,
            "metrics": self.metrics(),
        }

    def snapshot(self) -> Any:
        """The state of a running episode, for `restore` on this or an equal environment."""
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset()")
        generator = self.np_random.bit_generator.state
        return _Snapshot(self._recording, self.transcript, tuple(self._messages), generator)

    def restore(self, snapshot: Any) -> None:
        """Go back to a snapshot, by playing its actions again unless `stateless`."""
        recording = snapshot.recording
        if self.stateless:
            self._recording, self.transcript, self._running = recording, snapshot.transcript, True
            self._messages = list(snapshot.messages)
            self.np_random.bit_generator.state = snapshot.generator
            return
        self.np_random.bit_generator.state = recording.generator
        self.reset(seed=recording.seed, options=recording.options)
        for action in recording.actions:
            if self._running:
                self.step(action)
        if tuple(self._messages) != snapshot.messages:
            raise EnvFailure(
                f"{type(self).__name__} replied differently when its actions were played again; "
                "give it a snapshot() and restore() of its own"
            )

    def render(self) -> Any:
        if self.render_mode != "ansi":
            return None
        return "\n".join(f"{m['role']}: {actions.message_text(m)}" for m in self._messages)

    def _tasks_of_split(self) -> Sequence[Task]:
        return select_split(self.load_tasks(), self.options.split, self.options.test_fraction)

    def _prepared(self, task: Task) -> Task:
        """With whatever is too slow to work out for every task in advance."""
        return task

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

    def _system_prompt(self) -> str:
        lines = [self.instructions]
        if self.options.think:
            lines.append(f"Begin each turn with {actions.THINK}...{actions.END_THINK}")
        lines += [tool.usage for tool in self._toolbox.tools.values()]
        lines.append(f"When you know, reply {self.answer_form}")
        return "\n".join(lines)

    def _after_thinking(self, thought: str, action: str) -> str:
        """A demonstrator's turn, with its thought if the options ask for one."""
        thinking = actions.THINK + thought + actions.END_THINK if self.options.think else ""
        return thinking + action

    def _parse(self, given: str | Message) -> Action:
        return actions.parse_action(given)

    def _run(self, call: ToolCall) -> ToolResult:
        """A call that the journal holds gets the reply that it got before."""
        if not (entry := self.journal and self.journal.recall("result")):
            result = self._toolbox.run(call)
            if self.journal:
                value = None if call.name in self.repeatable_tools else _as_json(result.value)
                own = {"text": result.text, "ok": result.ok, "exception": result.exception}
                self.journal.write("result", own | {"value": value})
            return result
        shown = {key: entry[key] for key in ("text", "ok", "exception") if key in entry}
        if call.name in self.repeatable_tools:
            return replace(self._toolbox.run(call), **shown)
        return ToolResult(
            call, value=self._revived(entry["value"]) if entry["ok"] else None, **shown
        )

    def _revived(self, value: Any) -> Any:
        """What a tool returned, from its JSON."""
        return value

    def _act(self, action: Action) -> Step:
        results = tuple(map(self._run, action.calls))
        ids = actions.call_ids(action, len(self.transcript.steps))
        self._messages.append(actions.as_message(action, ids))
        for call_id, result in zip(ids, results, strict=True):
            self._messages.append({"role": "tool", "tool_call_id": call_id, "content": result.text})
        if action.error:
            self._messages.append({"role": "user", "content": f"Error: {action.error}"})
        return Step(action, results)


def _as_json(value: Any) -> Any:
    try:
        return to_jsonable_python(value, fallback=str)
    except ValueError:
        return str(value)


def copied(data: Any) -> Any:
    """For JSON-like data, several times faster than `deepcopy`."""
    if isinstance(data, dict):
        return {key: value if type(value) is str else copied(value) for key, value in data.items()}
    return [copied(value) for value in data] if isinstance(data, list) else data


def select_split(tasks: Sequence[Task], split: str, test_fraction: float) -> Sequence[Task]:
    """The tasks of one split, in their order.

    The split follows a hash of the question, so no seed or row order moves it, and copies of a
    question stay on one side.
    """
    if split == "all":
        return tasks
    held_out = _held_out(tuple(task.question for task in tasks), test_fraction)
    return tuple(t for t, out in zip(tasks, held_out, strict=True) if out == (split == "test"))


@lru_cache(maxsize=4)  # a batch makes many copies of one environment
def _held_out(questions: tuple[str, ...], test_fraction: float) -> list[bool]:
    keys = list(map(question_key, questions))
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise UsageError("holding tasks out takes at least 2 different questions; the data has 1")
    count = min(max(1, round(test_fraction * len(distinct))), len(distinct) - 1)
    return [key < distinct[count] for key in keys]


class _TextSpace(gym.Space[_T]):
    """Unlike the Text space of Gymnasium, it holds any script."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> _T:
        if mask is not None or probability is not None:
            raise ValueError(f"{self!r} cannot be sampled under a mask")
        length = self.np_random.integers(1, 32)
        return self._holding("".join(self.np_random.choice(_SAMPLE_CHARACTERS, length)))

    @abstractmethod
    def _holding(self, text: str) -> _T: ...

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ChatSpace(_TextSpace[list[Message]]):
    """Lists of OpenAI-style messages."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, list) and all(map(_is_message, x))

    def _holding(self, text: str) -> list[Message]:
        return [{"role": "user", "content": text}]


class ReplySpace(_TextSpace[str | Message]):
    """The assistant's text, or its message."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or (_is_message(x) and x["role"] == "assistant")

    def _holding(self, text: str) -> str:
        return text


def _is_message(x: Any) -> bool:
    return (
        isinstance(x, dict) and x.get("role") in _ROLES and isinstance(x.get("content"), str | None)
    )
