"""An environment whose episodes are played on workers."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, cast

from mtrl.rollouts.host import EpisodeHost
from mtrl.rollouts.pool import Member
from mtrl.rollouts.recipes import EnvRecipe
from mtrl.rollouts.remote.cluster import actors_on
from mtrl.rollouts.remote.host import RemoteHost
from mtrl.rollouts.remote.placement import Placement
from mtrl.rollouts.remote.shipping import package_of
from mtrl.rollouts.remote.worker import digest_of


class RemoteMember(Member):
    """Its first copy stays here, for the tasks, the judges and the warm-up's demonstrations."""

    def __init__(self, *fields: Any, count: int, address: str | None):
        super().__init__(*fields)
        self._count, self._address, self._stack = count, address, ExitStack()

    @contextmanager
    def lend(self, in_a_thread: bool, repeatable: bool = False) -> Iterator[EpisodeHost]:
        overlaps = in_a_thread or self.env.slow_tools or not repeatable
        host = RemoteHost(self._placement, in_a_thread, overlaps)
        try:
            yield host
        finally:
            host.clean_up()

    def disconnect(self) -> None:
        self._stack.close()

    @cached_property
    def _placement(self) -> Placement:
        """Ray starts with the first episode, since many pools are made only for their tasks."""
        package = package_of(cast(EnvRecipe, self.make), with_files=bool(self._address))
        actors = self._stack.enter_context(actors_on(self._count, self._address))
        if self.env.max_parallel:  # a service's limits are counted within one process
            actors = actors[:1]
        placement = Placement(actors, package, digest_of(self.env.tasks))
        return self._stack.enter_context(closing(placement))
