import json

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtrl
from mtrl.envs import ChatEnv, ChatOptions, Task


def rows(numbers, **more):
    return [{"question": f"Q{n}?", "answer": str(n), **more} for n in numbers]


def questions(make, **options):
    splits = (make(split=split, **options).unwrapped.tasks for split in ("train", "test"))
    return [[task.question for task in tasks] for tasks in splits]


@given(st.lists(st.integers(0, 9), min_size=2).filter(lambda n: len(set(n)) > 1), st.randoms())
def test_split_by_keeps_a_value_on_one_side_whatever_the_order(customers, random):
    data = [{"question": "Help!", "answer": "A", "customer": own} for own in customers]

    def side(split):
        return [
            t.info["customer"] for t in ChatEnv(data=data, split=split, split_by="customer").tasks
        ]

    train, test = side("train"), side("test")
    assert train and test and not set(train) & set(test)
    assert sorted(train + test) == sorted(customers)
    random.shuffle(data)
    assert set(side("test")) == set(test)


def test_split_by_knows_a_value_however_a_table_spelled_it():
    spellings = [7, "7.0", " 7", 7.0, "Zo\u00eb", "Zoe\u0308 "]
    data = [{"question": str(n), "answer": "A", "id": own} for n, own in enumerate(spellings)]
    assert sorted(questions(ChatEnv, data=data, split_by="id")) == [list("0123"), list("45")]


def test_split_by_names_a_key_that_a_task_lacks():
    with pytest.raises(mtrl.UsageError, match=r"split_by: task 0 .* did you mean 'customer'"):
        ChatEnv(data=rows([1, 2], customer="c"), split_by="costumer")


@pytest.mark.parametrize("name", ["mtrl/search-qa", "mtrl/math", "mtrl/ask-and-tell"])
def test_test_data_is_used_whole_and_an_overlap_is_named(tmp_path, caplog, name):
    path = tmp_path / "test.jsonl"
    path.write_text("\n".join(map(json.dumps, rows([name, 7], context="Only here is 7."))))
    data = rows([1, 2, name], context="Text.")
    train, test = questions(lambda **own: gym.make(name, **own), data=data, test_data=path)
    assert (train, test) == (["Q1?", "Q2?", f"Q{name}?"], [f"Q{name}?", "Q7?"])
    assert "1 of the 2 tasks of test_data share their question" in caplog.text
    if name == "mtrl/search-qa":
        assert "Only here" in str(gym.make(name, data=data, test_data=path).unwrapped.search("7"))


def test_data_reaches_any_subclass_or_is_refused():
    class Generates(ChatEnv):
        def load_tasks(self):
            return [Task("a", "Mine?", ("A",))]

    class Reads(ChatEnv):
        def load_tasks(self):
            return [Task("a", row["text"], ("A",)) for row in self.options.data]

    assert questions(Generates, test_data=rows([1])) == [["Mine?"], ["Q1?"]]
    assert questions(Generates, data=rows([2]), test_data=rows([1])) == [["Q2?"], ["Q1?"]]
    assert questions(Reads, data=[{"text": "a"}], test_data=[{"text": "b"}]) == [["a"], ["b"]]
    for name in ("mtrl/long-quest", "mtrl/negotiation", "mtrl/search-qa"):
        with pytest.raises(mtrl.UsageError, match="test_data"):
            gym.make(name, test_data=rows([1]))


def test_a_class_may_give_the_options_of_the_split_its_own_defaults():
    class Shops(ChatEnv):
        class Options(ChatOptions):
            split_by: str = "shop"

    data = rows(range(4), shop="a") + rows(range(4, 8), shop="b")
    assert list(map(len, questions(Shops, data=data))) == [4, 4]

    class Named(ChatEnv):
        class Options(ChatOptions):
            data: str = "usual"
            test_data: str = "held out"

        def load_tasks(self):
            return [Task(str(n), f"{self.options.data} {n}", ("A",)) for n in range(2)]

    assert questions(Named) == [["usual 0", "usual 1"], ["held out 0", "held out 1"]]


def test_a_trained_model_is_scored_on_all_of_test_data(tiny, tmp_path):
    keys = {"data": rows(range(4)), "test_data": rows(range(2, 7)), "max_turn_tokens": 1}
    run = mtrl.train(ChatEnv, model=tiny, warmup=0, steps=0, out=tmp_path, **keys)
    scores = mtrl.evaluate(ChatEnv, model=tmp_path, **keys)
    assert (run["scores"]["final"]["episodes"], scores["episodes"]) == (5, 5)
    assert scores["trained_tasks"] == 2
