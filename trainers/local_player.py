"""A model in this process, as `eval` plays it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from mtrl.config import EvalConfig
from mtrl.models.loading import pick_device
from mtrl.models.ranks import join
from mtrl.rollouts.batch import Rollouts
from mtrl.trainers.arena import Request
from mtrl.trainers.model_sources import load_cast
from mtrl.trainers.team_arena import arena_for
from mtrl.types import Episode


def local_player(
    env: str, config: EvalConfig, rollouts: Rollouts, journals: Path | None
) -> Callable[..., list[Episode]]:
    cast = load_cast(env, config, ranks=join(pick_device(config.device)))

    def play(
        own: EvalConfig,
        tasks: Sequence[int],
        seed: Sequence[int],
        name: str,
        advance: Callable[..., None],
    ) -> list[Episode]:
        arena = arena_for(own, cast)
        arena.journals = journals
        if journals:  # the first rank may not have got so far
            journals.mkdir(parents=True, exist_ok=True)
        return arena.play(
            Request(
                rollouts, tasks, own.samples, seed, own.temperature, on_finished=advance, name=name
            )
        )

    return play
