"""Layouts of public datasets, spreadsheets, and rows that cannot be used."""

import json
from datetime import datetime

import gymnasium as gym
import openpyxl
import pytest
from scripted import CHAT, answer, needs_namespaces, play

from mtrl import UsageError
from mtrl.chat.actions import call_text, message_text
from mtrl.chat.chat_files import read_chats
from mtrl.envs.search.corpus import read_corpus
from mtrl.envs.tasks.questions import read_questions
from mtrl.rows import row_of

ROWS = [{"question": f"Q{n}?", "answer": f"A{n}", "text": f"T{n}"} for n in range(20)]
LINES = [json.dumps(row) for row in ROWS]
CELLS = ["question,answer", *(f"Q{n}?,A{n}" for n in range(20))]


def write(path, lines):
    path.write_text(
        "".join(f"{own if isinstance(own, str) else json.dumps(own)}\n" for own in lines)
    )
    return path


def pairs(path):
    return [(task.question, *task.answers) for task in read_questions(str(path)).tasks]


@pytest.mark.parametrize("at", [1, 7, 20])
@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("q.jsonl", '{"question": "cut'),
        ("q.jsonl", '{"question": '),
        ("q.jsonl", "not JSON at all"),
        ("q.jsonl", '{"question": "Q?"}'),
        ("q.jsonl", '{"question": "Q?", "answer": {"value": "<unk>"}}'),
        ("q.jsonl", "[1]"),
        ("q.csv", "Who, me?,Yes"),
        ("q.csv", '"Quoted" and more,x'),
        ("q.csv", "Q?,"),
    ],
)
def test_a_bad_row_in_a_big_file_is_named_left_out_and_counted(tmp_path, caplog, name, bad, at):
    lines = CELLS if name == "q.csv" else ["", *LINES]
    path = write(tmp_path / name, [*lines[:at], bad, *lines[at:]])
    assert pairs(path) == [(row["question"], row["answer"]) for row in ROWS]
    assert "left out 1 of the 21 rows" in caplog.text
    assert f"{name}, line {at + 1}" in caplog.text


@pytest.mark.parametrize("bad", [6, 5000])
def test_a_file_with_many_bad_rows_is_refused(tmp_path, bad):
    with pytest.raises(UsageError, match=r"line 1: no answer.*rows read are bad"):
        pairs(write(tmp_path / "q.jsonl", ['{"question": "Q?"}'] * bad + LINES))


def test_a_broken_document_is_refused_at_its_own_line(tmp_path):
    lines = ['{"data": [', *(f"{line}," for line in LINES), "{oops},", LINES[0], "]}"]
    with pytest.raises(UsageError, match="line 22: not valid JSON"):
        pairs(write(tmp_path / "q.json", lines))


def test_corpora_chats_and_problems_leave_out_a_bad_row_too(tmp_path):
    assert len(list(read_corpus(str(write(tmp_path / "c.jsonl", [*LINES, "{"]))))) == 20
    chats = [{"prompt": "Hi", "completion": "Hello"}] * 20
    assert len(list(read_chats(write(tmp_path / "d.jsonl", [*chats, {"prompt": "Hi"}])))) == 20
    problems = [{"problem": f"{n}?", "solution": rf"So \boxed{{{n or ''}}}."} for n in range(20)]
    env = gym.make("mtrl/math", data=write(tmp_path / "m.jsonl", problems))
    assert len(env.unwrapped.tasks) == 19


def test_an_unclosed_quote_swallows_no_rows(tmp_path, caplog):
    lines = [*CELLS, '"Open,x', "Next?,y", '"Last, really?",z']
    with pytest.raises(UsageError, match="line 22: a quote is never closed"):
        pairs(write(tmp_path / "a.csv", lines))
    pairs(write(tmp_path / "b.csv", [*CELLS, '"Open,x', "Next?,y", 'Is it 5",z']))
    assert "b.csv, line 22: a quote joins 3 lines" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        "首都は?,東京".encode("cp932"),
        "Πού είναι;,Όσλο".encode("cp1253"),
        "Zoë?,".encode() + "café".encode("cp1252"),
    ],
)
def test_text_that_windows_1252_would_garble_is_refused(tmp_path, row):
    (tmp_path / "q.csv").write_bytes(b"question,answer\n" + row)
    with pytest.raises(UsageError, match="line 2: not UTF-8"):
        pairs(tmp_path / "q.csv")


def test_a_semicolon_file_has_decimal_commas(tmp_path):
    path = write(tmp_path / "q.csv", ["question;answer", "Half of 5?;2,5", "Price?;1.234,50"])
    assert pairs(path) == [("Half of 5?", "2.5", "2,5"), ("Price?", "1234.50", "1.234,50")]
    for name, spelled in (("mtrl/math", r"\boxed{{{}}}".format), ("mtrl/search-qa", answer)):
        more = {"corpus": write(tmp_path / "c.jsonl", LINES)} if "search" in name else {}
        infos = [play([spelled(own)], 0, name, data=path, **more) for own in ("2.5", "5, 2", "25")]
        assert [info["success"] for [info] in infos] == [True, False, False]


@pytest.mark.parametrize(
    "lines",
    [
        ["question;answer", "A?;7", "B?;1,500"],
        ["question,answer,notes", "A?,7,easy", "B?,1,500"],
        ["question,answer,notes", "A?,7,", "B?,$12,500.50,"],
    ],
)
def test_a_number_that_cannot_be_known_is_named(tmp_path, lines):
    with pytest.raises(UsageError, match=r"line 3: \$?\d+,500"):
        pairs(write(tmp_path / "q.csv", lines))


def test_a_column_of_numbers_after_the_answers_is_no_split_number(tmp_path):
    lines = ["question,answer,points", "A?,7,100", "B?,1,500", "C?,2,50"]
    assert pairs(write(tmp_path / "q.csv", lines)) == [("A?", "7"), ("B?", "1"), ("C?", "2")]


def test_a_workbook_reads_as_its_cells_are_shown(tmp_path, caplog):
    book = openpyxl.Workbook()
    book.active.append(["Notes for the team"])
    sheet = book.create_sheet("Quiz")
    values = [1969, 0.1 + 0.2, 0.25, 7, datetime(1969, 7, 20), "NA", *"abcd", "#N/A"]
    for row in (
        ["My quiz"],
        [],
        ["Question", "Answer"],
        *([f"Q{n}", v] for n, v in enumerate(values)),
    ):
        sheet.append(row)
    sheet["B6"].number_format, sheet["B7"].number_format = "0%", "000"
    book.save(tmp_path / "q.xlsx")
    answers = [own for _, own in pairs(tmp_path / "q.xlsx")]
    assert answers == ["1969", "0.3", "25%", "007", "1969-07-20", "NA", *"abcd"]
    assert "sheet 'Quiz', row 14: a cell holds the error #N/A" in caplog.text
    with pytest.raises(UsageError, match="cannot be read as an Excel workbook"):
        pairs(write(tmp_path / "text.xlsx", CELLS))


def test_a_field_that_would_change_training_gets_a_note(tmp_path, caplog):
    pairs(write(tmp_path / "q.jsonl", [ROWS[0], ROWS[1] | {"choices": ["A1", "B"], "note": "x"}]))
    assert "line 2: the field 'choices' is not used" in caplog.text
    assert "note'" not in caplog.text


def test_an_error_in_a_cell_that_is_not_used_does_not_refuse_the_workbook(tmp_path, caplog):
    book = openpyxl.Workbook()
    for row in (["Question", "Answer", "Image"], ["Q?", "A", "#VALUE!"]):
        book.active.append(row)
    book.save(tmp_path / "q.xlsx")
    assert pairs(tmp_path / "q.xlsx") == [("Q?", "A")]
    assert "row 2: the field 'image' is not used" in caplog.text


ASKED = [{"role": "user", "content": "Half?"}]
DAPO = (
    "Solve the following math problem step by step. The last line of your response should be of "
    "the form Answer: $Answer (without quotes) where $Answer is the answer to the problem.\n\n"
    'Half?\n\nRemember to put your answer on its own line after "Answer:".'
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "1/2"}},
        {"prompt": [{"role": "user", "content": DAPO}], "reward_model": {"ground_truth": 0.5}},
        {"prompt": ASKED, "solution": r"$\frac{1} {2}$"},
        {"prompt": "Half?", "solution": r"It is \boxed{0.5}."},
        {"question": "Half?", "solution": ["Divide."], "final_answer": ["$0.5$"]},
        {"problem": "Half?", "answer": '["0.5"]'},
    ],
)
def test_math_layouts(tmp_path, row):
    path = write(tmp_path / "m.jsonl", [row])
    assert gym.make("mtrl/math", data=path).unwrapped.tasks[0].question == "Half?"
    infos = [play([rf"\boxed{{{own}}}"], 0, "mtrl/math", data=path) for own in ("0.5", "5")]
    assert [info["success"] for [info] in infos] == [True, False]


CODE = "def half(n):\n    return n / 2 + 0\n"
CASES = list(range(30_000))


@needs_namespaces
@pytest.mark.parametrize(
    "row",
    [
        {
            "prompt": '"""\nHalve it.\n"""\n',
            "canonical_solution": CODE,
            "assertion": "assert half(2) == 1\nassert half(4) == 2",
            "base_input": [[2], ["no number"]],
            "plus_input": [[7.5], [9]],
        },
        {
            "prompt": 'def half(n):\n    """Halve it."""\n',
            "canonical_solution": CODE.partition("\n")[2],
            "test": f"def check(candidate):\n    inputs = {CASES}\n"
            f"    results = {[n / 2 for n in CASES]}\n"
            "    for n, result in list(zip(inputs, results))[:12]:\n"
            "        assert candidate(n) == result\n",
        },
    ],
    ids=["MBPP+", "HumanEval+"],
)
def test_the_further_cases_of_evalplus_are_hidden_tests(tmp_path, row):
    path = write(tmp_path / "p.jsonl", [row | {"entry_point": "half"}])
    with gym.make("mtrl/code-edit", data=path) as env:
        verdicts = []
        for body in ("n * 0.5", "n * 0.5 if n < 7 else 0"):
            env.reset(seed=0)
            files = env.unwrapped.transcript.task.files
            edit = {"old": files["solution.py"], "new": f"def half(n):\n    return {body}\n"}
            env.step(call_text("edit_file", {"path": "solution.py", **edit}))
            verdicts.append(env.step(answer("Done."))[-1]["success"])
    assert (verdicts, len(files["test_solution.py"]) < 500) == ([True, False], True)


CALL = {"name": "search", "arguments": {"query": "mill", "least": 0.5}}
TOOL = {"name": "search", "description": "Look it up.", "parameters": {"properties": {"query": {}}}}


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "text": "R"}),
        ({"role": "assistant", "function_call": CALL}, {"role": "function", "content": "R"}),
        (
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "R"},
        ),
    ],
)
@pytest.mark.parametrize("tools", [[{"type": "function", "function": TOOL}], json.dumps([TOOL])])
def test_a_chats_calls_tools_and_system_field_are_all_kept(tmp_path, call, result, tools):
    row = {"system": "Be brief.", "tools": tools, "messages": [*ASKED, call, result]}
    [chat] = read_chats(write(tmp_path / "c.jsonl", [row]))
    assert [m["role"] for m in chat] == ["system", "user", "assistant", "tool"]
    assert list(map(message_text, chat)) == ["Be brief.", "Half?", call_text(**CALL), "R"]
    [tool] = chat.tools
    assert tool["function"]["description"] == "Look it up."
    assert tool["function"]["parameters"] == {"properties": {"query": {}}}


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
@pytest.mark.parametrize("masked", range(3))
def test_a_turn_of_weight_0_is_context_only(tmp_path, masked, mark):
    turns = [
        {"role": "assistant", "content": f"<{n}>", **(mark if n == masked else {})}
        for n in range(3)
    ]
    [chat] = read_chats(
        write(tmp_path / "c.jsonl", [{"messages": [m for t in turns for m in (*ASKED, t)]}])
    )
    row = row_of(CHAT.turns(chat))
    trained = CHAT.decode([row.ids[at] for at in row.positions])
    assert [f"<{n}>" in trained for n in range(3)] == [n != masked for n in range(3)]
    assert "<1>" in CHAT.decode(row.ids)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "assistant", "body": "Hi"}, "needs content"),
        ({"role": "assistant", "content": "Hi", "weight": 0.5}, "0 or 1"),
        ({"role": "assistant", "content": "Hi", "weight": 0}, "to learn from"),
        ({"role": "assistant", "content": [{"type": "image"}]}, "not text"),
    ],
)
def test_a_message_that_would_train_otherwise_than_it_says_is_refused(tmp_path, message, problem):
    with pytest.raises(UsageError, match=problem):
        list(read_chats(write(tmp_path / "c.jsonl", [{"messages": [*ASKED, message]}])))


def test_the_fence_around_a_pasted_table_is_no_row(tmp_path, caplog):
    fenced = write(tmp_path / "fenced.csv", ["```csv", *CELLS, "```"])
    assert pairs(fenced) == pairs(write(tmp_path / "plain.csv", CELLS))
    assert not caplog.text
