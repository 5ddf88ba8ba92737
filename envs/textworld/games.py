"""Making TextWorld's games, and running them in its interpreter."""

import re
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from threading import RLock
from typing import Any

from filelock import FileLock

from mtrl.errors import SetupError, warn_once
from mtrl.files.atomic import atomic_folder
from mtrl.files.cache import cache_folder

ATTEMPTS = 8
"""Not every seed gives a quest, so each game owns so many seeds in a row."""
_REMEMBERED_SCENES = 20_000
_GAME_FILE = "game.z8"
_textworld = RLock()  # its parsers are global, and episodes may run in threads


@dataclass(frozen=True)
class GameSpec:
    """What `tw-make custom` makes of these sizes, with the first seed from `seed` that works."""

    rooms: int
    objects: int
    quest_length: int
    seed: int

    @property
    def size(self) -> str:
        return f"w{self.rooms}-o{self.objects}-q{self.quest_length}"

    def file(self) -> Path:
        folder = cache_folder() / "textworld" / version("textworld") / f"{self.size}-{self.seed}"
        if not folder.is_dir():
            warn_once(
                "Note: TextWorld takes a second or two to make each game when it is first played. "
                f"The games are kept in {folder.parent}."
            )
            try:
                folder.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(folder.with_suffix(".lock")):
                    if not folder.is_dir():
                        self._make(folder)
            except OSError as error:
                raise SetupError(f"cannot make a game in {folder.parent}: {error}") from error
        return folder / _GAME_FILE

    def _make(self, folder: Path) -> None:
        import textworld
        from textworld.generator import QuestGenerationError

        for seed in range(self.seed, self.seed + ATTEMPTS):
            options = textworld.GameOptions()
            options.seeds, options.nb_rooms, options.nb_objects = seed, self.rooms, self.objects
            chain = options.chaining
            chain.min_length = chain.max_length = chain.max_depth = self.quest_length
            chain.max_breadth = 5  # as tw-make has it
            try:
                game = textworld.generator.make_game(options)
            except QuestGenerationError:
                continue
            with atomic_folder(folder) as draft:
                options.path = str(draft / _GAME_FILE)
                textworld.generator.compile_game(game, options)
                (draft / _GAME_FILE).with_suffix(".ni").unlink()  # the source, which nothing reads
            return
        raise SetupError(
            f"TextWorld finds no quest of {self.quest_length} steps in {self.rooms} rooms with "
            f"{self.objects} objects; change one of those"
        )


@dataclass(frozen=True)
class GameState:
    """A game after some commands."""

    text: str
    won: bool
    solution: tuple[str, ...]
    """Commands that win from here. There are none once the game is won, or cannot be."""
    admissible: tuple[str, ...]
    verbs: frozenset[str]


_scenes: dict[tuple[GameSpec, tuple[str, ...]], GameState] = {}


class Interpreter:
    """Games are deterministic, so the episodes of a group share the scenes that they all reach."""

    def __init__(self) -> None:
        self._running: Any = None
        self._game: GameSpec | None = None
        self._commands: tuple[str, ...] = ()

    def scene(self, game: GameSpec, commands: tuple[str, ...]) -> GameState:
        with _textworld:
            if (game, commands) not in _scenes:
                _scenes[game, commands] = _scene_of(self._state_after(game, commands), commands)
                if len(_scenes) > _REMEMBERED_SCENES:
                    del _scenes[next(iter(_scenes))]  # the oldest
            return _scenes[game, commands]

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
        self._running = self._game = None

    def _state_after(self, game: GameSpec, commands: tuple[str, ...]) -> Any:
        import textworld

        done = self._commands
        if self._game != game or commands[: len(done)] != done:
            self.close()
            wanted = textworld.EnvInfos(policy_commands=True, admissible_commands=True)
            with warnings.catch_warnings():  # Jericho knows only published games by name
                warnings.filterwarnings("ignore", "Game .* is not fully supported")
                self._running, done = textworld.start(str(game.file()), wanted), ()
            self._running.seed(1)
            self._state = self._running.reset()
        self._game = None  # until it is known to be in step
        for command in commands[len(done) :]:
            self._state = self._running.step(command)[0]
        self._game, self._commands = game, commands
        return self._state


def _scene_of(state: Any, commands: tuple[str, ...]) -> GameState:
    """Without the title's ASCII art, the prompt and the status line."""
    text = state.feedback.rpartition("\n>")[0] or state.feedback
    text = text if commands else text.rpartition("$$")[2]
    return GameState(
        re.sub(r"\s*\n\s*", "\n", text).strip(),
        bool(state.won),
        () if state.won or state.lost else tuple(state.policy_commands),
        tuple(state.admissible_commands),
        frozenset(state.verbs),
    )
