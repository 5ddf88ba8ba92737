"""The folders on show, and all that the page may ask about them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from threading import Lock
from typing import Any

from mtrl.errors import UsageError
from mtrl.view import curves
from mtrl.view.folders import Folder, RunView, find
from mtrl.view.summary import summary
from mtrl.view.transcript import transcript
from mtrl.view.verdict import Comparison


class Viewer:
    """Runs that appear later are added at the end, so a run keeps its number and its name."""

    def __init__(self, paths: Sequence[Path]):
        if not paths:
            raise UsageError("name a run's folder")
        for path in paths:
            if not any(find(path)):
                raise UsageError(f"{path} is no run, evaluation or comparison, and holds none")
        self._paths, self._lock = paths, Lock()
        self._folders: dict[Path, Folder] = {}
        self.runs: list[RunView] = []
        self.comparisons: dict[Path, Comparison] = {}
        self._watched = 0
        self._discover()
        for folder in self._folders.values():
            folder.require_a_config()

    def advance(self) -> bool:
        """Read on, first in the run that the page last asked about. False if nothing was new."""
        runs = [*self.runs[self._watched : self._watched + 1], *self.runs]
        return any(run.advance() for run in runs)

    def contents(self) -> dict[str, Any]:
        self._discover()
        places = {path: number for number, path in enumerate(self.comparisons)}
        runs = [
            {
                "name": run.name,
                "state": run.state,
                "comparison": run.comparison and places[run.comparison],
                "competes": run.competes,
            }
            for run in self.runs
        ]
        return {"runs": runs, "comparisons": [c.summary() for c in self.comparisons.values()]}

    def summary(self, number: int) -> dict[str, Any]:
        """`charts` names the runs that share its charts, and `revision` changes when those do."""
        peers = self._peers(self.runs[number])
        metrics = dict.fromkeys(name for peer in peers for name in peer.series())
        revision = [(p.metrics.epoch, p.metrics.lines, list(p.saved.scores)) for p in peers]
        return summary(self.runs[number]) | {
            "charts": self.runs.index(peers[0]),
            "metrics": list(metrics),
            "revision": revision,
        }

    def chart(self, number: int, metric: str) -> curves.Chart:
        run = self.runs[number]
        if run.comparison and run.competes:
            return self.comparisons[run.comparison].chart(metric)
        return curves.by_step({peer.name: peer.series() for peer in self._peers(run)}, metric)

    def groups(self, number: int, since: int = 0) -> dict[str, Any]:
        run, self._watched = self.runs[number], number
        if not run.index.lines:  # or a page that asks at once would say that there are none
            run.advance()
        return run.index.listing(since)

    def search(self, number: int, text: str) -> list[int]:
        return self.runs[number].index.search(text)

    def group(self, number: int, group: int) -> list[dict[str, Any]]:
        run = self.runs[number]
        has_kl, members = bool(run.config.get("kl_coef")), dict(run.index.groups[group].members)
        return [transcript(n, m, run.index.sides(m), has_kl) for n, m in sorted(members.items())]

    def tokens(self, number: int, group: int, episode: int) -> dict[str, Any]:
        """`episode` counts from 1, as on the page."""
        from mtrl.view.tokens import tokens_of  # no other command should wait for its imports

        run = self.runs[number]
        member = run.index.groups[group].members[episode - 1]
        return tokens_of(run.index.sides(member), run.path, run.config)

    def _peers(self, run: RunView) -> list[RunView]:
        """The runs that are drawn with it."""
        if run.is_an_evaluation or (run.comparison and not run.competes):
            return [run]
        runs = (other for other in self.runs if not other.is_an_evaluation)
        return [r for r in runs if (r.comparison, r.competes) == (run.comparison, run.competes)]

    def _discover(self) -> None:
        with self._lock:
            new: list[Comparison | RunView] = []
            for path, comparison in (found for given in self._paths for found in find(given)):
                if path.resolve() in self._folders:
                    continue
                folder = Comparison(path) if path == comparison else RunView(path, comparison)
                self._folders[path.resolve()] = folder
                new.append(folder)
            uses = Counter(folder.name for folder in self._folders.values())
            for folder in new:
                folder.name = folder.name if uses[folder.name] == 1 else str(folder.path)
                if isinstance(folder, Comparison):
                    self.comparisons[folder.path] = folder
                else:
                    self.runs.append(folder)
                    if folder.comparison:
                        self.comparisons[folder.comparison].runs.append(folder)
