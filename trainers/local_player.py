"""A model that mtrl loads itself, as `eval` plays it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from mtrl.config import EvalConfig
from mtrl.models.loading import pick_device
from mtrl.models.ranks import join
from mtrl.rollouts.batch import Rollouts
from mtrl.trainers.arena import Request
from mtrl.trainers.model_sources import load_cast
from mtrl.trainers.serving import SERVER_LOG, SEVERAL_MODELS, served_arena, server_for
from mtrl.trainers.splits import roles_with_a_policy
from mtrl.trainers.team_arena import arena_for
from mtrl.types import Episode


@contextmanager
def local_player(
    env: str, config: EvalConfig, rollouts: Rollouts, journals: Path | None
) -> Iterator[Callable[..., list[Episode]]]:
    ranks = join(pick_device(config.device))
    choice = server_for(config, ranks, _obstacle_to_a_server(env, config), helps=True)
    cast = load_cast(env, config, ranks=ranks)
    served = None

    def play(
        own: EvalConfig,
        tasks: Sequence[int],
        seed: Sequence[int],
        name: str,
        advance: Callable[..., None],
    ) -> list[Episode]:
        if served:
            served.set_limits(own)
        arena = served or arena_for(own, cast)
        arena.journals = journals
        if journals:  # the first rank may not have got so far
            journals.mkdir(parents=True, exist_ok=True)
        return arena.play(
            Request(
                rollouts, tasks, own.samples, seed, own.temperature, on_finished=advance, name=name
            )
        )

    with ExitStack() as stack:
        if choice:
            folder, [policy] = Path(ranks.once(lambda: mkdtemp(prefix="mtrl-"))), cast.values()
            served = stack.enter_context(
                served_arena(choice, config, policy, folder / "weights", folder / SERVER_LOG)
            )
        yield play
    if served and ranks.is_first:  # after a failure the log stays, since the message names it
        shutil.rmtree(folder, ignore_errors=True)


def _obstacle_to_a_server(env: str, config: EvalConfig) -> str | None:
    if config.against and not config.against_url:
        return "it serves one model, so it does not go with against"
    return SEVERAL_MODELS if len(roles_with_a_policy(env, config)) > 1 else None
