"""A run's audit as a picture, and as a page with its worst episodes."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtrl.actions import message_text
from mtrl.auditing.run_audit import Suspect
from mtrl.files.atomic import write_atomically
from mtrl.text import encodable, shorten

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


def write_report(result: Mapping[str, Any], worst: Sequence[Suspect], folder: Path) -> None:
    picture = _picture(result)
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
    write_atomically(folder / PICTURE, picture)
    write_atomically(folder / PAGE, encodable(page).encode())


def _title(suspect: Suspect) -> str:
    signs = ", ".join(suspect.signs).replace("_", " ")
    return escape(f"Step {suspect.step}, reward {suspect.episode.reward:.2f}: {signs}")


def _episode(number: int, suspect: Suspect) -> str:
    """Turns are shown as they were sampled, with whatever followed their action."""
    sampled, entries = (turn.text for turn in suspect.episode.turns), []
    for message in suspect.episode.messages[1:]:
        text = message_text(message)
        text = next(sampled, text) if message["role"] == "assistant" else text
        entries.append(
            f"<dt>{escape(message['role'])}<dd>{escape(shorten(text, _MAX_SHOWN_CHARS))}"
        )
    where = escape(Path(suspect.where).name)
    return f'<h3 id="e{number}">{_title(suspect)}</h3><p>{where}<dl>{"".join(entries)}</dl>'


def _picture(result: Mapping[str, Any]) -> bytes:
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
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
