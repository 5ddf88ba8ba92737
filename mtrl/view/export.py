"""`mtrl view --out`: the page with its data, in one file of a size that can be sent."""

from math import ceil
from pathlib import Path
from typing import Any

from mtrl.errors import UsageError
from mtrl.files.atomic import write_atomically
from mtrl.view.logs import counted
from mtrl.view.page import browser_json, page
from mtrl.view.viewer import Viewer

MAX_EPISODES = 4000
MAX_BYTES_OF_TOKENS = 5_000_000
_Groups = list[dict[str, Any]]


def write_page(viewer: Viewer, out: Path) -> list[str]:
    """It returns what was left out, which the page says too."""
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise UsageError(f"{out}: give an .html file in a folder that exists")
    contents = viewer.contents()
    for run in viewer.runs:
        while run.advance():
            pass
    listings = [viewer.groups(number) for number in range(len(viewer.runs))]
    shares = _shares([_size(listing["groups"]) for listing in listings], MAX_EPISODES)
    runs = [_embedded(viewer, n, listings[n], share) for n, share in enumerate(shares)]
    charts = {}
    notes = [(shown["name"], shown["problems"]) for shown in contents["comparisons"]]
    for number, summary in enumerate(run["summary"] for run in runs):
        notes.append((viewer.runs[number].name, summary["left_out"]))
        if summary["charts"] == number:
            charts[number] = {metric: viewer.chart(number, metric) for metric in summary["metrics"]}
    write_atomically(out, page({"contents": contents, "runs": runs, "charts": charts}))
    folders_of: dict[str, list[str]] = {}  # a comparison's runs mostly have the same notes
    for name, texts in notes:
        for note in texts:
            folders_of.setdefault(note, []).append(name)
    return [f"{', '.join(names)}: {note}" for note, names in folders_of.items()]


def _embedded(viewer: Viewer, number: int, listing: dict[str, Any], limit: int) -> dict[str, Any]:
    summary, every = viewer.summary(number), listing["groups"]
    kept = _chosen(every, limit)
    if dropped := _size(every) - _size(kept):
        failures = _held_out_failures(every) - _held_out_failures(kept)
        summary["left_out"].append(
            f"This file leaves out {dropped:,} of {counted(_size(every), 'episode')}, with "
            f"{counted(failures, 'held-out failure')} among them. mtrl view shows them all."
        )
    episodes = {group["id"]: viewer.group(number, group["id"]) for group in kept}
    tokens, room = dict[str, Any](), MAX_BYTES_OF_TOKENS // len(viewer.runs)
    for group, episode in ((g, e) for g in reversed(episodes) for e in episodes[g]):
        found = viewer.tokens(number, group, episode["number"])
        if (room := room - len(browser_json(found))) < 0:
            lacking = counted(_size(kept) - len(tokens), "episode")
            summary["left_out"].append(f"This file has the text, not the tokens, of {lacking}.")
            break
        tokens[f"{group}/{episode['number']}"] = found
    listing = listing | {"groups": kept, "of": _size(every)}
    return {"summary": summary, "listing": listing, "episodes": episodes, "tokens": tokens}


def _shares(sizes: list[int], total: int) -> list[int]:
    """Equal ones, where a small run leaves its rest to the larger."""
    shares = [0] * len(sizes)
    for done, number in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[number] = min(sizes[number], total // (len(sizes) - done))
        total -= shares[number]
    return shares


def _chosen(groups: _Groups, limit: int) -> _Groups:
    """Held-out failures first, the latest of them before all; then a sample of the rest."""
    if _size(groups) <= limit:
        return groups
    failed = [group for group in reversed(groups) if _held_out_failures([group])]
    has_training = any(group["phase"] == "train" for group in groups)
    first = _leading(failed, limit * 3 // 4 if has_training else limit)
    taken = {group["id"] for group in first}
    rest = _sample([group for group in groups if group["id"] not in taken], limit - _size(first))
    return sorted(first + rest or groups[-1:], key=lambda group: group["id"])


def _sample(groups: _Groups, limit: int) -> _Groups:
    """Whole tasks where they fit, so that each can still be seen early and late."""
    if not limit:
        return []
    tasks = list(dict.fromkeys((group["env"], group["task"]) for group in groups))
    chosen = set(_spread(tasks, limit / _size(groups)))
    kept = [group for group in groups if (group["env"], group["task"]) in chosen]
    return _leading(_spread(kept[::-1], limit / _size(kept)), limit)


def _spread(items: list[Any], share: float) -> list[Any]:
    """That share of them, evenly, and with the first."""
    return [item for n, item in enumerate(items) if ceil((n + 1) * share) > ceil(n * share)]


def _leading(groups: _Groups, limit: int) -> _Groups:
    for count, group in enumerate(groups):
        if (limit := limit - group["size"]) < 0:
            return groups[:count]
    return groups


def _size(groups: _Groups) -> int:
    return sum(group["size"] for group in groups)


def _held_out_failures(groups: _Groups) -> int:
    return sum(group["size"] - group["solved"] for group in groups if group["phase"] != "train")
