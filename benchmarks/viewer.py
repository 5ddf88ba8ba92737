"""The viewer on a small and on a large run, made by repeating a real run's. It needs Chromium."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter

import cyclopts
from playwright.sync_api import Page, expect, sync_playwright

from mtrl.runs.folder import CONFIG, EPISODES, METRICS, RunFolder
from mtrl.view.server import serving
from mtrl.view.viewer import Viewer

_PER_STEP, _SMALL, _REPEATS = 48, 1000, 7
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_TIMED = """async (changes) => {
  await lastUpdate;
  const start = performance.now();
  history.replaceState(null, "", `#${new URLSearchParams(changes)}`);
  await update({ asksAgain: false });
  document.body.getBoundingClientRect();
  return performance.now() - start;
}"""
_READING = """
import pathlib, sys, time
from mtrl.view.viewer import Viewer
viewer, start = Viewer([pathlib.Path(sys.argv[1])]), time.process_time()
while viewer.advance():
    pass
print(time.process_time() - start)
"""


def _enlarged(run: Path, folder: Path, episodes: int) -> Path:
    (folder / "checkpoints").mkdir(parents=True)
    for name in (CONFIG, METRICS):
        shutil.copy(run / name, folder / name)
    records = [own for _, own in RunFolder(run).read_log(EPISODES) if own["phase"] == "train"]
    with (folder / EPISODES).open("w") as file:
        for number, record in enumerate(islice(cycle(records), episodes)):
            print(json.dumps(record | {"step": 1 + number // _PER_STEP}), file=file)
    return folder


def _milliseconds(page: Page, folder: Path, episodes: int) -> dict[str, float]:
    actions = {
        "a filter": lambda n: {"outcome": ("mixed", "not all solved")[n % 2]},
        "a search": lambda n: {"text": ("bank", "mayor")[n % 2]},
        "opening a group": lambda n: {"group": f"train-step-{1 + n}-group-1"},
    }
    with serving(Viewer([folder])) as url:
        started = perf_counter()
        page.goto(url)
        page.wait_for_selector(".turn")
        times = {"the first tree": 1000 * (perf_counter() - started)}
        expect(page.locator("#status")).to_have_text(f"{episodes:,} episodes", timeout=600_000)
        for name, address in actions.items():
            times[name] = median(page.evaluate(_TIMED, address(n)) for n in range(_REPEATS))
        page.goto("about:blank")
    return times


def _seconds_to_read(folder: Path, checkout: Path) -> float:
    """Those of the processor, which other work on the machine hardly changes."""
    environ = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-c", _READING, str(folder)]
    return float(subprocess.check_output(command, env=environ, cwd=folder))


def main(run: Path, episodes: int = 100_000, against: Path | None = None) -> None:
    """`against` is another checkout of mtrl, whose reading of the log is timed too."""
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folders = {n: _enlarged(run, Path(scratch, str(n)), n) for n in (_SMALL, episodes)}
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        page = browser.new_page()
        _milliseconds(page, folders[_SMALL], _SMALL)  # imports and the browser's start
        small, large = (_milliseconds(page, folder, n) for n, folder in folders.items())
        for name, own in large.items():
            print(f"{name}: {own:.0f} ms, {own / small[name]:.1f} times that at {_SMALL:,}")
        ours = _seconds_to_read(folders[episodes], Path(__file__).parents[1])
        print(f"reading all {episodes:,}: {ours:.1f} s")
        if against:
            theirs = _seconds_to_read(folders[episodes], against)
            print(f"that is {ours / theirs:.2f} times the {theirs:.1f} s of {against}")


if __name__ == "__main__":
    cyclopts.run(main)
