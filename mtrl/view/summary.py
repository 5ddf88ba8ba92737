"""What stands above a run's episodes: how far it is, its scores, and what the page lacks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtrl.errors import UsageError
from mtrl.runs.checkpoints import OPEN_EPISODES
from mtrl.runs.faults import TITLES, added, in_words
from mtrl.runs.folder import PROGRESS, RESULT, RunFolder, read_record
from mtrl.runs.terminal import gain_text, titled_scores
from mtrl.view.curves import MAX_POINTS
from mtrl.view.folders import RunView, State
from mtrl.view.logs import counted

_Score = Mapping[str, Any]


def _about(run: RunView) -> str:
    config = run.config
    model = Path(str(config.get("model", ""))).parts[-2:]
    facts = config.get("env"), "evaluation" if run.is_an_evaluation else config.get("trainer")
    return " · ".join(str(fact) for fact in (*facts, "/".join(model)) if fact)


def summary(run: RunView) -> dict[str, Any]:
    state, problems = run.state, []
    try:
        outcome = _of_an_evaluation(run) if run.is_an_evaluation else _of_training(run, state)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        outcome = _outcome({}, "", {}, {})
        problems.append(f"The scores in {run.path / RESULT} cannot be read: {error!r}.")
    return outcome | {
        "about": _about(run),
        "state": state,
        "progress": _progress(run, state),
        "is_an_evaluation": run.is_an_evaluation,
        "settings": {key: _setting(value) for key, value in run.config.items()},
        "left_out": [*_left_out(run, state), *run.problems, *problems],
    }


def _of_training(run: RunView, state: State) -> dict[str, Any]:
    """Without a warm-up, or without a step, one score only repeats another."""
    saved, result = run.saved, run.result if state == "finished" else {}
    scores = saved.scores
    titles = {"base": "Before warm-up", "warmup": "After warm-up"}
    if not run.config.get("warmup"):
        titles = {"warmup" if "warmup" in scores else "base": "At the start"}
    if saved.steps:
        titles["final"] = f"After {run.config.get('trainer', 'training')}"
    shown = {title: scores[stage] for stage, title in titles.items() if stage in scores}
    held_out: dict[str, Any] = {}
    for score in shown.values():
        held_out = added(held_out, {kind: score.get(kind, []) for kind in TITLES})
    faults = {"Held out": held_out, "In training": saved.faults}
    return _outcome(shown, gain_text(result) if saved.steps else "", result, faults)


def _of_an_evaluation(run: RunView) -> dict[str, Any]:
    result = run.result
    shown = titled_scores(result) if result else {}
    return _outcome(shown, gain_text(result), result, shown)


def _outcome(
    scores: Mapping[str, _Score], gain: str, result: _Score, faults: Mapping[str, _Score]
) -> dict[str, Any]:
    lines = (f"{title}: {line}" for title, causes in faults.items() for line in in_words(causes))
    return {
        "scores": [_tile(title, score) for title, score in scores.items()],
        "gain": gain,
        "warnings": list(dict.fromkeys([*result.get("warnings", ()), *lines])),
    }


def _tile(title: str, score: _Score) -> dict[str, Any]:
    low, high = score["intervals"]["success"]
    counts = [counted(score["episodes"], "episode"), f"reward {score['reward']:.2f}"]
    if unscored := score["failed_episodes"]:
        counts.append(f"{unscored:,} more not scored")
    rates = list(score.get("pass_at", {}).items())[1:]
    parts = [f"pass@{k} {rate:.1%}" for k, rate in rates]
    parts += [f"{env} {member['success']:.1%}" for env, member in score.get("by_env", {}).items()]
    roles = score.get("roles", {}).items()
    parts += [f"{role}'s reward {figures['reward']:.2f}" for role, figures in roles]
    return {
        "title": title,
        "success": f"{score['success']:.1%}",
        "interval": f"[{100 * low:.0f}, {100 * high:.0f}]",
        "details": [" · ".join(line) for line in (counts, parts) if line],
    }


def _progress(run: RunView, state: State) -> str:
    if run.is_an_evaluation:
        count = run.read(run.path / PROGRESS, read_record) if state != "finished" else None
        return f"{count.get('episodes')} of {count.get('of')} episodes rolled out" if count else ""
    last = run.metrics.last_step
    if "train" in last:
        steps = run.config.get("steps")
        return f"step {last['train']:,}" + (f" of {steps:,}" if isinstance(steps, int) else "")
    return f"warm-up step {last['warmup']:,}" if "warmup" in last else "no step taken"


def _left_out(run: RunView, state: State) -> list[str]:
    is_running = state == "running"
    notes = [*run.index.left_out(is_running), *run.metrics.left_out(is_running)]
    if run.is_an_evaluation and state != "finished":
        notes.append("An evaluation stores its episodes only when it finishes.")
    if state != "finished" and (checkpoint := run.checkpoint):
        waiting = run.read(checkpoint / OPEN_EPISODES, _count_of_episodes)
        if waiting:
            notes.append(
                f"At the last checkpoint, {counted(waiting, 'episode')} had begun whose group had "
                "not ended. Those are stored when it does."
            )
    if scored := run.metrics.scored_episodes.total():
        notes.append(f"The scorings between steps had {counted(scored, 'episode')}, none stored.")
    if (steps := max(run.metrics.last_step.values(), default=0)) > MAX_POINTS:
        notes.append(f"A curve shows at most {MAX_POINTS:,} of the {steps:,} steps, evenly spaced.")
    return notes


def _count_of_episodes(path: Path) -> int:
    records = RunFolder(path.parent).read_log(path.name)
    try:
        return len({(record["group"], record["member"]) for _, record in records})
    except (KeyError, TypeError):
        raise UsageError(f"{path}: a line has no group or member") from None


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
