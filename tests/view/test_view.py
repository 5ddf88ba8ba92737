"""What the viewer reads from folders, and what its server answers."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
from viewing import records_of, served, unpack_the_release

from mtrl import UsageError
from mtrl.comparison.summary import Trial
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, EVAL_CONFIG, METRICS, RunFolder, is_in_use, locked
from mtrl.runtime.background import in_background
from mtrl.types import Episode, Turn
from mtrl.view import curves, export
from mtrl.view.viewer import Viewer


@pytest.fixture
def release(tmp_path):
    return unpack_the_release(tmp_path / "release")


def read(*paths):
    viewer = Viewer(paths)
    while viewer.advance():
        pass
    return viewer


def new_run(path, records=(), **config):
    path.mkdir(parents=True, exist_ok=True)
    run = RunFolder(path)
    run.write_config({"env": "test/env", "trainer": "mt-grpo", **config})
    run.append(EPISODES, records)
    return run


def segment(step, said, first=0, past=(), **fields):
    """`past` are earlier turns that its messages repeat."""
    chat = [{"role": "system", "content": "Walk."}, {"role": "user", "content": "Go?"}]
    for text in (*past, *said):
        chat += [{"role": "assistant", "content": text}, {"role": "user", "content": f"Re {text}"}]
    turns = [Turn([1], [2], text=text) for text in said]
    fields = {"ending": "segment", "first_turn": first, "messages": chat, "turns": turns} | fields
    return episode_record(Episode("a", 0, **fields), "train", step)


def texts_of(episode):
    return [item["text"] for item in episode["items"][2:]]


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def test_the_command_serves_a_run_until_ctrl_c(release):
    command = [sys.executable, "-m", "mtrl", "view", release / "run", "--no-browser"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        try:
            url = process.stdout.readline().split()[0]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                paths = ("summary/0", "chart/0?metric=reward", "groups/0/0")
                summary, chart, listing = (client.get(path).json() for path in paths)
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 130
        finally:
            process.kill()
    steps = [json.loads(line) for line in (release / "run" / METRICS).read_text().splitlines()]
    assert summary["about"].startswith("test/coin · mt-ppo")
    assert chart["lines"][0]["points"] == [[step["step"], step["reward"]] for step in steps]
    assert listing.items() >= {"epoch": 0, "progress": 1, "unreadable": 0}.items()
    records = [records_of(release / "run")[line] for line in range(3, 7)]
    group = {"id": 2, "phase": "train", "step": 1, "task": records[0]["task_id"], "size": 4}
    group |= {"role": "", "solved": sum(record["success"] for record in records)}
    assert listing["groups"][2].items() >= group.items()


def test_the_server_gives_nothing_but_the_run_and_only_to_localhost(tmp_path):
    run = new_run(tmp_path, [segment(1, ["1"], metrics={"odd": float("nan")})])
    run.append(METRICS, [{"phase": "train", "step": 1, "loss": float("nan")}])
    with served(tmp_path) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("groups/0/0").headers["X-Content-Type-Options"] == "nosniff"
        assert client.get("group/0/0").json()[0]["metrics"] == {"odd": None}
        assert client.get("chart/0?metric=loss").json()["lines"][0]["points"] == []
        assert "default-src 'none'" in client.get("").text
        assert client.get("contents", headers={"Host": "example.test"}).status_code == 400
        paths = ("config.yaml", "group/0/99", "groups/x/0", "chart/0", "tokens/0/0/2")
        assert {client.get(path).status_code for path in paths} == {404}
        with (
            pytest.raises(UsageError, match="cannot listen"),
            served(tmp_path, port=client.base_url.port),
        ):
            pass


@pytest.mark.parametrize("line", ["view", "view .", "view nowhere --out a.html"])
def test_what_is_no_run_is_refused(mtrl_, tmp_path, line):
    assert (mtrl_(line)[0], list(tmp_path.iterdir())) == (2, [])


def test_a_config_of_a_later_release_is_refused_by_name(mtrl_, tmp_path):
    new_run(tmp_path / "run", version=9)
    status, _, error = mtrl_("view run --out run.html")
    assert (status, "config.yaml: format version 9" in error) == (2, True)


def test_segments_without_numbers_continue_their_episodes_in_order(tmp_path):
    records = [
        segment(1, ["a1"]),
        segment(1, ["b1"], ending="terminated"),
        segment(1, ["c1"]),
        segment(2, ["a2"], 1, past=["a1"], ending="terminated", success=True),
        segment(2, ["c2"], 1),
        segment(3, ["c3"], 2),
    ]
    new_run(
        tmp_path, ({k: v for k, v in r.items() if k != "member"} for r in records), segment_turns=1
    )
    viewer = read(tmp_path)
    assert [(texts_of(episode)[::2], episode["outcome"]) for episode in viewer.group(0, 0)] == [
        (["a1", "a2"], "solved"),
        (["b1"], "unsolved"),
        (["c1", "c2", "c3"], "unfinished"),
    ]
    [group] = viewer.groups(0, since=5)["groups"]
    assert (group["step"], group["last_step"], viewer.groups(0, since=6)["groups"]) == (1, 3, [])


@pytest.mark.parametrize("past", [["1"], []])
@pytest.mark.parametrize("has_a_message", [True, False])
def test_a_segment_that_failed_keeps_each_reply_with_its_turn(tmp_path, past, has_a_message):
    last = segment(2, ["2", "3"], 1, past, ending="failed", failure="down")
    last["messages"] = last["messages"][: None if has_a_message else -2]
    new_run(tmp_path, [segment(1, ["1"]), last], segment_turns=1)
    [episode] = read(tmp_path).group(0, 0)
    assert texts_of(episode) == ["1", "Re 1", "2", "Re 2", "3", *["Re 3"] * has_a_message]
    assert (episode["outcome"], episode["causes"]) == ("unscored", ("not scored: down",))


def test_a_lost_segment_leaves_a_note_in_its_place(tmp_path):
    new_run(tmp_path, [segment(1, ["1"]), segment(3, ["4"], 3)], segment_turns=1)
    [episode] = read(tmp_path).group(0, 0)
    assert texts_of(episode) == ["1", "Re 1", "The log lacks 2 turns here.", "4", "Re 4"]


def test_two_batches_of_one_step_are_two_groups_with_links_of_their_own(tmp_path):
    new_run(tmp_path, [segment(1, ["1"], ending="terminated", member=n) for n in (0, 1, 0, 1)])
    groups = [(group["name"], group["size"]) for group in read(tmp_path).groups(0)["groups"]]
    assert groups == [("train-step-1-group-0", 2), ("train-step-1-group-0-2", 2)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "format version 2"),
        ({"turns": [{}]}, "turns.0.prompt_ids: Field required"),
        ({"messages": [{"content": "x"}]}, "messages: one has no role"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, change, cause):
    new_run(tmp_path, [segment(1, ["1"]), segment(2, ["1"]) | change, segment(3, ["\ud800"])])
    viewer = read(tmp_path)
    [note] = viewer.summary(0)["left_out"]
    assert note.startswith("1 line of episodes.jsonl cannot be read: line 2") and cause in note
    assert [group["step"] for group in viewer.groups(0)["groups"]] == [1, 3]


def test_logs_that_an_editor_saved_on_windows_read_the_same(release):
    before = read(release / "run")
    copy = shutil.copytree(release / "run", release / "windows" / "run")
    for log in (METRICS, EPISODES):
        (copy / log).write_text((copy / log).read_text() + "\n", "utf-8-sig", newline="\r\n")
    after = read(copy)
    assert (after.runs[0].series(), after.summary(0)["left_out"]) == (before.runs[0].series(), [])
    assert (after.groups(0)["groups"], after.group(0, 0)) == (
        before.groups(0)["groups"],
        before.group(0, 0),
    )


def test_search_ignores_case_in_any_script_and_never_joins_two_texts(tmp_path):
    said = [f"{'ÉCOLE' if n % 3 else 'Straße'} {n}" for n in range(30)]
    new_run(tmp_path, (segment(n, [text]) for n, text in enumerate(said, 1)))
    index = read(tmp_path).runs[0].index
    assert index.search("école") == [n for n in range(30) if n % 3]
    assert (index.search("straße 27"), index.search("go?")) == ([27], list(range(30)))
    assert index.search("logprobs") == index.search("?re") == index.search("") == []


def test_a_killed_process_leaves_a_stopped_run_and_looking_keeps_none_out(tmp_path):
    new_run(tmp_path)
    viewer = read(tmp_path)
    hold = "import filelock, sys; held = filelock.FileLock(sys.argv[1]); held.acquire(); input('!')"
    command = [sys.executable, "-c", hold, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        while_alive = viewer.summary(0)["state"]
        process.kill()
    assert (while_alive, viewer.summary(0)["state"]) == ("running", "stopped")
    with locked(tmp_path):
        assert is_in_use(tmp_path)


def test_an_old_result_does_not_finish_what_was_taken_further(release):
    viewer = read(release / "run", release / "comparison")
    assert viewer.summary(0)["state"] == viewer.contents()["comparisons"][0]["state"] == "finished"
    RunFolder(release / "run").append(METRICS, [{"phase": "train", "step": 3}])
    config = release / "comparison" / "compare.yaml"
    config.write_text(config.read_text().replace("seeds: 1", "seeds: 10"))
    [comparison] = viewer.contents()["comparisons"]
    assert viewer.summary(0)["state"] == comparison["state"] == "stopped"
    assert comparison["verdict"] == "There is no verdict yet: 2 of 20 runs finished."


def test_a_trainer_wins_only_beyond_noise_and_with_scores_that_do_not_mislead(release):
    def win(result):
        result["trainers"]["grpo"]["success"] = 0.9
        result["differences"][0] |= {"success": 0.9, "interval": [0.5, 1], "within_noise": False}

    viewer, verdicts = read(release / "comparison"), []
    for change in (win, lambda result: result.update(misleading=True), dict.clear):
        edit(release / "comparison" / "results.json", change)
        verdicts.append(viewer.contents()["comparisons"][0]["verdict"].partition(".")[0])
    assert [verdict[:18] for verdict in verdicts] == [
        "grpo wins with 90",
        "There is no winner",
        "There is no verdic",
    ]


def test_a_mean_curve_takes_the_seeds_that_got_so_far():
    def seed(tokens, values):
        steps = range(1, len(tokens) + 1)
        own = {"total_tokens": tokens, "reward": values}
        return {name: {s: (v,) for s, v in zip(steps, own[name], strict=True)} for name in own}

    seeds = [seed([100, 200, 300, 400, 500], [1, 2, 3, 4, 5]), seed([50, 250], [0, 8])]
    [line] = curves.by_tokens({"grpo": seeds}, "reward", 500)["lines"]
    assert line["points"][:2] == [[100, 1.5, 1, 2], [200, 4, 2, 6]]
    assert line["points"][-2:] == [[400, 4, 4, 4], [500, 5, 5, 5]]


def test_what_the_page_cannot_show_is_counted(release):
    run = RunFolder(release / "segments")
    (run.path / "result.json").unlink()
    waiting = [segment(1, ["1"], member=0), segment(1, ["1"], member=1), segment(2, ["2"], 1)]
    RunFolder(run.path / "checkpoints" / "step-000001").append("open-episodes.jsonl", waiting)
    score = {"episodes": 7, "failed_episodes": 1, "success": 0.5, "intervals": {"success": [0, 1]}}
    run.append(METRICS, [{"phase": "validation", "step": 1, **score}])
    run.append(METRICS, ({"phase": "train", "step": n, "loss": n} for n in range(2, 2501)))
    viewer = read(run.path)
    waiting, scorings, curve = viewer.summary(0)["left_out"]
    assert "2 episodes had begun" in waiting and "8 episodes" in scorings and "2,500 steps" in curve
    points = viewer.chart(0, "loss")["lines"][0]["points"]
    assert (len(points) <= 1000, points[-1]) == (True, (2500, 2500))
    assert viewer.chart(0, "validation success")["lines"][0]["points"] == [(1, 0.5, 0, 1)]


@pytest.mark.parametrize("content", ["{", "[]", '{"scores": {"final": {}}}', '{"scores": 3}'])
def test_a_broken_result_is_named_and_the_episodes_still_open(release, content):
    shutil.rmtree(release / "run" / "checkpoints")
    assert len(read(release / "run").summary(0)["scores"]) == 2
    for name in ("run", "eval"):
        (release / name / "result.json").write_text(content)
        viewer = read(release / name)
        assert "result.json" in viewer.summary(0)["left_out"][0]
        assert viewer.group(0, 0)[0]["items"]


def test_tokens_are_spelled_by_the_runs_tokenizer_or_else_given_as_ids(release, monkeypatch):
    def first_turn():
        shown = read(release / "run").tokens(0, 2, 1)
        return "".join(token[0] for token in shown["turns"][0]["tokens"]), shown["note"]

    turn = records_of(release / "run")[3]["turns"][0]
    shutil.rmtree(release / "run" / "model")
    assert first_turn() == (turn["text"] + "<|im_end|>", "")

    config = release / "run" / "config.yaml"
    config.write_text(config.read_text().replace(str(release / "model"), "tiny"))
    monkeypatch.setenv("MTRL_CACHE", str(release / "cache"))
    other = shutil.copytree(release / "model", release / "cache" / "tiny" / "a") / "tokenizer.json"
    edit(other, lambda own: own.update(decoder=None))
    text, note = first_turn()
    assert text.split() == list(map(str, turn["ids"])) and "token ids" in note
    shutil.copytree(release / "model", release / "cache" / "tiny" / "b")
    assert first_turn() == (turn["text"] + "<|im_end|>", "")


@pytest.mark.parametrize("phase", ["against", "against budget 5"])
def test_the_other_models_tokens_are_spelled_by_its_own_tokenizer(release, tmp_path, phase):
    record = records_of(release / "run")[3]
    folder = tmp_path / "eval"
    folder.mkdir()
    models = {"model": str(tmp_path / "gone"), "against": str(release / "model")}
    (folder / EVAL_CONFIG).write_text(json.dumps(models))
    RunFolder(folder).append(EPISODES, [record | {"phase": phase}])
    tokens = read(folder).tokens(0, 0, 1)["turns"][0]["tokens"]
    assert "".join(token[0] for token in tokens) == record["turns"][0]["text"] + "<|im_end|>"


def test_several_folders_share_their_charts_and_new_ones_are_found(tmp_path):
    for name in ("x/run", "y/run"):
        new_run(tmp_path / name).append(METRICS, [{"phase": "train", "step": 1, "loss": len(name)}])
    viewer = read(tmp_path / "x", tmp_path / "y")
    new_run(tmp_path / "x" / "later")
    names = [str(tmp_path / "x" / "run"), str(tmp_path / "y" / "run"), "later"]
    assert [run["name"] for run in viewer.contents()["runs"]] == names
    assert [line["name"] for line in viewer.chart(1, "loss")["lines"]] == names


def whole(phase, step, group=0, **fields):
    chat = [{"role": "user", "content": "CREATE TABLE t (a);\n\nHow many?"}]
    chat += [{"role": "assistant", "content": "Two."}]
    episode = Episode(
        str(group), group, turns=[Turn([1], [2], text="Two.")], messages=chat, **fields
    )
    return episode_record(episode, phase, step)


def test_a_group_shows_its_question_its_partners_turns_and_why_it_crashed(tmp_path):
    more = {"errors": {"the agent": "KeyError: 'x'"}, "partner_turns": [(1, "teller", "Well.")]}
    viewer = read(new_run(tmp_path, [whole("train", 1, question="How many?", **more)]).path)
    [group], [episode] = viewer.groups(0)["groups"], viewer.group(0, 0)
    assert (group["title"], episode["failure"]) == ("How many?", "KeyError: 'x'")
    assert (episode["items"][-1]["from"], episode["items"][-1]["text"]) == (
        "teller, a partner",
        "Well.",
    )


def test_the_end_of_a_run_that_went_on_is_labelled_by_its_step(tmp_path):
    run = new_run(tmp_path, [whole("train", 3), whole("final", None)])
    viewer = read(run.path)
    assert viewer.groups(0)["groups"][1]["step"] is None
    run.append(EPISODES, [whole("train", 4)])
    viewer.advance()
    assert [group["step"] for group in viewer.groups(0, since=2)["groups"]] == [3, 4]


def test_the_final_score_is_drawn_at_the_step_of_the_kept_weights(release):
    state = sorted((release / "run" / "checkpoints").glob("step-*"))[-1] / "state.json"
    edit(state, lambda own: own.update(steps=9, chosen_steps=5))
    [line] = read(release / "run").chart(0, "held-out success")["lines"]
    assert [point[0] for point in line["points"]] == [0, 5]


def test_a_comparisons_curve_ends_on_the_figure_of_its_table():
    scorings = [(0, {"success": 0.0}), (150, {"success": 0.9})]
    assert Trial(None, scorings).curve("success", [0, 100]) == [0, 0.9]
    seeds = [
        {"total_tokens": {1: (tokens,)}, "s": {0: (0.0,), 1: (score,)}}
        for tokens, score in ((101, 0.2), (400, 0.8))
    ]
    [line] = curves.by_tokens({"grpo": seeds}, "s", 100)["lines"]
    assert line["points"][-1] == [100, 0.5, 0.2, 0.8]


@pytest.mark.parametrize("episodes", [101, 130, 250])
def test_a_file_drops_no_more_episodes_than_it_must(episodes):
    groups = [
        {"id": n, "env": "", "task": n, "size": 1, "solved": 1, "phase": "train"}
        for n in range(episodes)
    ]
    assert len(export._chosen(groups, 100)) == 100


def test_it_stops_though_a_client_never_finishes(release):
    def serve(client):
        with served(next(release.rglob(EPISODES)).parent) as url:
            client.connect(("127.0.0.1", urlsplit(url).port))
            client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)
            for _ in range(200):  # meanwhile the replies that it does not read fill its socket
                httpx.get(url, trust_env=False, verify=False)
        return "stopped"

    with socket.socket() as client:
        assert in_background(serve, client).result(timeout=30) == "stopped"
