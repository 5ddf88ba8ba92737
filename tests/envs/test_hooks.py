"""Conversations and state, through the public hooks."""

import asyncio
import json
import sqlite3
from itertools import count

import gymnasium as gym
import pytest
from chat_servers import completion, scripted_server
from scripted import answer
from training import log_of

import mtrl
from mtrl.chat.actions import call_text
from mtrl.envs import ChatEnv, KeepLastTurns, SimulatedUser, Task, ToolError
from mtrl.rewards.judges.questions import case_of

ROWS = [{"question": f"Order {n}, please.", "item": f"item {n}", "cart": []} for n in range(10)]


class Shop(ChatEnv):
    def on_reset(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table sold (item)")
        self.events = [*getattr(self, "events", ()), "reset"]

    def on_end(self):
        self.db.close()
        self.events.append("end")

    def episode_tools(self):
        info = self.transcript.task.info

        def sell(item: str) -> dict:
            """Sell an item."""
            info["cart"].append(item)
            self.db.execute("insert into sold values (?)", [item])
            return {"cart": info["cart"]}

        return [sell, self.hang_up]

    def hang_up(self) -> str:
        self.end_episode()
        return "Click."

    def on_reply(self, text):
        if text == "boom":
            raise RuntimeError("boom")
        if not text:
            raise ToolError("say something")
        return f"I want {self.transcript.task.info['item']}." if text.endswith("?") else None

    def solved(self):
        return self.db.execute("select * from sold").fetchall() == [
            (self.transcript.task.info["item"],)
        ]

    def demonstrate(self):
        sale = call_text("sell", {"item": self.transcript.task.info["item"]})
        return ["Which?", sale, "Done."][min(2, len(self.transcript.steps))]


def seller(body):
    last = body["messages"][-1]
    if last["content"].startswith("I want"):
        return completion(call_text("sell", {"item": last["content"][7:-1]}))
    return completion("Which?" if len(body["messages"]) == 2 else "Done.")


@pytest.fixture
def shop():
    mtrl.register("test/shop", env=Shop, options={"data": ROWS})
    with gym.make("test/shop") as env:
        env.reset(options={"task": 1})
        yield env


def test_a_reply_is_a_move_or_the_answer_and_the_final_state_decides(shop):
    chat, _, ended, _, info = shop.step("<think>Hm.</think> Which?")
    assert "<answer>" not in chat[0]["content"]
    assert (chat[-1], ended, info["invalid"]) == (
        {"role": "user", "content": "I want item 1."},
        False,
        False,
    )
    assert shop.step(call_text("sell", {"item": "item 1"}))[0][-1]["content"] == (
        '{"cart": ["item 1"]}'
    )
    _, reward, ended, _, info = shop.step("Done.")
    assert (reward, ended, info["success"], shop.unwrapped.transcript.answer) == (1, 1, 1, "Done.")
    assert ROWS[1]["cart"] == shop.unwrapped.tasks[1].info["cart"] == []


def test_an_answer_tag_is_unwrapped_and_a_refused_reply_is_invalid(shop):
    chat, _, ended, _, info = shop.step("")
    assert (chat[-1]["content"], ended, info["invalid"]) == ("Error: say something", False, True)
    assert shop.step(answer("42"))[2]
    assert shop.unwrapped.transcript.answer == "42"


def test_a_tool_ends_the_episode_and_later_calls_do_not_run(shop):
    chat, _, ended, _, info = shop.step(
        call_text("hang_up", {}) + call_text("sell", {"item": "item 1"})
    )
    assert (ended, info["success"], chat[-2]["content"]) == (True, False, "Click.")
    assert "ended before this call" in chat[-1]["content"]


@pytest.mark.parametrize(
    "ending",
    [
        lambda env: env.step("Bye."),
        lambda env: [env.step("Which?") for _ in range(4)],
        lambda env: env.unwrapped.conclude(),
        lambda env: env.close(),
        lambda env: env.reset(),
    ],
)
def test_on_end_runs_once_however_an_episode_ends(shop, ending):
    ending(shop)
    assert shop.unwrapped.events[:2] == ["reset", "end"]
    shop.close()
    events = shop.unwrapped.events
    assert events == ["reset", "end"] * (len(events) // 2)


@pytest.mark.parametrize("options", [{}, {"max_tool_seconds": 30}])
def test_on_end_frees_what_a_failed_on_reset_took_and_does_not_hide_its_error(options):
    events = []

    class Booking(ChatEnv):
        def on_reset(self):
            events.append("taken")
            self.stock = {}["no such item"]

        def on_end(self):
            events.append("freed")
            self.stock.clear()

    with Booking(data=[{"question": "Q?", "answer": "A"}], **options) as env:
        with pytest.raises(KeyError, match="no such item"):
            env.reset()
        assert events == ["taken", "freed"]
    assert events == ["taken", "freed"]


def test_on_end_runs_in_the_episodes_thread_after_a_failure(caplog):
    ended = []

    class Counted(Shop):
        def on_end(self):
            super().on_end()  # SQLite raises in any other thread
            ended.append(self.transcript.task.id)

    def reply(body):
        return completion("boom") if "1" in body["messages"][1]["content"] else seller(body)

    with scripted_server(reply) as server:
        result = mtrl.evaluate(Counted, data=ROWS, split="all", model="m", base_url=server.url)
    assert (result["success"], result["failed_episodes"], len(ended)) == (0.9, 0, 10)
    assert "RuntimeError: boom" in result["errors"][0]["cause"]
    assert "on_end" not in caplog.text


def test_check_and_audit_pass_a_conversation(shop):
    assert mtrl.check("test/shop")["failures"] == mtrl.check(Shop, data=ROWS)["failures"] == []
    [finding, *_] = mtrl.audit(Shop, data=ROWS, rubric=[lambda own: len(own.steps)])["findings"]
    assert "lambda" in finding or "honest failure" in finding


@pytest.mark.parametrize("options", [{}, {"max_tool_seconds": 30}])
def test_a_resumed_episode_has_its_state_again(tmp_path, options, monkeypatch):
    monkeypatch.setattr(Shop, "repeatable_tools", ["sell"])
    with scripted_server(seller) as server:
        keys = {"data": ROWS, "model": "m", "base_url": server.url, "out": tmp_path}
        whole = mtrl.evaluate(Shop, options=options, **keys)
        for journal in tmp_path.glob("journals/*"):  # up to the sale and its result
            journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:3]))
        server.requests.clear()
        resumed = mtrl.evaluate(Shop, resume=True, **keys)
    assert whole["success"] == resumed["success"] == 1
    assert len(server.requests) == whole["episodes"]


class Chatty(ChatEnv):
    """Its user never says the same thing twice."""

    said, replayable = count(), True

    def on_reset(self):
        self.user = SimulatedUser(self, self.script, "You are fickle.")

    def script(self, chat):
        return None if chat[-1]["content"] == "Bye." else f"Thing {next(self.said)}."

    def tools(self):
        return [self.ask]

    def ask(self, question: str) -> str:
        return self.user.reply(question)

    def on_reply(self, text):
        return self.user.reply(text)

    def solved(self):
        return True


def test_a_snapshot_keeps_what_a_simulated_user_said():
    env, twin = Chatty(data=ROWS), Chatty(data=ROWS)
    env.reset(seed=0)
    env.step("Hello?")
    chat = env.step(call_text("ask", {"question": "And?"}))[0]
    twin.restore(env.snapshot())
    assert (
        twin.step("Bye.")[0]
        == env.step("Bye.")[0]
        == [*chat, {"role": "assistant", "content": "Bye."}]
    )


@pytest.mark.parametrize("repeatable", [None, ()])
@pytest.mark.parametrize("kept", [2, 3, 4, 5])
def test_a_journal_keeps_what_a_simulated_user_said(tmp_path, monkeypatch, repeatable, kept):
    turns = {2: "Hello?", 4: call_text("ask", {"question": "And?"}), 6: "Bye."}
    monkeypatch.setattr(Chatty, "repeatable_tools", repeatable)
    with scripted_server(lambda body: completion(turns[len(body["messages"])])) as server:
        keys = {"data": ROWS, "model": "m", "base_url": server.url, "out": tmp_path, "episodes": 1}
        mtrl.evaluate(Chatty, **keys)
        [before], [journal] = log_of(tmp_path, "episodes.jsonl"), tmp_path.glob("journals/*")
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:kept]))
        mtrl.evaluate(Chatty, resume=True, **keys)
    [after] = log_of(tmp_path, "episodes.jsonl")
    same = 6 if kept >= 4 else 4
    assert (after["success"], after["messages"][:same]) == (True, before["messages"][:same])


@pytest.mark.parametrize("action", ["Hello?", call_text("ask", {"question": "And?"})])
def test_a_simulated_users_failure_is_not_the_policys(monkeypatch, action):
    monkeypatch.setattr(Chatty, "script", lambda self, chat: 1 / 0)
    env = Chatty(data=ROWS)
    env.reset(seed=0)
    with pytest.raises(mtrl.EnvFailure, match="simulated user failed: ZeroDivisionError"):
        env.step(action)


def test_a_class_from_before_these_hooks_keeps_its_own_names():
    class Old(ChatEnv):
        system_prompt = "Mine."

        def load_tasks(self):
            return [Task("a", "Go.", ("done",))]

        def tools(self):
            return [self.take_turn, self.remember, self.abandon]

        def take_turn(self, move: str) -> str:
            return f"You {move}."

        def remember(self, note: str) -> str:
            return "Kept."

        def abandon(self) -> str:
            raise AssertionError

    env = Old(rubric={})
    env.reset()
    assert env.step(call_text("take_turn", {"move": "jump"}))[0][-1]["content"] == "You jump."
    assert env.step(answer("done"))[1:3] == (0, True)


def test_hooks_may_be_async():
    class Slow(ChatEnv):
        async def on_reset(self):
            await asyncio.sleep(0)
            self.word = "ready"

        async def on_reply(self, text):
            return None if text == self.word else self.word

        async def solved(self):
            return False

    env = Slow(data=ROWS)
    env.reset(seed=0)
    assert env.step("?")[0][-1]["content"] == "ready"
    assert env.step("ready")[-1]["success"] is False


CHAT = [
    {"role": "system", "content": "Be terse."},
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Two and two?"},
]


@pytest.mark.parametrize("column", ["messages", "prompt"])
def test_a_task_may_open_with_a_chat(tmp_path, column):
    row = {column: CHAT, "answer": 4, "Weight": 0.5, "info": {"level": 1}, "kind": "sum"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    for data in ([row], tmp_path / "tasks.jsonl"):
        env = ChatEnv(data=data)
        chat, _ = env.reset()
        assert (chat[0]["content"].splitlines()[0], chat[1:]) == ("Be terse.", CHAT[1:])
        assert env.tasks[0].info == {"Weight": 0.5, "level": 1, "kind": "sum"}
        assert env.step(answer("4"))[-1]["success"]
    assert Task("a", messages=CHAT).question == env.tasks[0].question


class Sums(ChatEnv):
    def demonstrate(self):
        return answer("4")


def test_an_opening_chat_is_context_and_is_never_imitated(mtrl_, tiny):
    rows = [
        {"messages": [*CHAT[:3], {"role": "user", "content": f"{n}?"}], "answer": 4}
        for n in range(5)
    ]
    mtrl.register("test/opening", env=Sums, options={"data": rows})
    with scripted_server(lambda body: completion(answer("4"))) as server:
        mtrl.evaluate("test/opening", model="m", base_url=server.url, split="all", out="run")
    assert mtrl_("export run --out chats.jsonl")[0] == 0
    for demos in ("", "--demos run", "--demos chats.jsonl"):
        turns = json.loads(mtrl_(f"render test/opening --model {tiny} --json {demos}")[1])["turns"]
        assert [turn["message"]["content"] for turn in turns if turn["trained"]] == [answer("4")]
    line = f"train test/opening --model {tiny} --demos run --warmup 1 --steps 0 --max-turn-tokens 1"
    status, _, err = mtrl_(line)
    assert (status, "left out 1 chats that ask a held-out question" in err) == (0, True)

    env = KeepLastTurns(gym.make("test/opening"), 1)
    opening, _ = env.reset(seed=0)
    assert opening[1:3] == CHAT[1:3]
    assert [env.step(call_text("nope", {}))[0][:-2] for _ in range(3)] == [opening] * 3


def test_a_judge_reads_what_the_user_said(shop):
    shop.step("Which?")
    [told] = case_of(shop.unwrapped.transcript, show_thinking=False)["conversation"]
    assert told == "assistant: Which?\nuser: I want item 1."


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"question": "Q?"}], "index 0: no answer"),
        ([{"messages": CHAT[:3], "answer": "A"}], "must end with the message"),
        ([{"messages": [{"role": "usr", "content": "?"}], "answer": "A"}], "did you mean 'user'"),
        ([{"messages": [{"role": "User"}], "answer": "A"}], "last of its messages is empty"),
        (["Q?"], "index 0: expected an object"),
        ([], "holds no questions"),
        ({"train": ROWS}, "one split, not a mapping of"),
        (iter(ROWS), "not a list_iterator"),
        (None, "give data, or define load_tasks"),
    ],
)
def test_bad_data_is_refused_with_its_cause(data, message):
    with pytest.raises(mtrl.UsageError, match=message):
        ChatEnv(data=data)
