"""Which episodes each training step gets: their tasks, the rank that plays them, and when."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from mtrl.config.commands import TrainConfig
from mtrl.errors import EnvFailure
from mtrl.rollouts.actors import Inference
from mtrl.rollouts.crashes import lower_rewards_that_raised
from mtrl.rollouts.groups import Batch, Group, Groups
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream, TaskSource
from mtrl.runtime.background import in_background
from mtrl.runtime.launcher import ALONE, Ranks
from mtrl.types import AGENT, Episode, unaided


@dataclass
class InFlightGroup:
    """With segments: one of a batch's places for a group. It is refilled when the group ends."""

    group: int = -1
    segments_emitted: Sequence[int] | None = None
    """For each of its episodes, the segments that were handed over. None if the slot is free."""


def play(batch: Batch, inference: Inference) -> list[Episode]:
    """Whole episodes, with the weights as they are now. Every rank gets all of them."""
    inference.sync(batch.step)
    return _from_all_ranks(inference, partial(_play_share, batch, inference))


def unless_all_failed(episodes: list[Episode]) -> list[Episode]:
    """Code that raises in every episode is broken, whatever the policy wrote."""
    causes = [
        episode.failure or next((v for k, v in episode.errors.items() if k != AGENT), None)
        for episode in episodes
    ]
    if all(causes):
        [(cause, _)] = Counter(causes).most_common(1)
        raise EnvFailure(f"all {len(episodes)} episodes failed: {cause}")
    return episodes


class Collector:
    """A step's tasks and seeds follow from its number, the `slots` and the `tasks.history`."""

    def __init__(
        self,
        config: TrainConfig,
        envs: EnvPool,
        inference: Inference,
        set_aside: Collection[int] = (),
    ):
        """The tasks that are `set_aside` are never trained on."""
        self._config, self.envs, self.inference = config, envs, inference
        self.limits = Limits.of(config, *inference.contexts)
        self.journals: Path | None = None
        self.asks_the_expert, self.set_aside = False, set_aside
        self.tasks = TaskSource(envs, config.seed, set_aside, config.task_sampler)
        self._chosen: dict[int, list[int]] = {}
        runs_ahead = inference.can_run_ahead and not (config.segment_turns or config.partner_pool)
        self.max_staleness = config.max_staleness if runs_ahead else 0
        self._ahead: dict[int, Future[list[Episode]]] = {}
        self.slots = [
            InFlightGroup() for _ in range(config.tasks_per_step if config.segment_turns else 0)
        ]
        self._segments: Groups | None = None
        self._own_groups: dict[int, Group] = {}

    def batch(self, step: int, name: str = "") -> list[Episode]:
        """A step's episodes or segments. If a step takes several batches, each has a `name`."""
        self.inference.sync(step)
        if self.slots:
            episodes = self._next_segments(step)
        elif self.max_staleness:
            episodes = self.inference.ranks.once(partial(self._run_ahead, step))
        else:
            share = partial(_play_share, self._batch_of(step, name), self.inference)
            episodes = _from_all_ranks(self.inference, share)
        if self.tasks.sampler:
            self.tasks.record(step, self._tasks_of(step), unaided(episodes))
            self._chosen.pop(step - 1, None)
        return unless_all_failed(episodes)

    def play(self, batch: Batch) -> list[Episode]:
        """Another batch, such as held-out tasks, between the steps."""
        wait(self._ahead.values())
        return unless_all_failed(play(batch, self.inference))

    @property
    def open_groups(self) -> set[int]:
        """Those that go on in a later step."""
        return {slot.group for slot in self.slots if slot.segments_emitted is not None}

    def still_needs(self, journal: str, steps: int) -> bool:
        """Whether a run that resumes after so many steps would read that journal."""
        kind, number, *_ = journal.split("-")
        if kind == "group" and self.slots:
            return int(number) in self.open_groups or int(number) > self._newest_group
        return kind == "step" and int(number) >= steps

    def close(self) -> None:
        """The inference must have been closed first, which ends the batches that ran ahead."""
        wait(self._ahead.values())
        if self._segments:
            self._segments.close()

    @property
    def _newest_group(self) -> int:
        return max(slot.group for slot in self.slots)

    def _tasks_of(self, step: int) -> list[int]:
        """A batch that runs ahead cannot know how those just before it went."""
        count = self._config.tasks_per_step
        if not self.tasks.sampler:
            return self.tasks.take(step * count, count)
        if step not in self._chosen:
            self._chosen[step] = self.tasks.take(step * count, count, step - self.max_staleness)
        return self._chosen[step]

    def _batch_of(self, step: int, name: str = "") -> Batch:
        config, stem = self._config, f"step-{step}-{name}".rstrip("-")
        return Batch(
            self.envs,
            self._tasks_of(step),
            config.group_size,
            [config.seed, Stream.ROLLOUTS, step],
            replace(
                self.limits, random_budgets=config.random_budgets, segment=config.segment_turns
            ),
            config.temperature,
            config.branching,
            step,
            self.journals and self.journals / stem,
            asks_the_expert=self.asks_the_expert,
            solved_prefixes=config.solved_prefixes,
        )

    def _run_ahead(self, step: int) -> list[Episode]:
        """Batches play one at a time, each on the latest weights, while the trainer learns."""

        def after(earlier: list[Future[list[Episode]]], batch: Batch) -> list[Episode]:
            wait(earlier)
            lower_rewards_that_raised(episodes := _play_share(batch, self.inference, ALONE))
            return episodes

        reach = step + self.max_staleness + 1
        for number in range(step, min(reach, self._config.step_limit or reach)):
            if number not in self._ahead:
                earlier = list(self._ahead.values())
                self._ahead[number] = in_background(after, earlier, self._batch_of(number))
        episodes = self._ahead[step].result()
        del self._ahead[step]
        return episodes

    def _next_segments(self, step: int) -> list[Episode]:
        """Every rank refills the slots alike, and then learns how far the others' have come."""
        for slot in self.slots:
            if slot.segments_emitted is None:
                slot.group, slot.segments_emitted = (
                    self._newest_group + 1,
                    [0] * self._config.group_size,
                )
        episodes = _from_all_ranks(self.inference, partial(self._advance_share, step))
        own = {n: None if g.has_ended else g.segments_emitted for n, g in self._own_groups.items()}
        for number, segments_emitted in chain(*self.inference.ranks.gather(list(own.items()))):
            self.slots[number].segments_emitted = segments_emitted
        places = {slot.group: number for number, slot in enumerate(self.slots)}
        return sorted(episodes, key=lambda episode: places[episode.group])

    def _advance_share(self, step: int, ranks: Ranks) -> list[Episode]:
        patience, journals = self._config.straggler_seconds, self.journals
        seed = [self._config.seed, Stream.ROLLOUTS]
        batch = replace(self._batch_of(step), seed=seed, journals=journals and journals / "group")
        groups = self._segments = self._segments or Groups(batch, self.inference, ranks, patience)
        for number, slot in list(enumerate(self.slots))[ranks.share]:
            if number not in self._own_groups or self._own_groups[number].has_ended:
                [task] = self.tasks.take(slot.group, 1)
                pairs = zip(
                    batch.starts(task, slot.group), slot.segments_emitted or (), strict=True
                )
                self._own_groups[number] = groups.add(
                    [replace(s, segments_emitted=n) for s, n in pairs]
                )
        return groups.advance(step)


def _play_share(batch: Batch, inference: Inference, ranks: Ranks) -> list[Episode]:
    """A share of the tasks is played just as it would be among the rest."""
    with closing(Groups(batch, inference, ranks)) as groups:
        for group, task in list(enumerate(batch.tasks))[ranks.share]:
            groups.add(batch.starts(task, group))
        return groups.advance(batch.step)


def _from_all_ranks(
    inference: Inference, play_share: Callable[[Ranks], list[Episode]]
) -> list[Episode]:
    ranks = inference.ranks
    if inference.is_remote:
        shares = [ranks.once(partial(play_share, ALONE))]
    else:
        shares = ranks.gather(play_share(ranks))
    episodes = sorted(chain(*shares), key=lambda episode: episode.group)
    lower_rewards_that_raised(episodes)
    return episodes
