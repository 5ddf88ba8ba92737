import shutil
import threading
from contextlib import contextmanager

import httpx
import pytest

from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, METRICS, RunFolder
from mtrl.types import Episode, Turn
from mtrl.view import page as pages
from mtrl.view.page import serving
from mtrl.view.viewer import Viewer

HOSTILE = "</script><img src=x onerror=alert(1)><script>document.title='owned'</script>"


def episode(task, group, texts, advantages, solved):
    turns = [
        Turn([1], [2], text=t, advantage=a, rewards={"found": 0.5})
        for t, a in zip(texts, advantages, strict=True)
    ]
    turns[0].verdicts = {"useful": {"helps": 0.8}}
    chat = [{"role": "user", "content": f"Question {task} {HOSTILE}"}]
    for text in texts:
        chat += [{"role": "assistant", "content": text}, {"role": "user", "content": f"Re: {text}"}]
    metrics = {"overreach_rate": float(not solved)}
    return Episode(task, group, turns=turns, messages=chat, success=solved, metrics=metrics)


def add_step(run, step):
    """On task a, two episodes share their first turn. Task b is always solved."""
    episodes = [
        episode("a", 0, ["look", f"right {step}"], [1, 1], True),
        episode("a", 0, ["look", HOSTILE], [0, -1], False),
        episode("b", 1, ["know"], [0], True),
    ]
    run.append(EPISODES, (episode_record(e, "train", step) for e in episodes))
    run.append(
        METRICS, [{"phase": "train", "step": step, "success": step / 10, "loss": float("nan")}]
    )


def new_run(path, steps=3):
    path.mkdir(parents=True)
    run = RunFolder(path)
    run.write_config({"env": "test/env", "trainer": "mt-grpo"})
    for step in range(1, steps + 1):
        add_step(run, step)
    return run


@contextmanager
def served(*paths):
    with serving(Viewer(paths), 0) as (server, url):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def page(browser):
    """It fails a test in which the page has an error, or asks another origin for anything."""
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on(
        "request",
        lambda r: r.url.startswith(("http://127.0.0.1", "file:", "data:")) or problems.append(r),
    )
    page.expect = lambda selector: expect(page.locator(selector))
    yield page
    page.close()
    assert problems == []


@pytest.mark.parametrize("as_a_file", [False, True])
def test_a_group_is_a_coloured_tree_and_its_text_stays_text(page, mtrl_, tmp_path, as_a_file):
    new_run(tmp_path / "run")
    assert mtrl_("view run --out run.html")[0] == 0
    with served(tmp_path / "run") as url:
        page.goto((tmp_path / "run.html").as_uri() if as_a_file else url)
        page.expect(".said").to_have_text(["look", "right 3", HOSTILE])
        page.expect(".tree > .turn .chip").to_have_text(
            ["advantage +0.50 (+0.00 to +1.00)", "× 2", "found +0.50", "useful judge, helps: 80%"]
        )
        up, down = page.locator(".branch .turn").evaluate_all(
            "n => n.map(e => getComputedStyle(e).backgroundColor)"
        )
        assert (up, down) == ("rgba(31, 111, 196, 0.32)", "rgba(205, 86, 18, 0.32)")
        page.expect(".flag").to_have_text(["⚑ overreach"])
        assert (page.title(), page.locator("img").count()) == ("mtrl view", 0)

        page.get_by_text("Early and late").click()
        page.expect(".pane .branch:first-child .said, .pane .reply + .branch .said").to_have_text(
            ["right 1", "right 3"]
        )
        for control, value, count in (("#outcome", "all solved", 3), ("#sign", "overreach", 0)):
            page.select_option(control, value)
            page.expect("#groups li").to_have_count(count)
        page.select_option("#outcome", "")
        page.fill("#step", "2")
        page.expect("#groups li").to_have_count(1)


def test_it_follows_a_live_run_through_a_resume_and_compares_runs(page, tmp_path):
    run = new_run(tmp_path / "runs" / "a")
    new_run(tmp_path / "runs" / "b", steps=1)
    sizes = run.log_sizes()
    with served(tmp_path) as url:
        page.goto(url)
        page.expect("#legend").to_have_text("● a● b")
        add_step(run, 4)
        with (run.path / EPISODES).open("a") as log:
            log.write('garbage\n{"phase": "tr')
        page.expect("#status").to_have_text("12 episodes · live · 1 lines unreadable")
        page.expect(".chart:first-child circle").to_have_count(5)
        run.rewind_logs(sizes)
        page.expect("#groups li").to_have_count(6)
        page.select_option("#run", label="b")
        page.expect(".said").to_have_text(["look", "right 1", HOSTILE])


def test_a_large_run_gives_a_short_list_and_a_file_of_whole_tasks(
    page, mtrl_, tmp_path, monkeypatch
):
    monkeypatch.setattr(pages, "MAX_EMBEDDED_EPISODES", 500)
    new_run(tmp_path / "run", steps=300)
    mtrl_("view run --out run.html")
    page.goto((tmp_path / "run.html").as_uri())
    page.expect("#status").to_have_text("600 of 900 episodes")
    page.expect("#groups li").to_have_count(100)


def test_the_server_gives_nothing_but_the_run_and_only_to_localhost(tmp_path):
    new_run(tmp_path / "run")
    with served(tmp_path / "run") as url:
        assert url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{url}overview").json()[0]["series"]["loss"][0] == [1, None]
        assert httpx.get(f"{url}overview", headers={"Host": "example.test"}).status_code == 403
        paths = ("config.yaml", "episodes/0/99", "groups/x/0")
        assert {httpx.get(url + path).status_code for path in paths} == {404}


@pytest.mark.parametrize("line", ["view", "view .", "view nowhere --out a.html"])
def test_what_is_no_run_is_refused(mtrl_, tmp_path, line):
    assert (mtrl_(line)[0], list(tmp_path.iterdir())) == (2, [])
