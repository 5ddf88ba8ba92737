"""Commands that read a run's folder."""

import webbrowser
from pathlib import Path

from mtrl.background import in_background
from mtrl.cli import display
from mtrl.cli.flags import Json, Port, Switch, app
from mtrl.runs.export import export_chats
from mtrl.view.page import serving, write_page
from mtrl.view.viewer import Viewer


@app.command
def view(*runs: Path, out: Path | None = None, port: Port = 0, browser: bool = True) -> None:
    """Read runs in the browser, as they go on.

    Args:
        runs: Folders of runs, evaluations or comparisons.
        out: Write one self-contained HTML file instead.
        port: On 127.0.0.1; by default a free one.
        browser: Open the page.
    """
    viewer = Viewer([run.expanduser() for run in runs])
    if out:
        write_page(viewer, out.expanduser())
        print(f"Wrote {out}.")
        return
    with serving(viewer, port) as (server, url):
        print(f"{url}  (Ctrl-C stops)", flush=True)
        if browser:
            in_background(webbrowser.open, url)
        server.serve_forever()


@app.command
def export(
    run: Path, /, *, out: Path, phase: str | None = None, solved: Switch = False, json: Json = False
) -> None:
    """Write episodes as chat JSON Lines.

    Args:
        run: The folder of a run or an evaluation.
        out: The new file.
        phase: By default those of training; else base, warmup or final.
        solved: Only the successes.
    """
    count = export_chats(run.expanduser(), out.expanduser(), phase, solved)
    if json:
        display.show_json({"out": str(out), "episodes": count})
    else:
        print(f"Wrote {count:,} episodes to {out}.")
