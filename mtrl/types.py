"""The vocabulary that environments, rubrics, rollouts and trainers share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, Literal

Message = dict[str, Any]
"""An OpenAI-style chat message."""
ROLES = ("system", "user", "assistant", "tool")
Tools = Sequence[dict[str, Any]]
"""OpenAI-style function schemas."""


def copied(data: Any) -> Any:
    """For JSON-like data, several times faster than `deepcopy`."""
    if isinstance(data, dict):
        return {key: value if type(value) is str else copied(value) for key, value in data.items()}
    return [copied(value) for value in data] if isinstance(data, list) else data


class Conversation(list[Message]):
    """Messages to imitate, with the tools that they may call."""

    def __init__(self, messages: Iterable[Message], tools: Tools = ()):
        super().__init__(messages)
        self.tools = tools


@dataclass(frozen=True, slots=True)
class Passage:
    title: str
    text: str


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    question: str = ""
    answers: tuple[str, ...] = ()
    """Any of these is right."""
    evidence: tuple[Passage, ...] = ()
    """The text that supports the answer, where the data says so."""
    kind: str = ""
    """Batches hold each kind in proportion, and scores are also given by kind."""
    info: dict[str, Any] = field(default_factory=dict, kw_only=True, hash=False)
    """Whatever else the environment or its rubric needs. The policy is not shown it."""
    messages: Sequence[Message] = field(default=(), kw_only=True, hash=False)
    """An opening chat, in place of the question."""

    def __post_init__(self) -> None:
        if self.messages and not self.question:  # tasks are split and recognised by it
            said = (str(m.get("content") or "") for m in self.messages if m["role"] != "system")
            object.__setattr__(self, "question", "\n".join(said))

    @property
    def shared_context(self) -> str:
        """The name of a long text that its prompt shares with other tasks', such as a schema."""
        return ""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Action:
    """An assistant turn, parsed. With no `calls`, `answer` or `error`, it is a plain reply."""

    text: str
    preamble: str = ""
    """Thinking and prose before the calls."""
    calls: tuple[ToolCall, ...] = ()
    answer: str | None = None
    error: str | None = None
    tidy: bool = False
    """It is not empty, its tags pair up, and nothing trails its calls."""
    cut_off: bool = field(default=False, kw_only=True)
    """A token limit ended it."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    call: ToolCall
    text: str
    """What the policy is shown."""
    ok: bool
    value: Any = None
    """What the tool returned."""
    exception: str = ""
    """One that the tool raised and did not mean for the policy, with its file and line."""
    malformed: bool = field(default=False, kw_only=True)
    """The call named no tool, or its arguments did not fit the tool's schema."""


@dataclass(frozen=True, slots=True)
class Step:
    action: Action
    results: tuple[ToolResult, ...] = ()
    role: str = ""
    reply: str | None = field(default=None, kw_only=True)
    """The user's message that followed."""
    reward: float = field(default=0.0, kw_only=True)
    """That of an environment which rewards its own steps."""

    @property
    def tool_ran(self) -> bool:
        return any(result.ok for result in self.results)

    @property
    def malformed(self) -> bool:
        return self.action.error is not None or any(result.malformed for result in self.results)

    @property
    def invalid(self) -> bool:
        """It neither ran a tool, nor answered, nor got the user's reply."""
        return not self.tool_ran and self.action.answer is None and self.reply is None


@dataclass(frozen=True, slots=True)
class Transcript:
    """An episode so far, as a reward function sees it. A turn reward scores the last step."""

    task: Task
    steps: tuple[Step, ...] = ()
    solved: bool | None = None
    """The environment's verdict, once the episode is over."""
    role: str = ""
    """In a game, the one whose outcome is being scored."""
    score: float | None = None
    """At the end, that of an environment which scores itself."""

    @property
    def answer(self) -> str | None:
        return self.steps[-1].action.answer if self.steps else None


@dataclass(frozen=True, slots=True)
class Usage:
    """What judges spent."""

    calls: int = 0
    cached: int = 0
    tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) - getattr(other, name) for name in self.__slots__))

    def figures(self) -> dict[str, float]:
        """As metrics; none if no judge was asked."""
        asked = self.calls or self.cached
        return {f"judge_{name}": getattr(self, name) for name in self.__slots__ if asked}


AGENT, ENVIRONMENT = "the agent", "the environment"
Verdicts = dict[str, dict[str, float]]
"""For each judged part, its probability of yes to each question."""
Mask = bytes | int | None
"""What a grammar allows: a bit for each token, or the only token, or anything."""
TurnStop = Literal["end_of_turn", "action_closed", "token_limit"]
Ending = Literal[
    "terminated",
    "turn_limit",
    "turn_tokens",
    "episode_tokens",
    "context_tokens",
    "seconds",
    "cost",
    "segment",
    "failed",
]
"""After a `segment`, the episode goes on in another record."""


@dataclass(slots=True)
class Turn:
    """One sampled turn. Only `ids` came from the policy, and only they carry loss."""

    prompt_ids: list[int]
    """Tokens added since the previous turn; the whole context if `new_context`."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    new_context: bool = False
    text: str = ""
    stop: TurnStop = "end_of_turn"
    rewards: dict[str, float] = field(default_factory=dict)
    """The rubric's per-turn parts, weighted."""
    got_reply: bool = False
    """The environment answered with a tool result or an error."""
    invalid: bool = False
    raised: list[str] = field(default_factory=list, kw_only=True)
    """The reward functions that raised on it."""
    malformed: bool = field(default=False, kw_only=True)
    """It could not be read, or one of its calls did not fit its tool."""
    advantage: float | None = None
    """None where no credit was given: held-out, failed and excluded episodes, and copied turns."""
    token_advantages: list[float] | None = None
    """Where credit is given by token; `advantage` is then their mean."""
    copied: bool = False
    """It was sampled in the episode that this one branched from, or is an expert's prefix."""
    weight: float = field(default=1.0, kw_only=True)
    """Of its loss. It differs from 1 only with branching."""
    expert_ids: list[int] | None = field(default=None, kw_only=True)
    """For DAgger: the turn that the expert would have taken in its place."""
    forced: list[tuple[int, list[int]]] = field(default_factory=list)
    """Tokens that closed its thinking, each run of them after so many of `ids`."""
    thinking_tokens: int = 0
    """Those of `ids` that counted against a thinking budget."""
    verdicts: Verdicts = field(default_factory=dict)
    version: int | None = None
    """The training steps that the weights which sampled it had had."""
    tool_calls: list[tuple[str, str]] = field(default_factory=list)
    """For each call that returned or raised: the tool's name, and its exception or ""."""
    order: int | None = None
    """In a game: its place among the turns of all roles."""
    request: list[Message] | None = None
    """An outside agent's messages after the `parent`, unless they only answer the turn before."""
    parent: int | None = None
    """With a `request`: the turn that it goes on from; None if it holds a whole new chat."""
    tools: list[dict[str, Any]] | None = field(default=None, kw_only=True)
    """An outside agent's, where they are not those of the turn before."""
    grammar: str | None = field(default=None, kw_only=True)
    """What it was sampled under, in Lark. The trainer rebuilds the sampler's masks from it."""

    @property
    def spoken(self) -> list[int]:
        """The turn as it stands in the context: `ids`, with the forced tokens among them."""
        spoken = list(self.ids)
        for after, ids in reversed(self.forced):
            spoken[after:after] = ids
        return spoken

    def positions(self, start: int) -> list[int]:
        """Where each of `ids` stands, if `spoken` begins at `start`."""
        positions = list(range(start, start + len(self.ids)))
        for after, ids in self.forced:
            positions[after:] = (position + len(ids) for position in positions[after:])
        return positions

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())


@dataclass(slots=True)
class Episode:
    task_id: str
    group: int
    """Episodes of one batch with the same `group` played the same task."""
    kind: str = ""
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    outcome: dict[str, float] = field(default_factory=dict)
    """The rubric's outcome parts, weighted."""
    success: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    ending: Ending = "terminated"
    failure: str | None = None
    next_turn: Turn | None = None
    """If it was truncated: the turn that would have come next, as a prompt with no `ids`."""
    verdicts: Verdicts = field(default_factory=dict)
    judging: Usage = field(default_factory=Usage)
    first_turn: int = 0
    """For a segment: the turns before it."""
    role: str = ""
    """In a game, each role has a record of its own."""
    member: int = 0
    """Its number within its group, which its roles and segments share."""
    trunk: int | None = field(default=None, kw_only=True)
    """For a branch, the `member` that it branched from."""
    expert_turns: int = field(default=0, kw_only=True)
    """The turns that the expert took for it, because its group had failed without help."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    env: str = ""
    """In a mixture, the name of its environment."""
    given_turns: int = 0
    """The assistant's messages in the task's opening chat. They were not sampled."""
    answers: list[str] = field(default_factory=list)
    """The task's right answers, for whoever reads the episode."""
    errors: dict[str, str] = field(default_factory=dict, kw_only=True)
    """What raised on the policy's output, by its source: `AGENT`, `ENVIRONMENT` or a reward."""
    late_rewards: dict[int, dict[str, float]] = field(default_factory=dict, kw_only=True)
    """For a segment: what has since been added to earlier segments' turns, by their numbers."""
    question: str = field(default="", kw_only=True)
    """The beginning of the task's question, which the first message may bury."""
    partner_turns: list[tuple[int, str, str]] = field(default_factory=list, kw_only=True)
    """In a game with a fixed partner: the policy's turns before each, its role, and its text."""
    demonstration: list[Turn] = field(default_factory=list, kw_only=True)
    """On one episode of a group in which all failed: the turns that the policy imitates."""
    task_weight: int = field(default=1, kw_only=True)
    """The tasks that its own stands for in a step's means, since others like it were skipped."""

    def sampled_messages(self) -> Iterator[tuple[Message, bool]]:
        """Each message, and whether it is one of the policy's turns."""
        seen = 0
        for message in self.messages:
            seen += (is_a_turn := message["role"] == "assistant")
            yield message, is_a_turn and seen > self.given_turns

    @property
    def outcome_reward(self) -> float:
        return sum(self.outcome.values())

    @property
    def reward(self) -> float:
        return self.outcome_reward + sum(turn.reward for turn in self.turns)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.ids) for turn in self.turns if not turn.copied)

    def contexts(self) -> Iterator[list[Turn]]:
        """Runs of turns in which each continues the tokens of the one before."""
        return contexts_of(self.turns)


def unaided(episodes: Iterable[Episode]) -> list[Episode]:
    """Those that measure the policy, because no expert began them."""
    return [episode for episode in episodes if not episode.expert_turns]


def contexts_of(turns: Iterable[Turn]) -> Iterator[list[Turn]]:
    run: list[Turn] = []
    for turn in turns:
        if turn.new_context and run:
            yield run
            run = []
        run.append(turn)
    if run:
        yield run


def turns_within(turns: Sequence[Turn], tokens: int | None) -> list[Turn]:
    """The first turns of one context, as far as they fit whole."""
    ends = accumulate(len(turn.prompt_ids) + len(turn.ids) for turn in turns)
    return [turn for turn, end in zip(turns, ends, strict=True) if not tokens or end <= tokens]


def context_ids(earlier: Sequence[Turn], turn: Turn) -> list[int]:
    """The tokens that a turn is sampled after."""
    pieces = [turn.prompt_ids]
    for before in reversed(earlier):
        if turn.new_context:
            break
        pieces += before.spoken, before.prompt_ids
        turn = before
    return list(chain.from_iterable(reversed(pieces)))
