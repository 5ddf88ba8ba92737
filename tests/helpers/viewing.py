"""Serving the viewer, and reading back from a page what it says of each stored episode."""

import json
import re
import tarfile
from pathlib import Path

from mtrl.chat.actions import message_text
from mtrl.view.server import serving
from mtrl.view.viewer import Viewer

_RELEASE = Path(__file__).parents[1] / "released" / "510e928" / "stored.tar.xz"

# Of an ending's link: the nodes on the way to it from the root of the tree.
_PATH_TO_THE_ENDING = """{
  const texts = (node, selector) => [...node.querySelectorAll(selector)].map((n) => n.textContent);
  const nodes = [];
  for (let node = e.closest('.ending'); node.closest('.tree'); node = node.parentElement) {
    nodes.unshift(...node.querySelectorAll(':scope > :is(.turn, .message, .note)'));
  }
  const items = nodes.map((node) => ({
    kind: node.classList[0],
    label: texts(node, '.label')[0],
    text: texts(node, '.text')[0] ?? node.textContent,
    chips: texts(node, '.chip'),
    aside: node.classList.contains('aside'),
  }));
  return { place: e.textContent, items, ending: texts(e.closest('.ending'), '.chip') };
}"""


def served(*paths, port=0):
    return serving(Viewer(paths), port)


def unpack_the_release(folder):
    """Its `model` mostly keeps the format of test/coin and test/signals."""
    with tarfile.open(_RELEASE) as archive:
        archive.extractall(folder, filter="data")
    for path in folder.rglob("*.yaml"):
        path.write_text(path.read_text().replace("STORED_HERE", str(folder)))
    return folder


def records_of(run):
    """By line number."""
    lines = (run / "episodes.jsonl").read_text().splitlines()
    return dict(enumerate(map(json.loads, lines), 1))


def episodes_on_show(browser):
    episodes = browser.each(".place", _PATH_TO_THE_ENDING)
    for episode in episodes:
        episode["lines"] = list(map(int, re.findall(r"\d+", episode["place"].partition("(")[2])))
        episode["turns"] = [item for item in episode["items"] if item["kind"] == "turn"]
    return episodes


def every_episode(browser, run):
    """Open each listed group in turn. Between them, they must show each line of the log once."""
    records, episodes = records_of(run), []
    browser.expect("#status", lambda own: "episode" in own[0] and "reading" not in own[0])
    for entry in browser.each("#groups a", "e.id"):
        browser.each(f"#{entry}", "e.click()")
        browser.expect(f"#{entry.replace('group', 'copy')}", "Copy link")
        facts = browser.texts(".facts")[0]
        for episode in episodes_on_show(browser):
            own = [records[line] for line in episode["lines"]]
            episodes.append(episode | {"records": own, "facts": facts, "group": entry})
    assert sorted(line for episode in episodes for line in episode["lines"]) == list(records)
    assert browser.texts("#status") == [f"{len(episodes)} episodes"]
    return episodes


def conversation_shown(episode, role=""):
    """The texts that a role said and was shown, in their order on the page."""
    return [
        item["text"]
        for item in episode["items"]
        if not item["label"].startswith("Tools") and (not role or role in item["label"].split())
    ]


def conversation_stored(record):
    """A call is stored parsed among the messages, so a turn's own text stands for it."""
    turns = iter(record["turns"])
    return [
        next(turns)["text"] if message["role"] == "assistant" else message_text(message)
        for message in record["messages"]
    ]


def signed(value):
    return f"{value:+.2f}".replace("-", "−") if value else "0"
