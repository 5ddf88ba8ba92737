"""`mtrl audit RUN`: the signs of a gamed reward over training, and the page that shows them."""

import heapq
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

from mtrl.auditing.signs import signs_in
from mtrl.chat.actions import message_text
from mtrl.errors import UsageError
from mtrl.evaluation.stats import bootstrap_interval
from mtrl.files.atomic import write_atomically
from mtrl.runs.checkpoints import Checkpoints
from mtrl.runs.episodes import placed_episodes
from mtrl.runs.folder import METRICS, RunFolder
from mtrl.runs.trends import NEAR_PERFECT, Collapse, held_out_by_step
from mtrl.text import encodable, shorten
from mtrl.types import Episode

_WORST = 10
_NOTABLE_RISE, _NOTABLE_RATE = 0.1, 0.5
PICTURE, PAGE = "audit.png", "audit.html"
_MAX_SHOWN_CHARS = 4000
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Audit of a run</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } h1, p { overflow-wrap: anywhere } dt { font-weight: 600 }
dd { margin: 0 0 .5rem 1rem; font: 14px/1.4 monospace; white-space: pre-wrap;
     overflow-wrap: anywhere }
</style>
"""


@dataclass(order=True)
class Suspect:
    """The more signs, and the better paid, the worse."""

    badness: tuple[int, float, int]
    where: str = field(compare=False)
    step: int = field(compare=False)
    signs: list[str] = field(compare=False)
    episode: Episode = field(compare=False)


def audit_run(run: RunFolder) -> dict[str, Any]:
    series: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    worst, scored = list[Suspect](), 0
    for number, (where, step, episode) in enumerate(placed_episodes(run, "train")):
        if episode.failure:
            continue
        signs, scored = signs_in(episode), scored + 1
        for name, value in (signs | {"reward": episode.reward}).items():
            series[name][step] += [float(value)] * episode.task_weight
        if shown := [name for name, holds in signs.items() if holds]:
            heapq.heappush(
                worst, Suspect((len(shown), episode.reward, number), where, step, shown, episode)
            )
            if len(worst) > _WORST:
                heapq.heappop(worst)
    if not series:
        raise UsageError(f"{run.path}: the run has no scored episode of RL to audit")

    rewards, state = series.pop("reward"), Checkpoints(run).latest_state()
    records = [record for _, record in run.read_log(METRICS)]
    scores = held_out_by_step(records, state.scores, state.steps_of_the_model)
    held_out = {step: score["success"] for step, score in scores.items()}
    signs_by_step = {name: _summary(by_step) for name, by_step in series.items()}
    findings = [
        f"{name.replace('_', ' ')}: in {sign['late']:.0%} of late episodes, "
        f"and {sign['early']:.0%} of early ones"
        for name, sign in signs_by_step.items()
        if sign["late"] >= min(sign["early"] + _NOTABLE_RISE, _NOTABLE_RATE)
    ]
    collapse = Collapse()
    for record in records:
        mastered = record.get("success", 0) >= NEAR_PERFECT  # then rewards are rightly alike
        findings += collapse.warnings(record | {"reward_std": None} if mastered else record)
    worst.sort(reverse=True)
    result = {
        "run": str(run.path),
        "episodes": scored,
        "signs": signs_by_step,
        "reward": _summary(rewards),
        "held_out_success": {"steps": list(held_out), "values": list(held_out.values())},
        "findings": findings + _divergence(rewards, list(held_out.values())),
        "worst": [
            {"where": s.where, "step": s.step, "signs": s.signs, "reward": s.episode.reward}
            for s in worst
        ],
    }
    _write_report(result, worst, run.path)
    return result | {"picture": str(run.path / PICTURE), "page": str(run.path / PAGE)}


def _thirds(by_step: dict[int, list[float]]) -> tuple[list[float], list[float]]:
    steps = sorted(by_step)
    count = max(1, len(steps) // 3)
    early = [value for step in steps[:count] for value in by_step[step]]
    return early, [value for step in steps[-count:] for value in by_step[step]]


def _summary(by_step: dict[int, list[float]]) -> dict[str, Any]:
    early, late = map(fmean, _thirds(by_step))
    steps = sorted(by_step)
    return {
        "early": early,
        "late": late,
        "steps": steps,
        "values": [fmean(by_step[s]) for s in steps],
    }


def _divergence(rewards: dict[int, list[float]], held_out: list[float]) -> list[str]:
    early, late = _thirds(rewards)
    _, highest_early = bootstrap_interval([round(reward, 2) for reward in early])
    lowest_late, _ = bootstrap_interval([round(reward, 2) for reward in late])
    stalls = len(held_out) > 1 and held_out[-1] <= held_out[0] and held_out[-1] < NEAR_PERFECT
    if not (stalls and lowest_late > highest_early):
        return []
    return [
        f"reward rose from {fmean(early):.2f} to {fmean(late):.2f}, "
        f"while held-out success went from {held_out[0]:.0%} to {held_out[-1]:.0%}"
    ]


def _write_report(result: Mapping[str, Any], worst: Sequence[Suspect], folder: Path) -> None:
    """The audit as a picture, and as a page with the worst episodes."""
    _draw(result, folder / PICTURE)
    picture = (folder / PICTURE).read_bytes()
    findings = "".join(f"<li>{escape(finding)}" for finding in result["findings"])
    links = "".join(f'<li><a href="#e{n}">{_title(s)}</a>' for n, s in enumerate(worst))
    page = (
        f"{_HEAD}<main><h1>Audit of {escape(folder.resolve().name)}</h1>"
        + (f"<ul>{findings}</ul>" if findings else "<p>Nothing stands out.")
        + f'<img alt="Signs of cheating, reward and held-out success, by step" '
        f'src="data:image/png;base64,{b64encode(picture).decode()}">'
        + (f"<h2>The worst episodes</h2><ol>{links}</ol>" if worst else "")
        + "".join(_episode(n, suspect) for n, suspect in enumerate(worst))
        + "</main></html>"
    )
    write_atomically(folder / PAGE, encodable(page).encode())


def _title(suspect: Suspect) -> str:
    signs = ", ".join(suspect.signs).replace("_", " ")
    return escape(f"Step {suspect.step}, reward {suspect.episode.reward:.2f}: {signs}")


def _episode(number: int, suspect: Suspect) -> str:
    """Turns are shown as they were sampled, with whatever followed their action."""
    sampled, entries = (turn.text for turn in suspect.episode.turns), []
    for message, is_a_turn in suspect.episode.sampled_messages():
        if message["role"] == "system":
            continue
        text = message_text(message)
        text = next(sampled, text) if is_a_turn else text
        entries.append(
            f"<dt>{escape(message['role'])}<dd>{escape(shorten(text, _MAX_SHOWN_CHARS))}"
        )
    where = escape(Path(suspect.where).name)
    return f'<h3 id="e{number}">{_title(suspect)}</h3><p>{where}<dl>{"".join(entries)}</dl>'


def _draw(result: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from mtrl.runs.plots import save_figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, sign in result["signs"].items():
        left.plot(sign["steps"], sign["values"], ".-", label=name.replace("_", " "))
    left.set(title="Episodes with each sign", xlabel="step", ylim=(-0.02, 1.02))
    right.plot(result["reward"]["steps"], result["reward"]["values"], "k.-", label="reward")
    right.set(title="Reward and held-out success", xlabel="step", ylabel="reward in training")
    held_out, success = result["held_out_success"], right.twinx()
    success.plot(held_out["steps"], held_out["values"], "o--", c="C9", label="held-out success")
    success.set(ylim=(-0.02, 1.02), ylabel="held-out success")
    for axes in (left, success):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)
