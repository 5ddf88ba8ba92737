"""Which demonstrations a step of RL imitates.

A group that fails gets that of its own task (arXiv 2509.04419). A model that has learned its task
from demonstrations also gets the next ones, since they cost less than groups of episodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mtrl.chat.renderers.base import Renderer
from mtrl.config.commands import TINY, TrainConfig
from mtrl.rollouts.demonstrations import Demos
from mtrl.rollouts.pool import EnvPool
from mtrl.types import Conversation, Episode, Turn, turns_within

_FOR_EACH_FAILURE = 4
_MOST_PASSES = 4  # more would teach a few demonstrations by heart


@dataclass(frozen=True)
class Imitation:
    """An expert plays in a rollout worker, where its success is checked. A stored chat does not."""

    config: TrainConfig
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
            scored[0].demonstration = self._turns_of(chat)

    def further_tasks(self, step: int, batch: Sequence[Episode]) -> list[int]:
        """Those that the expert is to demonstrate after that batch."""
        found = [] if self.config.demos else self.demos.tasks_at(*self._further(step, batch))
        return [self.envs.members[part].numbers[task] for part, task in found]

    def further_chats(self, step: int, batch: Sequence[Episode]) -> list[list[Turn]]:
        chats = self.demos.take(*self._further(step, batch)) if self.config.demos else []
        return [self._turns_of(chat) for chat in chats]

    def _further(self, step: int, batch: Sequence[Episode]) -> tuple[int, int]:
        """A start and a count. Each step has its own stretch, so resuming needs no record."""
        config = self.config
        if not (config.warmup or config.model == TINY):  # it has habits of its own
            return 0, 0
        stretch = config.tasks_per_step * config.group_size
        start = config.warmup + step * stretch
        failures = sum(not (episode.success or episode.failure) for episode in batch)
        left = max(0, _MOST_PASSES * self.demos.distinct - start)
        return start, min(_FOR_EACH_FAILURE * failures, stretch, left)

    def _turns_of(self, chat: Conversation) -> list[Turn]:
        return turns_within(self.renderer.turns(chat, chat.tools), self.max_tokens)
