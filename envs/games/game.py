"""A chat environment in which roles take turns, each with a chat and tools of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from mtrl.config.base import PathText, import_callable
from mtrl.envs.core.chat_env import ChatEnv, GymStep, Info
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.partners import partner
from mtrl.envs.tools.functions import Toolbox
from mtrl.errors import UsageError, unknown
from mtrl.files.records import is_url
from mtrl.rewards.dialogue import Said
from mtrl.types import Action, Message, Step, copied

_Turn = tuple[bool, bool, Info]
SCRIPTED = "scripted"


class GameOptions(ChatOptions):
    partners: dict[str, PathText] = Field(default_factory=dict)
    """Roles that the environment plays itself: scripted, a model, or URL#model of a server."""


class Game(ChatEnv):
    """A role keeps the floor until a tool of its own returns `Said`, which the next role hears.

    `step` acts for the role in `info["role"]`, and returns the chat of the one to act next. With
    all roles but one among the `partners`, it is an ordinary environment.
    """

    Options = GameOptions
    options: GameOptions
    runs_its_own_calls = True
    roles: ClassVar[tuple[str, ...]]
    """In their order of speaking."""

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        partners = self.options.partners
        for role in partners:
            if role not in self.roles:
                raise UsageError(unknown("role", role, self.roles))
        self.players = [role for role in self.roles if role not in partners]
        if not self.players:
            raise UsageError("partners: every role is taken, and none is left to play")
        self._partners = {role: partner(s) for role, s in partners.items() if s != SCRIPTED}
        self.slow_tools = self.slow_tools or any(map(is_url, partners.values()))
        self._toolboxes = {role: Toolbox(self.tools_of(role), self.options) for role in self.roles}
        self.role = self._player = self.players[0]

    def tools_of(self, role: str) -> Sequence[Callable[..., Any]]:
        raise NotImplementedError

    def briefing(self, role: str) -> tuple[str, str]:
        """Its instructions, and what it alone is told of the task."""
        raise NotImplementedError

    def may_answer(self, role: str) -> bool:
        """An answer ends the game."""
        return True

    def chat_of(self, role: str) -> list[Message]:
        return copied(self._chats[role])  # type: ignore[no-any-return]

    def tool_schemas(self, role: str | None = None) -> list[dict[str, Any]]:
        return copied(self._toolboxes[role or self.role].schemas)  # type: ignore[no-any-return]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], Info]:
        _, info = super().reset(seed=seed, options=options)
        self._chats = {role: self._opening(role) for role in self.roles}
        self._player = self.players[0]
        self._set_role(self.roles[0])
        self._early_end = self._let_partners_play()
        return self.chat_of(self.role), info | self._role_info()

    def step(self, action: str | Message) -> GymStep:
        if not (ended := self._early_end):
            return super().step(action)
        # A partner ended the game before the player's first turn.
        self._early_end, (terminated, truncated, info) = None, ended
        rewards = dict.fromkeys(self.rubric.parts, 0.0) | info["outcomes"][self._player]
        info |= self._role_info() | {"rewards": rewards}
        return self.chat_of(self.role), sum(rewards.values()), terminated, truncated, info

    def conclude(self) -> Info:
        self.transcript = replace(self.transcript, role=self._player)
        info = super().conclude()
        outcomes = {self._player: dict(info["rewards"])} | {
            role: self.rubric.score(replace(self.transcript, role=role), "outcome")
            for role in self.players
            if role != self._player
        }
        return info | {"outcomes": outcomes, "chats": {r: self.chat_of(r) for r in self.players}}

    def _role_info(self) -> Info:
        return {"role": self.role, "tools": self.tool_schemas(self.role)}

    def _opening(self, role: str) -> list[Message]:
        instructions, task = self.briefing(role)
        lines = [instructions, *self._request_to_think()]
        lines += [f"To end, reply {self.answer_form}"] * self.may_answer(role)
        return [{"role": "system", "content": "\n".join(lines)}, {"role": "user", "content": task}]

    def _set_role(self, role: str) -> None:
        self.role, self._messages = role, self._chats[role]
        self.call_runner.toolbox = self._toolboxes[role]

    def _take_turn(self, action: str | Message) -> _Turn:
        """A player's move, and those of the partners that follow it."""
        self._player, heard = self.role, len(self._messages)
        terminated, truncated, info = self._move(action)
        if len(self.players) > 1:
            info["new_messages"] = copied(self._chats[self._player][heard:])
        if not (terminated or truncated) and (ended := self._let_partners_play()):
            terminated, truncated, ending = ended
            info = ending | info | {"rewards": info["rewards"] | ending["outcomes"][self._player]}
        return terminated, truncated, info | self._role_info()

    def _move(self, action: str | Message) -> _Turn:
        terminated, truncated, info = super()._take_turn(action)
        said = [r.value for r in self.transcript.steps[-1].results if isinstance(r.value, Said)]
        if said:
            listener = self.roles[(self.roles.index(self.role) + 1) % len(self.roles)]
            self._chats[listener].append(
                {"role": "user", "content": f"{self.role}: {said[-1].text}"}
            )
            self._set_role(listener)
        if (terminated or truncated) and self.role not in self.players:
            self._set_role(self._player)  # or the last observation would be a partner's
        return terminated, truncated, info

    def _let_partners_play(self) -> _Turn | None:
        """How the game ended, if it did."""
        while self.role not in self.players:
            terminated, truncated, info = self._move(self._partners_action())
            if terminated or truncated:
                return terminated, truncated, info
        return None

    def _partners_action(self) -> str:
        if self.role not in self._partners:
            return self.demonstrate()
        journal = self.call_runner.journal
        if (action := journal and journal.recall("partner")) is None:
            action = self._partners[self.role](self.chat_of(self.role), self.tool_schemas())
            if journal:
                journal.write("partner", action)
        return str(action)

    def on_action(self, action: Action) -> Step:
        step = super().on_action(action)
        if step.action.answer is not None and not self.may_answer(self.role):
            step = Step(Action(action.text, error=f"The {self.role} cannot answer: call a tool."))
        return replace(step, role=self.role)


def roles_in(env: str | Callable[..., Any]) -> tuple[str, ...]:
    """The roles of the game that `env` names. Any other environment has none."""
    found = import_callable(env)
    return found.roles if isinstance(found, type) and issubclass(found, Game) else ()
