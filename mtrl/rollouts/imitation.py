"""Where a whole group fails, it gets its task's demonstration to learn from (arXiv 2509.04419)."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtrl.chat.renderers.base import Renderer
from mtrl.rollouts.demonstrations import Demos
from mtrl.rollouts.pool import EnvPool
from mtrl.types import Episode, turns_within


@dataclass(frozen=True)
class Imitation:
    """An expert plays in the group's own worker. A stored chat is added afterwards."""

    demos: Demos
    envs: EnvPool
    renderer: Renderer
    max_tokens: int | None

    def may_ask_the_expert(self, task: int) -> bool:
        member = self.envs.member_of(task)
        sources = zip(self.envs.members, self.demos.parts, strict=False)
        number = task - member.numbers.start
        return any(each is member and part.may_ask_the_expert(number) for each, part in sources)

    def add_a_stored_chat(self, group: Sequence[Episode], task: int) -> None:
        scored = [episode for episode in group if episode.turns and not episode.failure]
        has_failed = scored and not any(episode.success for episode in group)
        if has_failed and (chat := self.demos.parts[0].stored_for(self.envs.tasks[task])):
            turns = self.renderer.turns(chat, chat.tools)
            scored[0].demonstration = turns_within(turns, self.max_tokens)
