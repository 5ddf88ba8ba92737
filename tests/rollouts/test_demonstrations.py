import json
from enum import Enum
from functools import partial

import gymnasium as gym
import pytest
from chat_servers import scripted_server
from families import renderer_of
from sums_env import agent, register

import mtrl
from mtrl.chat.actions import call_text, message_text
from mtrl.chat.chat_files import read_chats
from mtrl.chat.renderers.tags import in_tags
from mtrl.envs.tool_env import ToolEnv
from mtrl.rollouts.demonstrations import Demonstrations, demonstration
from mtrl.runs.episodes import best_episodes, read_episodes
from mtrl.runs.folder import RunFolder

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
QUICK = {"trainer": "sft", "eval_episodes": 1, "max_turn_tokens": 4, "warmup": 0}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def metrics_of(run):
    return [record for _, record in RunFolder(run).read_log("metrics.jsonl")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_chat_layouts(tmp_path, record, copies):
    assert list(read_chats(write(tmp_path / "c.jsonl", [record] * copies))) == [CHAT] * copies


def test_an_episode_with_tool_calls_reads_back(tmp_path):
    chat = demonstration(gym.make("mtrl/search-qa").unwrapped, 2)
    [read] = read_chats(write(tmp_path / "c.jsonl", [{"messages": chat}]))
    assert list(map(message_text, read)) == list(map(message_text, chat))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": CHAT[:1]}, "an assistant message"),
        ({"messages": [{"role": "asistant"}]}, "did you mean 'assistant'"),
        ({"text": "Hi"}, 'expected "messages"'),
    ],
)
def test_a_bad_chat_is_refused_by_line(tmp_path, record, message):
    with pytest.raises(mtrl.UsageError, match=f"c.jsonl, line 2.*{message}"):
        list(read_chats(write(tmp_path / "c.jsonl", [{"messages": CHAT}, record])))


def test_chats_about_held_out_tasks_are_left_out(tmp_path, coin):
    env = gym.make(coin).unwrapped
    path = write(tmp_path / "c.jsonl", [{"messages": demonstration(env, n)} for n in range(3)])
    demos = Demonstrations(env, env.tasks[:2], str(path), seed=0)
    assert [chat[1]["content"] for chat in demos.take(0, 2)] == ["Toss 2?"] * 2


@pytest.mark.parametrize("family", ["qwen2", "qwen3"], ids=["tags", "native"])
@pytest.mark.parametrize("tool_docs", ["full", "brief"])
@pytest.mark.parametrize("names_its_tools", [True, False])
def test_a_stored_chats_lessons_are_not_given_twice_nor_to_a_native_model(
    tmp_path, family, tool_docs, names_its_tools
):
    def look(unit: Enum("Unit", ["m", "ft"])) -> str:
        """Look.

        Look hard.
        """

    def expert(transcript):
        return ["<tool_call>?</tool_call>", call_text("look", {}), "A"][len(transcript.steps)]

    make = partial(ToolEnv, data=[{"question": "Q?", "answer": "A"}], tools=[look], expert=expert)
    old, plain = demonstration(make(tool_docs=tool_docs), 0), demonstration(make(), 0)
    stored = {"messages": in_tags(old, old.tools), "tools": plain.tools * names_its_tools}
    [chat] = Demonstrations(make(), (), str(write(tmp_path / "c.jsonl", [stored])), 0).take(0, 1)
    renderer = renderer_of(family)
    turns = renderer.turns(chat, chat.tools)
    assert turns == renderer.turns(plain, plain.tools)
    assert renderer.decode(turns[0].prompt_ids).count("Look hard.") == 1


def test_chats_too_long_to_teach_are_counted_and_all_of_them_is_an_error(tmp_path, tiny, coin):
    long = {"prompt": "x " * 80, "completion": "y"}
    keys = {**QUICK, "model": tiny, "max_context_tokens": 64}
    some = write(tmp_path / "some.jsonl", [long, {"messages": CHAT}])
    mtrl.train(coin, demos=some, out=tmp_path / "a", sft_batch_size=2, **keys)
    assert [record["dropped_chats"] for record in metrics_of(tmp_path / "a")] == [1]
    with pytest.raises(mtrl.UsageError, match="within 64 tokens"):
        mtrl.train(coin, demos=write(tmp_path / "all.jsonl", [long]), out=tmp_path / "b", **keys)


def test_sft_learns_from_a_runs_best_episodes(tmp_path, warmed, coin):
    source = tmp_path / "rl"
    mtrl.train(coin, model=warmed, out=source, warmup=0, steps=1, eval_episodes=1)
    played = list(read_episodes(RunFolder(source), "train"))
    best = best_episodes(source)
    assert {e.task_id for e in best} == {e.task_id for e in played if e.success}
    for episode in best:
        assert episode.reward == max(e.reward for e in played if e.task_id == episode.task_id)

    keys = {**QUICK, "max_turn_tokens": 32, "sft_batch_size": 4}
    mtrl.train(coin, model=warmed, demos=source, out=tmp_path / "sft", steps=20, **keys)
    before, after = (
        mtrl.evaluate(coin, model=model, temperature=1, split="all")["success"]
        for model in (warmed, tmp_path / "sft")
    )
    assert after > before + 0.15


def test_an_evaluations_solved_episodes_are_demonstrations(tmp_path, tiny):
    env, teacher = register(tmp_path), tmp_path / "teacher"
    with scripted_server(lambda body: agent(body, is_right=lambda a: a % 2)) as server:
        keys = {"model": "m", "base_url": server.url, "split": "train", "episodes": 8}
        solved = 8 * mtrl.evaluate(env, out=teacher, **keys)["success"]
    mtrl.train(env, model=tiny, demos=teacher, out=tmp_path / "run", sft_batch_size=1, **QUICK)
    assert 0 < len(metrics_of(tmp_path / "run")) == solved < 8
