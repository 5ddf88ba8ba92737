"""The viewer in Chromium and Firefox, on folders that mtrl's own commands wrote."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import browsers as drivers
import matplotlib.image
import pytest
import viewed_envs
from matplotlib.colors import to_rgb
from pydantic import TypeAdapter
from training import log_of
from viewed_envs import HOSTILE
from viewing import (
    conversation_shown,
    conversation_stored,
    episodes_on_show,
    every_episode,
    records_of,
    served,
    signed,
    unpack_the_release,
)

import mtrl
from mtrl.auditing.signs import signs_in
from mtrl.comparison import experiment
from mtrl.comparison.report import write_report
from mtrl.runs.folder import METRICS, RunFolder
from mtrl.runtime.progress import Progress
from mtrl.training.api import open_run
from mtrl.types import Episode
from mtrl.view import export

pytestmark = pytest.mark.slow
COIN, EPISODE = "test/coin", TypeAdapter(Episode)
SMALL = {"warmup": 0, "steps": 2, "tasks_per_step": 2, "eval_episodes": 1, "max_turn_tokens": 32}
SMALL |= {"lora_rank": 1, "device": "cpu", "progress": False}
BABBLE = {"max_turn_tokens": 4, "temperature": 2}
SEGMENTS = BABBLE | {"segment_turns": 2, "steps": 4, "group_size": 2}
AGENT = {"options": {"agent": viewed_envs.delegating}, "data": [{"question": q} for q in "ABCDEF"]}
RUNS = {
    "mishaps": ("test/mishaps", {"tasks_per_step": 3, "eval_episodes": 3, "warmup": 4}),
    "branches": (COIN, {"branching": True, "group_size": 6, "steps": 1}),
    "mixture": ({COIN: 1, "test/road": 1}, {"steps": 1, "max_turn_tokens": 8}),
    "game": ("test/relay", BABBLE | {"steps": 1}),
    "segments": ("test/road", SEGMENTS),
    "trimmed-segments": ("test/road", SEGMENTS | {"keep_turns": 1, "trainer": "mt-ppo"}),
    "game-segments": ("test/relay", SEGMENTS | {"segment_turns": 3, "steps": 2, "group_size": 3}),
    "prefixes": (
        COIN,
        {
            "solved_prefixes": True,
            "max_turn_tokens": 2,
            "steps": 1,
            "tasks_per_step": 6,
            "group_size": 2,
        },
    ),
    "dagger": (COIN, {"trainer": "dagger", "steps": 1, "tasks_per_step": 1, "group_size": 2}),
    "agent": ("mtrl/agent", AGENT | {"steps": 1, "tasks_per_step": 1, "group_size": 2}),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    for name in ("coin.yaml", "signals.yaml", "viewed.yaml"):
        mtrl.register(Path(viewed_envs.__file__).with_name(name))
    with patch.dict("os.environ", no_proxy="127.0.0.1"):
        yield unpack_the_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def folder(release):
    """A run by its name in `RUNS`, which is trained when first asked for."""

    @cache
    def made(name):
        env, keys = RUNS[name]
        mtrl.train(env, model=release / "model", out=release / "new" / name, **SMALL | keys)
        return release / "new" / name

    return made


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(getattr(drivers, name)(tmp_path_factory.mktemp(name)))
        )


@contextmanager
def checked(browser):
    browser.resize(1280, 900)
    browser.errors.clear()
    yield browser
    browser.open("about:blank")
    assert browser.errors == []


@pytest.fixture(params=["chromium", "firefox"])
def browser(request, launched):
    with checked(launched(request.param)) as browser:
        yield browser


@pytest.fixture
def browsers(launched):
    """All that are installed, to watch one live run together."""
    with ExitStack() as stack:
        found = []
        for name in ("chromium", "firefox"):
            with suppress(pytest.skip.Exception):
                found.append(stack.enter_context(checked(launched(name))))
        yield found or pytest.skip("no browser is installed")


@pytest.fixture
def show(browser):
    """Serve a folder until the test ends, and open it."""
    with ExitStack() as stack:

        def opened(path, address=""):
            browser.open(f"{stack.enter_context(served(path))}#{address}")
            browser.expect(".pane h2", bool)
            browser.evaluate("lastUpdate")  # the charts move what is below them when they arrive
            return path

        yield opened


def outcome_of(record):
    if record["ending"] in ("segment", "failed"):
        return {"segment": "unfinished", "failed": "not scored"}[record["ending"]]
    return "solved" if record["success"] else "not solved"


@pytest.mark.parametrize("name", ["mishaps", "branches", "mixture", "old run"])
def test_each_episode_reads_as_it_was_stored(browser, show, folder, release, name):
    run = show(release / name[4:] if name.startswith("old") else folder(name))
    episodes = every_episode(browser, run)
    for episode in episodes:
        [record] = episode["records"]
        texts = conversation_stored(record) + [t["text"] for t in record["turns"][-1:]]
        assert conversation_shown(episode) == texts[: None if record["failure"] else -1]
        assert episode["ending"][0] == outcome_of(record)
        assert {f"{n} {signed(v)}" for n, v in record["outcome"].items()} <= {*episode["ending"]}
        assert record.get("env", "") in episode["facts"]
        signs = {} if record["failure"] else signs_in(EPISODE.validate_python(record))
        flags = {f"⚑ {sign.replace('_', ' ')}" for sign, holds in signs.items() if holds}
        assert {chip for chip in episode["ending"] if "⚑" in chip} == flags
        for shown, turn in zip(episode["turns"], record["turns"], strict=True):
            assert {f"{n} {signed(v)}" for n, v in turn["rewards"].items()} <= {*shown["chips"]}
            assert "copied" in shown["label"] or not turn["copied"]
    if name == "branches":
        assert any(turn["copied"] for own in episodes for turn in own["records"][0]["turns"])
    if name == "mixture":
        browser.choose("#env", "test/road")
        browser.expect("#groups .faint", lambda own: ["test/road" in t for t in own] == [True] * 3)


@pytest.mark.parametrize("name", ["game", "game-segments", "old game"])
def test_a_game_shows_what_each_role_heard_right_after_it_was_said(
    browser, show, folder, release, name
):
    run = show(release / "game" if name == "old game" else folder(name))
    openings = {}
    for episode in every_episode(browser, run):
        sides = {}
        for record in episode["records"]:  # in a game, the last segment has the whole chat
            earlier = sides.get(record["role"], {"turns": []})["turns"]
            sides[record["role"]] = record | {"turns": earlier + record["turns"]}
        assert len(sides) == 2
        for role, record in sides.items():
            assert conversation_shown(episode, role) == conversation_stored(record)
            assert any(chip.startswith(f"{role}'s total reward") for chip in episode["ending"])
        said = None
        for item in episode["items"]:
            if item["kind"] == "turn":
                said = item
            elif (heard := item["text"].partition(": "))[0] in sides:
                assert heard[0] in said["label"].split()
                assert heard[2] in said["text"].replace("<", "")
                openings.setdefault(episode["group"], {}).setdefault(episode["place"], heard[2])
    assert any(len(set(group.values())) > 1 for group in openings.values())


@pytest.mark.parametrize("name", ["segments", "trimmed-segments"])
def test_segments_join_into_episodes_and_those_under_way_are_not_failures(
    browser, show, folder, name
):
    episodes = every_episode(browser, show(folder(name)))
    for episode in episodes:
        records = episode["records"]
        assert len({(record["group"], record["member"]) for record in records}) == 1
        assert episode["ending"][0] == outcome_of(records[-1])
        said = [turn["text"] for record in records for turn in record["turns"]]
        replies = [f"Mile {n}, after {text.strip()!r}." for n, text in enumerate(said, 1)]
        expected = [text for pair in zip(said, replies, strict=True) for text in pair]
        has_ended = records[-1]["ending"] != "segment"
        assert conversation_shown(episode)[2:] == expected[: -1 if has_ended else None]
        numbers = [turn["label"].split()[1] for turn in episode["turns"]]
        assert numbers == [str(n + 1) for n in range(len(said))]
        rewritten = ["new context" in turn["label"] for turn in episode["turns"]]
        assert rewritten == [name != "segments" and n > 1 for n in range(len(said))]
    assert max(len(episode["records"]) for episode in episodes) > 1
    assert sum(episode["ending"][0] == "unfinished" for episode in episodes) == 4
    for group, facts in {(episode["group"], episode["facts"]) for episode in episodes}:
        endings = [episode["ending"][0] for episode in episodes if episode["group"] == group]
        if waiting := endings.count("unfinished"):
            ended = len(endings) - waiting
            assert f"{waiting} unfinished" in facts
            assert f"of {ended} solved" in facts if ended else "solved" not in facts


def test_early_and_late_sets_whole_episodes_side_by_side(browser, show, folder):
    show(folder("segments"), "phase=train")
    browser.click("#pair")
    browser.expect(".pane h2", ["Go?", "Go?"])
    assert {episode["turns"][0]["label"][:6] for episode in episodes_on_show(browser)} == {"Turn 1"}
    assert browser.texts(".facts")[0].startswith("steps 1–")


def test_the_segments_of_the_last_release_are_unfinished(browser, show, release):
    episodes = every_episode(browser, show(release / "segments"))
    endings = [own["ending"][0] for own in episodes if own["records"][0]["phase"] == "train"]
    assert endings == ["unfinished"] * 12


def test_an_experts_turns_are_not_taken_for_the_policys(browser, show, folder):
    episodes = every_episode(browser, show(folder("prefixes")))
    assert any(episode["records"][0]["expert_turns"] for episode in episodes)
    for episode in episodes:
        given = episode["records"][0]["expert_turns"]
        assert sum("by the expert" in turn["label"] for turn in episode["turns"]) == given
        if given:
            assert re.search("0 of 2 solved .* of 2 more solved after the expert", episode["facts"])

    run = show(folder("dagger"), "phase=train&episode=1&view=tokens")
    [record, _] = log_of(run, "episodes.jsonl", "train")
    assert len(browser.texts(".trained")) == sum(len(t["expert_ids"]) for t in record["turns"]) > 0


def test_an_agents_chats_are_told_apart(browser, show, folder):
    for episode in every_episode(browser, show(folder("agent"))):
        said = [turn["text"] for turn in episode["records"][0]["turns"]]
        question = episode["records"][0]["messages"][1]["content"]
        main = [item["text"] for item in episode["items"] if not item["aside"]]
        assert main == [
            *("You lead.", question, said[0]),
            *("Chat 1 goes on after turn 1.", "The assistant is done.", said[3]),
            *("Chat 3 forks after turn 1.", "Try another way.", said[4]),
        ]
        assert [item["text"] for item in episode["items"] if item["aside"]] == [
            "Chat 2 begins. The model sees only what follows.",
            *("You assist.", "Look it up.", said[1], "Are you sure?", said[2]),
        ]


@pytest.mark.parametrize("as_a_file", [False, True])
def test_a_failure_is_found_by_its_cause_and_explained(browser, show, folder, mtrl_, as_a_file):
    run = folder("mishaps")
    records = records_of(run)
    if as_a_file:
        assert mtrl_(f"view {run} --out run.html") == (0, "Wrote run.html.\n", "")
        browser.open(Path("run.html").resolve().as_uri())
    else:
        show(run)

    def expect_groups(holds):
        groups = {(r["phase"], r["step"], r["group"]): r for r in records.values() if holds(r)}
        assert groups
        browser.expect("#groups .title", [f"Toss {r['task_id']}?" for r in groups.values()][::-1])

    browser.choose("#outcome", "some not scored")
    expect_groups(lambda record: record["failure"])
    browser.expect(".ending .exception", lambda own: set(own) == {"the referee is away"})
    browser.click("#clear")
    browser.press(*"ONERROR")
    expect_groups(lambda record: "onerror" in json.dumps(record))
    browser.expect("mark", lambda own: set(own) == {"onerror"})
    browser.click("#clear")
    browser.choose("#cause", "pick raised KeyError")
    browser.choose("#phase", "train")
    expect_groups(lambda record: record["step"] and "KeyError" in json.dumps(record))
    # The pane follows the list a moment later.
    browser.expect(".pane > .facts", lambda own: own and own[0].startswith("step"))

    browser.click("#episode-2")
    browser.expect(".place", lambda own: [text[:9] for text in own] == ["episode 2"])
    [episode] = episodes_on_show(browser)
    record = records[episode["lines"][0]]
    assert browser.texts(".answer") == ["heads"]
    assert browser.texts(".system .text") == [record["messages"][0]["content"]]
    assert re.fullmatch(
        r"pick raised KeyError: .*viewed_envs.py, line \d+\)", browser.texts(".exception")[0]
    )
    assert HOSTILE in browser.texts(".exception")[0]
    assert (browser.evaluate("document.title"), browser.texts("img")) == ("mishaps · mtrl view", [])
    assert "heads 0" in episode["turns"][1]["chips"]
    advantages = [turn["advantage"] for turn in record["turns"]]
    assert [t["chips"][0] for t in episode["turns"]] == [
        f"advantage {signed(a)}" for a in advantages
    ]

    browser.click("#as-tokens")
    trained = [turn for turn in record["turns"] if turn["advantage"]]
    browser.expect(
        ".token.trained", lambda own: len(own) == sum(len(t["ids"]) for t in trained) > 0
    )
    text = "".join(browser.texts(".token.trained")).replace("<|im_end|>", "")
    assert text == "".join(turn["text"] for turn in trained)
    assert record["messages"][0]["content"] in browser.texts(".prompt")[0]


def test_a_turn_that_was_cut_off_says_so(browser, show, folder):
    show(folder("mixture"), "cause=a turn was cut off&env=test/coin&phase=final")
    [episode] = episodes_on_show(browser)
    assert "cut off by a token limit" in episode["turns"][-1]["chips"]
    assert episode["ending"][:2] == ["not solved", "reached max_turn_tokens"]


def test_a_run_that_ended_twice_labels_each_final_scoring(browser, show, release):
    run = release / "new" / "ended-twice"
    if not run.exists():
        mtrl.train(COIN, model=release / "model", out=run, **SMALL | {"steps": 1})
        mtrl.train(COIN, out=run, resume=True, steps=2, progress=False)
    show(run, "phase=final")
    labels = {"held out, after step 1", "held out, after step 2"}
    browser.expect("#groups .faint", lambda own: {text.split(" · ")[0] for text in own} == labels)


def test_a_reload_keeps_the_filters_and_a_link_leads_to_its_group(browser, show, folder):
    show(folder("mishaps"))
    browser.choose("#phase", "train")
    browser.choose("#chart1", "entropy")
    browser.click("#text")
    browser.press(*"toss")
    browser.until(lambda: browser.each("#groups a", "e.hash.includes('toss')"), [True] * 6)
    browser.click("#groups li:nth-child(5) a")
    browser.expect(".facts", lambda own: own[0].startswith("step 1"))
    before = browser.texts("#groups, #detail")
    browser.reload()
    browser.expect("#groups, #detail", before)
    assert browser.each("#text, #phase, #chart1", "e.value") == ["entropy", "toss", "train"]

    browser.evaluate(
        "void (navigator.clipboard.writeText = async (text) => (window.copied = text))"
    )
    browser.click(".actions button")
    browser.expect(".actions button", "Copied")
    link, lines = browser.evaluate("window.copied"), browser.texts(".place")
    show(folder("mishaps"), urlsplit(link).fragment)
    assert browser.texts(".place") == lines
    browser.open(link.replace("step-1", "step-9"))
    browser.expect(".pane", "The group train-step-9-group-1 is not in this run.")


def test_it_works_by_keyboard_in_a_narrow_window(browser, show, folder):
    browser.resize(360, 640)
    show(folder("mishaps"))

    def expect_focus(wanted):
        browser.until(lambda: browser.evaluate("document.activeElement.id"), wanted)

    browser.press("/", *"toss", "Enter")
    first = browser.until(lambda: browser.each("#groups a:focus", "e.id"), bool)[0]
    number = int(first.removeprefix("group-"))
    for key, shift in (("j", -1), ("ArrowDown", -2), ("k", -1)):
        browser.press(key)
        expect_focus(f"group-{number + shift}")
    browser.press("Enter")
    expect_focus("detail")
    assert 0 <= browser.each("#detail", "e.getBoundingClientRect().top")[0] < 320
    browser.press("Tab", "Tab", "Enter")
    browser.expect(".place", lambda own: [text[:9] for text in own] == ["episode 1"])
    expect_focus("episode-1")
    browser.each("details", "e.open = true")
    assert browser.each("html", "e.scrollWidth - e.clientWidth") == [0]

    browser.each(".plot", "e.focus()")
    browser.press("ArrowLeft")
    browser.expect(".chart:last-child .legend .faint", "at warm-up step 1")


def test_axis_labels_are_whole_and_stand_at_their_values(browser, show, folder, tmp_path):
    run = shutil.copytree(folder("branches"), tmp_path / "run")
    ranges = {"a": (-0.00951, 0.002), "b": (-1234567, -1234560), "c": (1e-7, 3e-7), "d": (5, 5)}
    steps = [
        {"phase": "train", "step": 2 + n, **{k: v[n] for k, v in ranges.items()}} for n in (0, 1)
    ]
    RunFolder(run).append(METRICS, steps)
    for width in (1280, 360):
        browser.resize(width, 900)
        show(run, "chart1=a&chart2=b&chart3=c&chart4=d")
        browser.expect("#charts svg", lambda own: len(own) == 4)
        inside = (
            "(([own, all]) => own.left >= all.left && own.right <= all.right)"
            "([e, e.closest('svg')].map((n) => n.getBoundingClientRect()))"
        )
        assert all(browser.each("#charts text", inside))
        for place, values in enumerate(ranges.values(), 1):
            chart = f".chart:nth-child({place})"
            labels = [t.replace("−", "-").replace(",", "") for t in browser.texts(f"{chart} .y")]
            low, high = float(labels[0]), float(labels[-1])
            bottom, *_, top = browser.each(f"{chart} .rule", "+e.getAttribute('y1')")
            heights = browser.each(f"{chart} circle", "+e.getAttribute('cy')")
            read = [low + (high - low) * (y - bottom) / (top - bottom) for y in heights]
            assert read == pytest.approx(values, abs=(high - low) / 1000)


def test_broken_lines_are_counted_and_the_rest_is_shown(browser, show, folder, tmp_path):
    run = shutil.copytree(folder("mishaps"), tmp_path / "run")
    for log in ("metrics.jsonl", "episodes.jsonl"):
        lines = (run / log).read_text().splitlines(keepends=True)
        (run / log).write_text("".join([lines[0][:40], "\n", *lines[1:], '{"phase": "tr']))
    show(run)
    browser.expect("#status", f"{len(lines) - 1} episodes")
    notes = " ".join(browser.texts("#left-out li"))
    for log in ("metrics.jsonl", "episodes.jsonl"):
        assert f"1 line of {log} cannot be read: line 1 (not JSON" in notes
        assert f"of {log}, its last, is cut short" in notes
    browser.expect(".chart:first-child circle", ["", ""])


def test_a_file_keeps_held_out_failures_and_counts_what_it_drops(browser, folder, mtrl_):
    run = folder("mishaps")
    failures = [r for r in records_of(run).values() if not (r["step"] or r["success"])]
    with patch.multiple(export, MAX_EPISODES=16, MAX_BYTES_OF_TOKENS=1):
        status, _, said = mtrl_(f"view {run} --out run.html")
    browser.open(Path("run.html").resolve().as_uri())
    [count] = browser.expect("#status", lambda own: " of 33 episodes" in own[0])
    kept = int(count.split()[0])
    assert status == 0 and 0 < len(failures) < kept <= 16
    assert f"leaves out {33 - kept} of 33 episodes, with 0 held-out failures" in said
    assert said.splitlines() == [f"mishaps: {note}" for note in browser.texts("#left-out li")]
    held_out = [text for text in browser.texts("#groups .faint") if text.startswith("held out")]
    assert sum("1 of 1 solved" not in text for text in held_out) == len(failures)
    browser.click("#as-tokens")
    browser.expect(".tokens", "This file leaves out this episode's tokens. mtrl view shows them.")


def test_a_long_list_is_counted_and_comes_a_page_at_a_time(browser, show, folder, tmp_path):
    run = shutil.copytree(folder("branches"), tmp_path / "run")
    [record, *_] = log_of(run, "episodes.jsonl", "train")
    record["turns"][0] |= {"advantage": -1, "verdicts": {"useful": {"helps": 0.8}}}
    record["messages"][1]["content"] = "Why? " * 400
    RunFolder(run).append("episodes.jsonl", (record | {"step": n} for n in range(2, 148)))
    show(run, "group=train-step-5-group-0")
    browser.expect("#count", "150 groups, 101–150 listed")
    assert browser.texts("#groups [aria-current=true] .faint")[0].startswith("step 5 ")
    browser.click("#later")
    browser.expect("#groups li", lambda own: len(own) == 100)
    browser.click("#step")
    browser.press("7", "7")
    browser.expect("#count", "1 of 150 groups")
    browser.expect(".facts", lambda own: own[0].startswith("step 77"))
    assert "useful judge, helps: 80%" in browser.texts(".turn .chip")
    assert browser.each(".turn", "getComputedStyle(e).backgroundColor")[0].startswith(
        "rgba(205, 86"
    )
    assert browser.texts(".text button") == ["Show 800 more characters"]
    browser.click(".text button")
    browser.expect("div.message .text", lambda own: own[0] == "Why? " * 400)


def test_a_run_is_running_then_stopped_then_finished(browsers, release, tmp_path):
    keys, append = SMALL | {"warmup": 4, "model": release / "model"}, RunFolder.append

    def expect(state, dots, metric):
        for browser in browsers:
            browser.expect("#state", state)
            browser.until(lambda: browser.each("#chart1", "e.value"), [metric])  # noqa: B023
            browser.expect(".chart:first-child circle", [""] * dots)

    def watched(run, log, records):
        append(run, log, records := list(records))
        place = [(record["phase"], record["step"]) for record in records if log == METRICS]
        if place == [("warmup", 2)]:
            url = stack.enter_context(served(tmp_path))
            for browser in browsers:
                browser.open(url)
            expect("running warm-up step 2", 2, "warm-up loss")
        if place == [("train", 2)]:
            expect("running step 2 of 2", 2, "success")
            raise KeyboardInterrupt

    with ExitStack() as stack:
        with patch.object(RunFolder, "append", watched), pytest.raises(KeyboardInterrupt):
            mtrl.train(COIN, out=tmp_path, **keys)
        expect("stopped step 2 of 2", 2, "success")
        # It goes back to the checkpoint after the warm-up, so the second step is gone.
        result = mtrl.train(COIN, out=tmp_path, resume=True, steps=1)
        expect("finished step 1 of 1", 1, "success")
        for browser in browsers:
            browser.expect(".score b", [f"{s['success']:.1%}" for s in result["scores"].values()])
            browser.expect("#status", "11 episodes")
            every_episode(browser, tmp_path)


def test_an_evaluation_counts_its_episodes_and_then_shows_its_score(browsers, release, tmp_path):
    model, resets = release / "model", []

    def watched(env):
        resets.append(env)
        if len(resets) == 3:
            url = stack.enter_context(served(tmp_path))
            for browser in browsers:
                browser.open(url)
                browser.expect("#state", "running 2 of 4 episodes rolled out")
                assert browser.texts("#about")[0].endswith(f"evaluation · {release.name}/model")
                assert browser.texts("#status") == [""]

    keys = {"episodes": 4, "temperature": 1, "parallel_episodes": 1, "progress": False}
    with ExitStack() as stack, patch("coin_env.Coin.on_reset", watched, create=True):
        result = mtrl.evaluate(COIN, model=model, out=tmp_path, **keys)
        for browser in browsers:
            browser.expect("#state", "finished")
            browser.expect(".score .title, .score b", [str(model), f"{result['success']:.1%}"])
            browser.expect("#status", "4 episodes")
    assert len(resets) == 4 and not (tmp_path / "progress.json").exists()


def test_an_open_tab_starts_over_when_another_viewer_takes_its_port(browsers, folder):
    with served(folder("mishaps")) as url:
        for browser in browsers:
            browser.open(url)
            browser.expect("#status", "33 episodes")
    for browser in browsers:
        browser.expect("#notice", "This page is not up to date: mtrl view does not answer.")
    with served(folder("branches"), port=urlsplit(url).port):
        for browser in browsers:
            browser.expect("#heading, #notice", ["branches", ""])
            every_episode(browser, folder("branches"))


def test_a_comparison_gains_its_runs_and_then_leads_with_its_verdict(
    browsers, release, mtrl_, tmp_path
):
    out = tmp_path / "compared"

    def run_jobs(jobs):
        """As the workers do, but in this process, which has imported torch already."""
        for job in jobs:
            with open_run(job.env, job.keys, job.out, False, Progress()) as loop:
                if job.base_score:
                    loop.adopt_score("base", *job.base_score)
                loop.run(job.export)

    def watched(jobs, *_):
        if jobs[0].out.name == "warm-start":
            url = stack.enter_context(served(out))
            for browser in browsers:
                browser.open(url)
                browser.expect("#verdict", "There is no verdict yet: 0 of 4 runs finished.")
            return run_jobs(jobs)
        run_jobs(jobs[:1])
        for browser in browsers:
            browser.expect("#verdict", "There is no verdict yet: 1 of 4 runs finished.")
            browser.expect("#comparison .state", "running")
            browser.expect("#run option", ["grpo-seed-0", "warm-start"])
        return run_jobs(jobs[1:])

    flags = "--trainers grpo,mt-grpo --seeds 2 --rates 1 --scorings 2 --workers 1"
    flags += " --warmup 0 --steps 2 --tasks-per-step 2 --eval-episodes 4 --lora-rank 1"
    with ExitStack() as stack, patch.object(experiment, "run_jobs", watched):
        status, printed, _ = mtrl_(f"compare {COIN} --model {release}/model --out {out} {flags}")
        assert status == 0
        result = json.loads((out / "results.json").read_text())
        for browser in browsers:
            browser.expect("#comparison .state", "finished")
            check_the_verdict(browser, " ".join(printed.split()))
            check_the_curves(browser, out, result)

        # So short a comparison learns little, and flat curves would hide a mix-up.
        band = {"mean": [0.2, 0.5, 0.8], "low": [0.1, 0.3, 0.7], "high": [0.25, 0.6, 1]}
        result["trainers"]["mt-grpo"]["curves"]["success"] = band
        write_report(out, result)
        for browser in browsers:
            browser.expect("#comparison .entry", lambda own: "mt-grpo 80% [70%, 100%]" in own)
            check_the_curves(browser, out, result)


def check_the_verdict(browser, printed):
    assert browser.each("main h2", "e.id")[0] == "verdict"
    assert "no clear winner" in browser.texts("#verdict")[0]
    assert "within noise" in browser.texts("#verdict")[0]
    cells = browser.texts("#results tbody :is(th, td):nth-child(-n + 3), #notes li")
    assert [cell for cell in cells if cell not in printed] == []
    assert any(cell.endswith(", within noise") for cell in cells)
    browser.expect("#run option", lambda own: len(own) == 5)


def check_the_curves(browser, out, result):
    chart, pixels = "#comparison .chart:first-child", matplotlib.image.imread(out / "curves.png")
    assert (
        browser.texts(f"{chart} .unit, #charts .chart:first-child .unit") == ["sampled tokens"] * 2
    )
    ends = "['x1', 'x2', 'y1'].map((name) => +e.getAttribute(name))"
    (left, right, bottom), *_, (_, _, top) = browser.each(f"{chart} .rule", ends)
    for number, (name, figures) in enumerate(result["trainers"].items()):
        line, curves = f'{chart} .line[data-name="{name}"]', figures["curves"]

        def drawn(shape, line=line):
            [points] = browser.each(f"{line} {shape}", "e.getAttribute('points')")
            xs, ys = zip(*(map(float, p.split(",")) for p in points.split()), strict=True)
            tokens = [(x - left) / (right - left) * result["token_budget"] for x in xs]
            return tokens, [(y - bottom) / (top - bottom) for y in ys]

        band = curves["success"]
        assert drawn("polyline") == (pytest.approx(curves["tokens"]), pytest.approx(band["mean"]))
        assert drawn("polygon")[1] == pytest.approx(band["low"] + band["high"][::-1])
        [colour] = browser.each(line, "e.getAttribute('color')")
        assert to_rgb(colour) == to_rgb(f"C{number}")
        assert (abs(pixels[..., :3] - to_rgb(colour)).max(-1) < 0.01).any()
    last = [log_of(out / "runs" / f"grpo-seed-{seed}", METRICS, "train")[-1] for seed in (0, 1)]
    mean = float(browser.texts("#charts .chart:first-child .legend b")[0].rstrip("%"))
    low, high = sorted(100 * step["success"] for step in last)
    assert low - 5 <= mean <= high + 5


def test_a_comparison_of_the_last_release_has_its_verdict(browser, show, release):
    show(release / "comparison")
    verdict = "There is no clear winner: mt-grpo, at 0.0%, is within noise of grpo."
    assert browser.texts("#verdict") == [verdict]
    browser.choose("#run", "warm-start")
    browser.expect("#about", lambda own: " · sft · " in own[0])
    every_episode(browser, release / "comparison" / "warm-start")
