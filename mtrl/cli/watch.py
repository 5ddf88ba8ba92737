"""Progress on the terminal: bars with the time left, a line per step, and sample episodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Any

import rich.progress as bars

from mtrl.cli.display import console, episode_table, printable
from mtrl.evaluation.faults import faults_in, in_words, kind_of
from mtrl.progress import Progress
from mtrl.types import Episode

_SAMPLE_EVERY_STEPS = 8
_LOG_EVERY_SECONDS = 30
_STEP_LINE = {
    "success": ".0%",
    "reward": ".2f",
    "turns": ".1f",
    "entropy": ".3f",
    "ratio_gap": ".0e",
    "seconds": ".0f",
}
_WARNINGS = {
    "dropped_chats": "chats were longer than the context, and were left out",
    "failed_episodes": "episodes failed outside the policy's control, and were left out",
    "skipped_updates": "updates had a gradient that was not finite, and were skipped",
}


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self.run: Path | None = None
        self._console, self._told = console(stderr=True), set[str]()

    def started(self, run: Path) -> None:
        self.run = run
        self._console.print(f"Run folder: {run}", soft_wrap=True)

    @contextmanager
    def bar(
        self, title: str, total: int, done: int = 0, at_once: int = 1
    ) -> Iterator[Callable[..., None]]:
        columns = (
            bars.TextColumn("{task.description:<13}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[left]}"),
        )
        started = logged = monotonic()
        completed = done

        def advance(units: int = 1) -> None:
            nonlocal completed, logged
            completed = min(completed + units, total)
            seconds = (monotonic() - started) / max(completed - done, 1) * (total - completed)
            known = done + at_once <= completed < total  # half a batch says nothing of the pace
            left = f"{timedelta(seconds=round(seconds))} left" if known else ""
            display.update(task, completed=completed, left=left)
            # A log file gets no live bar.
            if left and not self._console.is_terminal and monotonic() - logged > _LOG_EVERY_SECONDS:
                self._console.print(f"{title}: {completed}/{total}, {left}")
                logged = monotonic()

        with bars.Progress(*columns, console=self._console, refresh_per_second=2) as display:
            task = display.add_task(title, total=total, completed=done, left="")
            yield advance

    def step(self, metrics: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        step = metrics["step"]
        for name, what in _WARNINGS.items():
            if metrics.get(name):
                self._console.print(f"step {step}: {metrics[name]} {what}.", style="yellow")
        if not episodes:
            return
        for line in in_words(faults_in(episodes)):
            if (kind := kind_of(line.partition(": ")[2])) not in self._told:
                self._told.add(kind)
                self._console.print(
                    printable(f"step {step}: {line}"), style="yellow", soft_wrap=True
                )
        cells = [
            f"{name.replace('_', ' ')} {metrics[name]:{spec}}"
            for name, spec in _STEP_LINE.items()
            if metrics.get(name) is not None
        ]
        self._console.print(f"step {step:>3}", *cells, sep="  ", soft_wrap=True)
        if (metrics.get("truncated_turns") or 0) > 0.5:
            self._console.print(
                "Most turns hit a token limit; see --max-turn-tokens.", style="yellow"
            )
        if step % _SAMPLE_EVERY_STEPS == 1:
            self._console.print(episode_table(max(episodes, key=_spread_of_credit)))


def _spread_of_credit(episode: Episode) -> float:
    """The episode whose turns differ most shows best what turn-level credit does."""
    advantages = [turn.advantage or 0.0 for turn in episode.turns]
    return max(advantages) - min(advantages) if advantages else -1.0
