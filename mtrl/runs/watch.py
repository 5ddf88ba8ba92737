"""Progress on a terminal or in a notebook: bars, a line per step, and sample episodes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Any

import rich.progress as bars

from mtrl.runs.faults import faults_in, in_words, kind_of
from mtrl.runs.terminal import console, episode_table
from mtrl.runtime import launcher
from mtrl.runtime.progress import Progress
from mtrl.text import printable
from mtrl.types import Episode

_SAMPLE_EVERY_STEPS = 8
_LOG_EVERY_SECONDS = 30
_STEP_LINE = {
    "success": ".0%",
    "reward": ".2f",
    "turns": ".1f",
    "imitated_demos": "d",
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
        self._print(f"Run folder: {run}", soft_wrap=True)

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
                self._print(f"{title}: {completed}/{total}, {left}")
                logged = monotonic()

        with bars.Progress(
            *columns, console=self._console, refresh_per_second=2, redirect_stdout=False
        ) as display:
            task = display.add_task(title, total=total, completed=done, left="")
            yield advance

    def tell(self, text: str) -> None:
        self._print(text, soft_wrap=True)

    def step(self, metrics: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        step = metrics["step"]
        for name, what in _WARNINGS.items():
            if metrics.get(name):
                self._print(f"step {step}: {metrics[name]} {what}.", style="yellow")
        if not episodes:
            return
        for line in in_words(faults_in(episodes)):
            if (kind := kind_of(line.partition(": ")[2])) not in self._told:
                self._told.add(kind)
                self._print(printable(f"step {step}: {line}"), style="yellow", soft_wrap=True)
        cells = [
            f"{name.replace('_', ' ')} {metrics[name]:{spec}}"
            for name, spec in _STEP_LINE.items()
            if metrics.get(name) is not None
        ]
        self._print(f"step {step:>3}", *cells, sep="  ", soft_wrap=True)
        if (metrics.get("truncated_turns") or 0) > 0.5:
            self._print("Most turns hit a token limit; see --max-turn-tokens.", style="yellow")
        if step % _SAMPLE_EVERY_STEPS == 1:
            self._print(episode_table(max(episodes, key=_spread_of_credit)))

    def _print(self, *things: Any, **style: Any) -> None:
        self._console.print(*things, **style)


class NotebookProgress(TerminalProgress):
    """A notebook cannot move the cursor, which the terminal's bars need."""

    @contextmanager
    def bar(
        self, title: str, total: int, done: int = 0, at_once: int = 1
    ) -> Iterator[Callable[..., None]]:
        from tqdm import tqdm

        with tqdm(desc=title, total=total, initial=done, file=sys.stdout) as bar:
            yield lambda units=1: bar.update(min(units, total - bar.n))

    def _print(self, *things: Any, **style: Any) -> None:
        from tqdm import tqdm

        with self._console.capture() as captured:
            super()._print(*things, **style)
        tqdm.write(captured.get(), file=sys.stdout, end="")


def watcher(shows: bool) -> Progress:
    """For a call from Python."""
    if not (shows and launcher.is_first_rank()):
        return Progress()
    return NotebookProgress() if "ipykernel" in sys.modules else TerminalProgress()


def _spread_of_credit(episode: Episode) -> float:
    """The episode whose turns differ most shows best what turn-level credit does."""
    advantages = [turn.advantage or 0.0 for turn in episode.turns]
    return max(advantages) - min(advantages) if advantages else -1.0
