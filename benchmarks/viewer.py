"""The viewer on a run of 100,000 episodes, made by repeating a real run's. It needs Chromium."""

import json
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path
from threading import Thread
from time import perf_counter

import cyclopts
from playwright.sync_api import expect, sync_playwright

from mtrl.runs.folder import CONFIG, EPISODES, METRICS, RunFolder
from mtrl.view.page import serving
from mtrl.view.viewer import Viewer

_PER_STEP = 48
_TIMED = "async () => { const start = performance.now(); ACTION; return performance.now() - start }"


def _enlarged(run: Path, folder: Path, episodes: int) -> None:
    (folder / "checkpoints").mkdir()
    for name in (CONFIG, METRICS):
        shutil.copy(run / name, folder / name)
    records = [
        record for _, record in RunFolder(run).read_log(EPISODES) if record["phase"] == "train"
    ]
    with (folder / EPISODES).open("w") as file:
        for number, record in enumerate(islice(cycle(records), episodes)):
            print(json.dumps(record | {"step": 1 + number // _PER_STEP}), file=file)


def main(run: Path, episodes: int = 100_000) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        _enlarged(run, Path(folder), episodes)
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        ).new_page()
        expect.set_options(timeout=600_000)
        with serving(Viewer([Path(folder)]), 0) as (server, url):
            Thread(target=server.serve_forever, daemon=True).start()
            started = perf_counter()
            page.goto(url)
            page.wait_for_selector(".turn")
            print(f"first tree: {perf_counter() - started:.1f} s")
            expect(page.locator("#status")).to_have_text(f"{episodes:,} episodes · live")
            print(f"all read: {perf_counter() - started:.1f} s")
            actions = {
                "a filter": "byId('text').value = 'bank'; showGroups()",
                "opening a group": "await choose(state.groups[9], [state.groups[9]])",
                "reloading all groups": "await load(0)",
            }
            for name, script in actions.items():
                timed = _TIMED.replace("ACTION", script)
                print(f"{name}: {page.evaluate(timed):.0f} ms")
            server.shutdown()


if __name__ == "__main__":
    cyclopts.run(main)
