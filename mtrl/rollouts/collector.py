"""Which episodes each training step gets: their tasks, the rank that plays them, and when."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

from mtrl.config.commands import TrainConfig
from mtrl.errors import EnvFailure
from mtrl.rollouts.actors import Inference
from mtrl.rollouts.groups import GroupRequest, GroupResult, OnFinished, RolloutWorker
from mtrl.rollouts.imitation import Imitation
from mtrl.rollouts.judging import lower_rewards_that_raised
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream, TaskSource
from mtrl.runtime.background import in_background
from mtrl.runtime.launcher import ALONE, Ranks
from mtrl.types import AGENT, Episode, Turn, unaided

_SHORT_EPISODE = 32  # turns, up to which an episode is quicker to play again than to journal


def play(
    requests: Sequence[GroupRequest],
    envs: EnvPool,
    inference: Inference,
    step: int | None = None,
    on_finished: OnFinished | None = None,
) -> list[Episode]:
    """Whole episodes, with the weights as they are now. Every rank gets all of them."""
    inference.sync(step)
    share = partial(_play_share, requests, envs, inference, step, on_finished=on_finished)
    return _episodes_of(_from_all_ranks(inference, share))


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


@dataclass
class InFlightGroup:
    """With segments: one of a batch's places for a group. It is refilled when the group ends."""

    group: int = -1
    task: int = -1
    segments_emitted: list[int] | None = None
    """For each of its episodes, the segments that were handed over. None if the place is free."""


@dataclass(frozen=True)
class Collected:
    episodes: list[Episode]
    demonstrations: list[list[Turn]]
    """Those with which the warm-up goes on. A failed group holds its own."""


@dataclass(frozen=True)
class _Played:
    requests: list[GroupRequest]
    results: list[GroupResult]
    demonstrations: list[list[Turn]] = field(default_factory=list)


class Collector:
    """A step's requests follow from its number, the groups `in_flight` and the `tasks.history`."""

    def __init__(
        self,
        config: TrainConfig,
        envs: EnvPool,
        inference: Inference,
        set_aside: Collection[int] = (),
        asks_the_expert: bool = False,
        journals: Path | None = None,
        imitation: Imitation | None = None,
    ):
        """The tasks that are `set_aside` are never trained on. `journals` is a folder."""
        self._config, self.envs, self.inference = config, envs, inference
        self.limits = Limits.of(config, *inference.contexts)
        self._asks_the_expert, self.set_aside = asks_the_expert, set_aside
        self._imitation = imitation
        is_long = envs.max_turns > _SHORT_EPISODE or bool(config.segment_turns)
        self.journals = (
            journals if (is_long if config.journal is None else config.journal) else None
        )
        self.tasks = TaskSource(envs, config.seed, set_aside, config.task_sampler)
        runs_ahead = inference.can_run_ahead and not (config.segment_turns or config.partner_pool)
        self.max_staleness = config.max_staleness if runs_ahead else 0
        self._ahead: dict[int, Future[_Played]] = {}
        places = config.tasks_per_step if config.segment_turns else 0
        self.in_flight = [InFlightGroup() for _ in range(places)]
        self._worker: RolloutWorker | None = None

    def batch(self, step: int, name: str = "") -> Collected:
        """A step's episodes or segments. If a step takes several batches, each has a `name`."""
        self.inference.sync(step)
        if self.in_flight:
            played = self._next_segments(step)
        elif self.max_staleness:
            played = self.inference.ranks.once(partial(self._run_ahead, step))
        else:
            played = self._play_a_step(step, self._requests(step, name))
        requests, episodes, shown = played.requests, _episodes_of(played.results), []
        for request, result in zip(requests, played.results, strict=True):
            for episode in result.episodes:
                episode.task_weight = request.task_weight
            if self._imitation:
                self._imitation.add_a_stored_chat(result.episodes, request.task)
        if self._imitation:
            shown = played.demonstrations + self._imitation.further_chats(step, episodes)
        if self.tasks.keeps_history:
            role, *others = self.inference.digests or [""]  # in a game, the role that begins counts
            counted = [e for e in unaided(episodes) if e.role == role or not others]
            ended = {r.group: r.task for r in requests if r.group not in self.open_groups}
            self.tasks.record(step, ended, counted)
        return Collected(unless_all_failed(episodes), [turns for turns in shown if turns])

    def play(
        self, requests: Sequence[GroupRequest], envs: EnvPool, on_finished: OnFinished
    ) -> list[Episode]:
        """Other groups, such as held-out tasks, between the steps."""
        self._wait_for_batches_ahead()
        return unless_all_failed(play(requests, envs, self.inference, on_finished=on_finished))

    @property
    def open_groups(self) -> set[int]:
        """Those that go on in a later step."""
        return {place.group for place in self.in_flight if place.segments_emitted is not None}

    def still_needs(self, journal: str, steps: int) -> bool:
        """Whether a run that resumes after so many steps would read that journal."""
        kind, number, *_ = journal.split("-")
        if kind == "group" and self.in_flight:
            return int(number) in self.open_groups or int(number) > self._newest_group
        return kind == "step" and int(number) >= steps

    def close(self) -> None:
        """The inference must have been closed first, which ends the batches that ran ahead."""
        self._wait_for_batches_ahead()
        if self._worker:
            self._worker.close()

    @property
    def _newest_group(self) -> int:
        return max(place.group for place in self.in_flight)

    def _request(self, group: int, task: int, seed: list[int], journal: str) -> GroupRequest:
        config = self._config
        return GroupRequest(
            group,
            task,
            config.group_size,
            [config.seed, Stream.ROLLOUTS, *seed],
            replace(
                self.limits, random_budgets=config.random_budgets, segment=config.segment_turns
            ),
            config.temperature,
            config.branching,
            config.solved_prefixes,
            self._asks_the_expert,
            self.journals and self.journals / journal,
            imitates=bool(self._imitation and self._imitation.may_ask_the_expert(task)),
        )

    def _requests(self, step: int, name: str = "") -> list[GroupRequest]:
        """A batch that runs ahead cannot know how those just before it went."""
        count, journal = self._config.tasks_per_step, f"step-{step}-{name}".rstrip("-")
        tasks = self.tasks.take(step * count, count, step - self.max_staleness)
        weights = map(self.tasks.weight_at, range(step * count, (step + 1) * count))
        return [
            replace(self._request(group, task, [step], journal), task_weight=weight)
            for group, (task, weight) in enumerate(zip(tasks, weights, strict=True))
        ]

    def _play_a_step(self, step: int, requests: list[GroupRequest], alone: bool = False) -> _Played:
        """The groups, and then the expert on as many further tasks as their failures call for."""

        def play_all(these: list[GroupRequest]) -> list[GroupResult]:
            share = partial(_play_share, these, self.envs, self.inference, step)
            return share(ALONE) if alone else _from_all_ranks(self.inference, share)

        results = play_all(requests)
        episodes = [episode for result in results for episode in result.episodes]
        tasks = self._imitation.further_tasks(step, episodes) if self._imitation else []
        further = [
            replace(self._request(number, task, [step], f"step-{step}"), is_the_experts=True)
            for number, task in enumerate(tasks, len(requests))
        ]
        shown = play_all(further) if further else []
        return _Played(requests, results, [result.demonstration for result in shown])

    def _run_ahead(self, step: int) -> _Played:
        """Batches play one at a time, each on the latest weights, while the trainer learns."""

        def play_after(
            earlier: list[Future[_Played]], requests: list[GroupRequest], number: int
        ) -> _Played:
            wait(earlier)
            return self._play_a_step(number, requests, alone=True)

        reach = step + self.max_staleness + 1
        for number in range(step, min(reach, self._config.step_limit or reach)):
            if number not in self._ahead:
                earlier, requests = list(self._ahead.values()), self._requests(number)
                self._ahead[number] = in_background(play_after, earlier, requests, number)
        played = self._ahead[step].result()
        del self._ahead[step]
        return played

    def _wait_for_batches_ahead(self) -> None:
        wait(self._ahead.values())

    def _next_segments(self, step: int) -> _Played:
        """Every rank refills the places alike, and then learns how far the others' have come."""
        free = [place for place in self.in_flight if place.segments_emitted is None]
        first = self._newest_group + 1
        for n, task in enumerate(self.tasks.take(first, len(free), step)):
            free[n].group, free[n].task = first + n, task
        requests = [
            replace(
                self._request(p.group, p.task, [], "group"),
                segments_emitted=p.segments_emitted,
                task_weight=self.tasks.weight_at(p.group),
            )
            for p in self.in_flight
        ]

        def advance(ranks: Ranks) -> list[GroupResult]:
            patience = self._config.straggler_seconds
            self._worker = self._worker or RolloutWorker(self.envs, self.inference, ranks, patience)
            for request in requests[ranks.share]:
                self._worker.submit(request)
            return self._worker.advance(step)

        results = {result.group: result for result in _from_all_ranks(self.inference, advance)}
        for place in self.in_flight:
            place.segments_emitted = results[place.group].segments_emitted
        return _Played(requests, [results[place.group] for place in self.in_flight])


def _play_share(
    requests: Sequence[GroupRequest],
    envs: EnvPool,
    inference: Inference,
    step: int | None,
    ranks: Ranks,
    on_finished: OnFinished | None = None,
) -> list[GroupResult]:
    """A share of the groups is played just as it would be among the rest."""
    with closing(RolloutWorker(envs, inference, ranks, on_finished=on_finished)) as worker:
        for request in requests[ranks.share]:
            worker.submit(request)
        return worker.advance(step)


def _from_all_ranks(
    inference: Inference, play_share: Callable[[Ranks], list[GroupResult]]
) -> list[GroupResult]:
    ranks = inference.ranks
    if inference.is_remote:
        return ranks.once(partial(play_share, ALONE))
    return sorted(chain(*ranks.gather(play_share(ranks))), key=lambda result: result.group)


def _episodes_of(results: Iterable[GroupResult]) -> list[Episode]:
    episodes = [episode for result in results for episode in result.episodes]
    lower_rewards_that_raised(episodes)
    return episodes
