"""The episodes on which `mtrl judge` measures a judge."""

import json
from dataclasses import replace

import pytest
from chat_servers import chance, prompt_of, scripted_server

import mtrl
from mtrl.chat.actions import answer_text, call_text
from mtrl.envs import ChatEnv, Task
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, RunFolder
from mtrl.types import Episode, Turn

KNOCK = call_text("knock", {"word": "Hello"})


class Door(ChatEnv):
    """Its opening buries the question, as a schema does."""

    def load_tasks(self):
        return [Task(str(n), f"Who is at door {n}?", ("Ann",)) for n in range(30)]

    def opening_messages(self):
        return [{"role": "user", "content": f"A long street. {self.transcript.task.question}"}]

    def tools(self):
        return [self.knock]

    def knock(self, word: str) -> str:
        return "Nobody comes."


class ChattyDoor(Door):
    opening_messages = ChatEnv.opening_messages

    def load_tasks(self):
        said = [("user", "Hello."), ("assistant", "Hello."), ("user", "Who is at door {}?")]
        chats = ([{"role": r, "content": text.format(n)} for r, text in said] for n in range(30))
        return [Task(str(n), answers=("Ann",), messages=chat) for n, chat in enumerate(chats)]


class Trapdoor(Door):
    def knock(self, word: str) -> str:
        self.end_episode("Ann" if int(self.transcript.task.id) % 2 else "Bob")
        return "It opens."


@pytest.fixture
def judge(mtrl_, tmp_path, monkeypatch):
    """Run the command with a judge that knows the right answer."""
    monkeypatch.setenv("MTRL_CACHE", str(tmp_path / "cache"))
    part = {"judge": {"questions": [{"ask": "Right?", "show": ["answer"]}]}, "per": "outcome"}

    def run(kind, flags=""):
        name = f"test/judge-{tmp_path.name}"
        entry = {"env": f"{__name__}:{kind.__name__}", "rubric": {"right": part}}
        (tmp_path / "door.yaml").write_text(json.dumps({"version": 1, "bundles": {name: entry}}))
        mtrl.register(tmp_path / "door.yaml")
        with scripted_server(lambda body: chance(0.9 if '"Ann"' in prompt_of(body) else 0.1)) as at:
            flags += f" --options.judge.base-url {at.url} --options.judge.model m"
            status, out, error = mtrl_(f"judge {name} {flags} --json")
        return json.loads(out) if status == 0 else error

    return run


def played(env, group, name):
    """As a rollout records it."""
    opening, _ = env.reset(options={"task": group})
    task, actions = env.transcript.task, [KNOCK, answer_text(name)]
    return Episode(
        task.id,
        group,
        turns=[Turn([1], [2], text=action) for action in actions],
        messages=[env.step(action)[0] for action in actions][-1],
        given_turns=sum(message["role"] == "assistant" for message in opening),
        question="" if task.messages else task.question,
    )


def store(folder, episodes):
    folder.mkdir()
    run = RunFolder(folder)
    run.write_config({})
    run.append(EPISODES, [episode_record(episode, "train", 1) for episode in episodes])


@pytest.mark.parametrize("kind", [Door, ChattyDoor])
def test_a_run_is_judged_though_its_opening_is_more_than_the_question(judge, tmp_path, kind):
    store(tmp_path / "run", [played(kind(), 0, "Ann"), played(kind(), 1, "Bob")])
    result = judge(kind, "--run run")
    assert (result["cases"], result["auc"]) == (2, 1)


def test_a_run_on_other_tasks_is_refused(judge, tmp_path):
    store(tmp_path / "run", [replace(played(Door(), 0, "Ann"), task_id="1")])
    assert "trained on other tasks" in judge(Door, "--run run")


def test_segments_are_judged_as_whole_episodes(judge, tmp_path):
    whole = [played(Door(), group, name) for group, name in enumerate(["Ann", "Bob", "Cy"])]
    begun = [replace(e, turns=e.turns[:1], ending="segment") for e in whole]
    ended = [replace(e, turns=e.turns[1:], first_turn=1) for e in whole[:2]]
    store(tmp_path / "run", begun + ended)
    result = judge(Door, "--run run")
    assert (result["cases"], result["share_of_yes"]) == (2, 0.5)


def test_a_scripted_episode_stops_when_a_tool_ends_it(judge):
    result = judge(Trapdoor, "--episodes 10")
    assert (result["cases"], result["auc"]) == (10, 1)
