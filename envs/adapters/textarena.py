"""`mtrl/textarena`: a one-player game of TextArena."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from threading import Lock

from pydantic import Field

from mtrl.config.base import require_extra
from mtrl.envs.core.chat_env import ChatEnv
from mtrl.envs.core.options import GeneratedOptions
from mtrl.envs.tools.functions import ToolError
from mtrl.errors import SetupError, UsageError, unknown
from mtrl.text import encodable
from mtrl.types import Message, Task

_MAX_MOVE_CHARS = 2000
_global_random = Lock()


class ArenaOptions(GeneratedOptions):
    game: str = "GuessTheNumber-v0"
    """The name of a one-player game."""
    size: int = Field(500, ge=2, le=1_000_000)
    """The number of tasks, each of which is one seed of the game."""


class TextArena(ChatEnv):
    """A turn's text, without its thinking, is the move."""

    Options = ArenaOptions
    options: ArenaOptions

    def load_tasks(self) -> Sequence[Task]:
        require_extra("textarena", "mtrl/textarena")
        from textarena.envs.registration import ENV_REGISTRY

        if (game := self.options.game) not in ENV_REGISTRY:
            raise UsageError(unknown("game", game, ENV_REGISTRY))
        return [Task(str(seed), f"{game} {seed}", ()) for seed in range(self.options.size)]

    def on_reset(self) -> None:
        import textarena

        seed = int(self.transcript.task.id)
        self._random, self._seen, self._reward = random.Random(seed).getstate(), "", 0.0
        try:
            with self._with_its_generator():
                self._game = textarena.make(self.options.game)
                self._game.reset(num_players=1, seed=seed)
        except Exception as error:  # a game says no in its own way
            raise SetupError(
                f"{self.options.game} does not start with one player: {error}"
            ) from error

    def opening_messages(self) -> list[Message]:
        asked = [{"role": "system", "content": line} for line in self._request_to_think()]
        return [*asked, {"role": "user", "content": self._news()}]

    def own_score(self) -> float:
        return self._reward

    def solved(self) -> bool:
        return self._reward >= 1

    def on_reply(self, text: str) -> str | None:
        move = text[-_MAX_MOVE_CHARS:]
        try:
            with self._with_its_generator():
                done, _ = self._game.step(move)
        except Exception as error:
            raise ToolError(f"{error!r:.200}") from error
        if not done:
            return self._news()
        reward = (self._game.close()[0] or {}).get(0)
        # Countdown gives its complaint about an invalid move in place of a number.
        self._reward = float(reward) if isinstance(reward, Real) else 0.0
        return None

    def _news(self) -> str:
        """Most games repeat all that came before."""
        with self._with_its_generator():
            seen, self._seen = self._seen, str(self._game.get_observation()[1])
        return encodable(self._seen.removeprefix(seen).strip())

    @contextmanager
    def _with_its_generator(self) -> Iterator[None]:
        """TextArena draws from the global one, which other episodes and the user share."""
        with _global_random:
            theirs = random.getstate()
            random.setstate(self._random)
            try:
                yield
            finally:
                self._random = random.getstate()
                random.setstate(theirs)
