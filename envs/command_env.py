"""What text games share: each reply of the policy is one command, and no tool is called."""

from abc import ABC, abstractmethod

from mtrl.chat.actions import without_thinking
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.types import Action, Message, Step


class CommandEnv(ChatEnv, ABC):
    runs_its_own_calls = replayable = True

    @abstractmethod
    def opening(self) -> tuple[str, str]:
        """The rules, and what the player sees first."""

    @abstractmethod
    def on_command(self, command: str, action: Action) -> Step:
        """`command` is in lower case, with single spaces. The step's action is `action`."""

    def opening_messages(self) -> list[Message]:
        rules, scene = self.opening()
        rules = "\n".join([rules, *self._request_to_think()])
        return [{"role": "system", "content": rules}, {"role": "user", "content": scene}]

    def on_action(self, action: Action) -> Step:
        said = without_thinking(action.text) if action.answer is None else action.answer
        return self.on_command(as_command(said), Action(action.text, tidy=True))


def as_command(text: str) -> str:
    """Models like to quote a command, or to end it as a sentence."""
    return " ".join(text.lower().split()).strip("> .!\"'`*")


def refused(action: Action, reason: str) -> Action:
    """The turn is invalid, and the policy is told why."""
    return Action(action.text, error=reason)
