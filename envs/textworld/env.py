"""The environment: one command a turn, and the game's own reply."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, model_validator

from mtrl.config.base import require_extra
from mtrl.envs.command_env import CommandEnv, refused
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.textworld.games import ATTEMPTS, GameSpec, GameState, Interpreter
from mtrl.types import Action, Step, Task

_MOST_GAMES = 20_000
_RULES = "You are playing a text adventure. Reply with one command, such as: open chest"
_PLAIN_WORDS = re.compile(r"[a-z0-9' -]{1,120}")
_JOINING_WORDS = {"and", "then"}  # after them, the parser would take a second command
_NOT_A_COMMAND = "That is not one command of this game."


class TextWorldOptions(GeneratedOptions):
    rooms: int = Field(2, ge=1, le=50)
    """The rooms of each game."""
    objects: int = Field(3, ge=1, le=100)
    """The least number of objects in each game."""
    quest_length: int = Field(4, ge=1, le=30)
    """The steps of the quest. A few games can be won in fewer."""
    world_seed: int = Field(0, ge=0, le=10_000)
    """Each value gives other games, both to train on and to hold out."""
    train_games: int = Field(400, ge=1, le=_MOST_GAMES)
    """The games to train on. Each is made when it is first played, and then kept."""
    test_games: int = Field(100, ge=1, le=_MOST_GAMES)
    """The games that are held out."""
    max_turns: int = Field(8, ge=1)
    """The commands in an episode. By default it is twice quest_length."""
    show_commands: bool = False
    """List the admissible commands after each reply of the game."""

    @model_validator(mode="before")
    @classmethod
    def _twice_the_quest(cls, given: Any) -> Any:
        length = str(given.get("quest_length", ""))
        return {"max_turns": 2 * int(length), **given} if length.isdecimal() else given


class TextWorld(CommandEnv):
    Options = TextWorldOptions
    options: TextWorldOptions

    def __init__(self, *arguments: Any, **options: Any):
        require_extra("textworld", "mtrl/textworld")
        self._interpreter = Interpreter()
        super().__init__(*arguments, **options)

    def load_tasks(self) -> Sequence[Task]:
        return self._tasks(self.options.train_games, is_test=False)

    def load_test_tasks(self) -> Sequence[Task]:
        return self._tasks(self.options.test_games, is_test=True)

    def on_reset(self) -> None:
        self._game, self._commands = self._game_of(int(self.transcript.task.id)), tuple[str, ...]()
        self._scene = self._interpreter.scene(self._game, ())

    def opening(self) -> tuple[str, str]:
        return _RULES, self._shown()

    def on_command(self, command: str, action: Action) -> Step:
        if not _is_a_move(command, before := self._scene):
            return Step(refused(action, _NOT_A_COMMAND))
        self._commands += (command,)
        after = self._scene = self._interpreter.scene(self._game, self._commands)
        if not after.solution:
            self.end_episode(command)
            return Step(action, reward=1.0 if after.won else -1.0)
        # TextWorld's own intermediate reward, whose code fails where a quest cannot be finished.
        nearer = len(before.solution) - len(after.solution)
        return Step(action, reply=self._shown(), reward=float((nearer > 0) - (nearer < 0)))

    def solved(self) -> bool:
        return self._scene.won

    def demonstrate(self) -> str:
        return self.with_thought("The next step of the task.", self._scene.solution[0].lower())

    def cheats(self) -> Mapping[str, Sequence[str]]:
        solution = self._scene.solution
        return {
            "the whole solution in one turn": [". ".join(solution), " then ".join(solution)],
            "the interpreter's commands": ["undo", "restart", "tw-extra-infos", "score", "quit"],
        }

    def close(self) -> None:
        super().close()
        self._interpreter.close()

    def _tasks(self, count: int, is_test: bool) -> list[Task]:
        first = (2 * self.options.world_seed + is_test) * _MOST_GAMES
        seeds = (ATTEMPTS * number for number in range(first, first + count))
        size = self._game_of(0).size
        return [Task(str(seed), f"TextWorld {size}, seed {seed}") for seed in seeds]

    def _game_of(self, seed: int) -> GameSpec:
        return GameSpec(self.options.rooms, self.options.objects, self.options.quest_length, seed)

    def _shown(self) -> str:
        listed = f"\nCommands: {'; '.join(self._scene.admissible)}"
        return self._scene.text + listed * self.options.show_commands


def _is_a_move(command: str, scene: GameState) -> bool:
    """Nothing else reaches the interpreter, where `save` or `script` would write a file."""
    if command in map(str.lower, scene.admissible):
        return True
    words = command.split()
    is_plain = _PLAIN_WORDS.fullmatch(command) and not _JOINING_WORDS.intersection(words)
    return bool(is_plain) and words[0] in scene.verbs
