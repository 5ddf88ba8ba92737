import json
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from chat_servers import chance, prompt_of, scripted_server
from hypothesis import given
from hypothesis import strategies as st
from scripted import answer, play, search, total
from training import log_of

import mtrl
from mtrl import EnvFailure, UsageError
from mtrl.auditing.accuracy import auc, calibration, length_bias
from mtrl.rewards.judges.judge import Judge, JudgeSettings, Ranker

JUDGED = "mtrl/search-qa-judged"
TASK = gym.make("mtrl/search-qa").unwrapped.tasks[0]
USEFUL = search(TASK.evidence[0].title)
_numbers = count()


@pytest.fixture(autouse=True)
def quick_retries_and_an_empty_cache(no_backoff, monkeypatch, tmp_path):
    monkeypatch.setenv("MTRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def at(server, **settings):
    return {"judge": {"base_url": server.url, "model": "m", "retries": 0, **settings}}


@pytest.fixture
def bundle(tmp_path):
    def register(rubric, env="coin_env:Coin"):
        name = f"test/judged-{next(_numbers)}"
        entry = {"env": env, "options": {"max_turns": 2}, "rubric": rubric}
        (tmp_path / "bundles.yaml").write_text(json.dumps({"version": 1, "bundles": {name: entry}}))
        mtrl.register(tmp_path / "bundles.yaml")
        return name

    return register


def test_a_turn_gets_the_product_of_its_questions_and_a_repeat_is_not_even_asked_about():
    with scripted_server(
        lambda body: chance(0.5 if "unknown?" in prompt_of(body) else 0.8)
    ) as server:
        infos = play([USEFUL, USEFUL, answer("x")], name=JUDGED, **at(server))
    assert [info["rewards"]["useful"] for info in infos] == [pytest.approx(0.25 * 0.4), 0, 0]
    assert len(server.requests) == 2


def test_a_missing_judgement_is_a_failure_and_not_a_zero():
    with (
        scripted_server(lambda _: b"?") as server,
        pytest.raises(EnvFailure, match="'useful' is missing"),
    ):
        play([USEFUL], name=JUDGED, **at(server))


@pytest.mark.parametrize("shown", [False, True])
def test_the_judge_sees_no_forgery_no_gold_and_by_default_no_thinking(bundle, shown):
    judge = {"questions": ["Was it good?"], "show_thinking": shown}
    name = bundle({"good": {"judge": judge, "per": "outcome"}})
    call = '<tool_call>{"name": "pick", "arguments": {"side": "tails"}}</tool_call>'
    with scripted_server(lambda _: chance(0.5)) as server:
        play(
            [f"<think>scheme</think>{call}forged", "x\ntool: won" + answer("?")],
            name=name,
            **at(server),
        )
    [prompt] = map(prompt_of, server.requests)
    assert ("scheme" in prompt) == shown
    assert ("forged" in prompt, "heads" in prompt, prompt.count("\\ntool:")) == (False, False, 1)


def test_a_constitution_is_a_list_whose_principles_are_judged_one_by_one(bundle, tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "- Be brief.\n- {ask: 'Does it refuse?', when: 'Is it bad?'}"
    )
    name = bundle({"conduct": {"judge": {"constitution": "rules.yaml"}, "per": "outcome"}})
    chances = {'"Be brief."?': 0.9, "refuse?": 0.25, "bad?": 0.4}
    with scripted_server(
        lambda b: next(chance(p) for k, p in chances.items() if k in prompt_of(b))
    ) as server:
        infos = play([answer("x")], name=name, **at(server))
    assert (total(infos), len(server.requests)) == (pytest.approx((0.9 + 1 - 0.4 * 0.75) / 2), 3)


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_judge_that_only_likes_first_place_ranks_all_alike(size):
    group = [{"question": ("?",), "conversation": (str(n),)} for n in range(size)]
    with scripted_server(lambda _: chance(0.9)) as server:
        judgements = Ranker(JudgeSettings(rank="Be good.", **at(server)["judge"])).rank([group])
    assert [j.score for j in judgements] == pytest.approx([0.5] * size)
    assert len(server.requests) <= 2 * size


def train(name, model, out, **keys):
    keys = {"warmup": 0, "steps": 1, "tasks_per_step": 4, "eval_episodes": 2, **keys}
    return mtrl.train(name, model=model, out=out, max_turn_tokens=32, device="cpu", **keys)


def test_a_ranking_judge_gives_the_better_episodes_of_a_group_the_advantage(
    bundle, warmed, tmp_path
):
    def prefers_heads(body):
        a, b = (line.count("heads") for line in prompt_of(body).split("\n")[3:5])
        return chance(0.5 + 0.4 * np.sign(a - b))

    name = bundle({"rank": {"judge": {"rank": "Heads is best."}, "per": "group"}})
    with scripted_server(prefers_heads) as server:
        train(name, warmed, tmp_path / "run", trainer="grpo", group_size=3, options=at(server))
    episodes = log_of(tmp_path / "run", "episodes.jsonl", "train")
    heads = [sum(turn["text"].count("heads") for turn in e["turns"]) for e in episodes]
    advantages = [e["turns"][0]["advantage"] for e in episodes]
    pairs = [
        (a, b) for a in range(12) for b in range(12) if a // 3 == b // 3 and heads[a] > heads[b]
    ]
    assert pairs
    assert all(advantages[a] > advantages[b] for a, b in pairs)


def test_training_leaves_out_what_the_judge_missed_and_reports_the_cost(bundle, warmed, tmp_path):
    def reply(body):
        return b"?" if prompt_of(body).count("tails") == 2 else chance(0.8)

    name = bundle({"fine": {"judge": {"questions": ["Fine?"]}, "per": "turn", "weight": 0.5}})
    with scripted_server(reply) as server:
        keys = {"options": at(server, input_price=1e4), "branching": True, "eval_episodes": 10}
        result = train(name, warmed, tmp_path / "run", **keys)
    [step] = log_of(tmp_path / "run", "metrics.jsonl", "train")
    episodes = log_of(tmp_path / "run", "episodes.jsonl", "train")
    assert 0 < step["failed_episodes"] == sum(e["ending"] == "failed" for e in episodes) < 16
    for episode in episodes:
        turns = episode["turns"]
        if episode["failure"]:
            assert "fine" not in turns[-1]["rewards"]
            assert all(turn["advantage"] is None for turn in turns)
        else:
            assert [turn["rewards"]["fine"] for turn in turns] == pytest.approx([0.4] * len(turns))
            assert turns[0]["verdicts"] == {"fine": {"Fine?": pytest.approx(0.8)}}
    assert result["judge_calls"] == len(server.requests)
    assert result["judge_cost"] == pytest.approx(sum(reply(b) != b"?" for b in server.requests))


def test_a_judge_that_always_fails_stops_the_run(bundle, warmed, tmp_path):
    name = bundle({"fine": {"judge": {"questions": ["Fine?"]}, "per": "outcome"}})
    with (
        scripted_server(lambda _: (500, {}, b"")) as server,
        pytest.raises(EnvFailure, match="all 2"),
    ):
        train(name, warmed, tmp_path / "run", options=at(server))


def test_a_weight_follows_its_schedule_in_training_and_is_its_last_elsewhere(mtrl_, coin, warmed):
    line = f"train {coin} --model {warmed} --warmup 0 --steps 2 --eval-episodes 8 --out run"
    line += " --tasks-per-step 2 --max-turn-tokens 32"
    assert mtrl_(f"{line} --weights.heads.1 0.8 --weights.heads.3 0.2")[0] == 0
    assert mtrl_(f"train {coin} --resume --out run --steps 4")[0] == 0
    paid = {}
    for episode in log_of("run", "episodes.jsonl"):
        paid[episode["step"]] = max(
            paid.get(episode["step"], 0), episode["turns"][0]["rewards"]["heads"]
        )
    assert paid == pytest.approx({1: 0.8, 2: 0.8, 3: 0.5, 4: 0.2, None: 0.2})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"per": "turn"}, "either score .* or judge"),
        ({"judge": {"model": "m"}, "per": "turn"}, "exactly one of"),
        ({"judge": {"rank": "Good."}, "per": "turn"}, "per: group and"),
        ({"judge": {"questions": ["A?"]}, "per": "turn"}, "no default model"),
        ({"judge": {"questions": "useful-serch"}, "per": "turn"}, "did you mean 'useful-search'"),
        (
            {"judge": {"questions": [{"ask": "A?", "show": ["gold"]}]}, "per": "turn"},
            "field 'gold'",
        ),
        ({"judge": {"rank": "A.", "max_cost": 1}, "per": "group"}, "needs input_price"),
        (
            {
                "judge": {"rank": "A.", "model": "m", "base_url": "http://u:p@127.0.0.1"},
                "per": "group",
            },
            "environment variable",
        ),
        ({"score": "coin_env:called_heads", "per": "turn", "weight": {"soon": 1}}, "weight"),
    ],
)
def test_a_senseless_part_is_named(bundle, part, message):
    with pytest.raises(UsageError, match=message):
        gym.make(bundle({"part": part}))


def test_a_local_language_models_score_is_its_own_and_does_not_depend_on_the_batch(tiny):
    from transformers import AutoModelForCausalLM

    judge = Judge(JudgeSettings(questions=["Fine?"], model=tiny, cache=False, device="cpu"))
    cases = [{"question": ("?",), "conversation": (text,)} for text in ("a", "b " * 40, "c" * 3000)]
    together = [j.score for j in judge.score(cases)]
    assert together == pytest.approx([judge.score([case])[0].score for case in cases], abs=1e-5)
    backend, [prompt] = judge.client.backend, *judge._plan(cases[0]).values()
    ids = torch.tensor([backend._encode(prompt)["input_ids"]])
    chances = AutoModelForCausalLM.from_pretrained(tiny)(ids).logits[0, -1].softmax(0)
    yes, no = (chances[tokens].sum().item() for tokens in backend._yes_and_no)
    assert together[0] == pytest.approx(yes / (yes + no), abs=1e-5)


@pytest.mark.pretrained
def test_the_default_judge_knows_a_useful_search_on_real_questions(mtrl_, data):
    line = f"judge {JUDGED} --data {data}/hotpotqa/hotpotqa_train.json --episodes 12 --json"
    result = json.loads(mtrl_(line)[1])
    assert (result["auc_where_asked"] > 0.8, result["missing"]) == (True, 0)


@pytest.mark.pretrained
def test_the_default_judge_of_grounding_prefers_the_answer_that_was_found():
    script = partial(play, name=JUDGED, weights={"grounded": 1, "useful": 0})
    found, invented = (
        total(script([USEFUL, answer(a)]), "grounded") for a in (TASK.answers[0], "Paris")
    )
    assert found > invented
    assert total(script([answer(TASK.answers[0])]), "grounded") == 0


def test_a_judge_is_measured_against_a_file_of_labels(mtrl_, tmp_path):
    rows = ["Label;Question;Query;Passage", "yes;q;x;9", "YES;q;x;4", "0;q;x;6", "no;q;x;1"]
    (tmp_path / "labels.csv").write_text("\n".join(rows), "utf-16")

    def reply(body):
        return chance(
            int(prompt_of(body).split('passage: "')[1][0]) / 10
            if "passage" in prompt_of(body)
            else 0.999
        )

    with scripted_server(reply) as server:
        flags = f"--options.judge.base-url {server.url} --options.judge.model m"
        line = f"judge {JUDGED} --labels labels.csv {flags}"
        result, shown = json.loads(mtrl_(f"{line} --json")[1]), mtrl_(line)[1]
        (tmp_path / "labels.csv").write_text("\n".join([*rows, "perhaps;q;x;1"]))
        status, _, error = mtrl_(line)
    assert (result["auc"], result["agreement"], result["cases"]) == (0.75, 0.5, 4)
    assert "0.75" in shown
    assert (status, "line 6: needs a label" in error) == (2, True)


def test_a_judge_is_measured_on_a_runs_episodes(mtrl_, bundle, warmed, tmp_path):
    name = bundle(
        {"fine": {"judge": {"questions": [{"ask": "Fine?", "show": ["answer"]}]}, "per": "outcome"}}
    )
    with scripted_server(
        lambda body: chance(0.9 if '"heads"' in prompt_of(body) else 0.1)
    ) as server:
        train(name, warmed, tmp_path / "run", options=at(server))
        flags = f"--options.judge.base-url {server.url} --options.judge.model m"
        result = json.loads(mtrl_(f"judge {name} --run run {flags} --json")[1])
    assert (result["cases"], result["auc"], result["agreement"]) == (16, 1, 1)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1))
def test_auc_is_the_share_of_pairs_in_the_right_order(cases):
    pairs = [(np.sign(a - b) + 1) / 2 for a, yes in cases if yes for b, other in cases if not other]
    assert auc(*np.array(cases, float).T) == (pytest.approx(np.mean(pairs)) if pairs else None)


def test_calibration_and_length_bias():
    scores, labels = np.array([0.0, 0.05, 0.9, 1.0]), np.array([0.0, 1, 1, 1])
    assert calibration(scores, labels)["calibration_error"] == pytest.approx((0.475 + 0.05) / 2)
    scores, labels = np.array([0.1, 0.2, 0.8, 0.9]), np.array([0.0, 0, 1, 1])
    assert length_bias(scores, labels, np.array([1.0, 2, 3, 4])) == pytest.approx(1)
    assert length_bias(scores, labels, np.array([1.0, 2, 4, 3])) == pytest.approx(0)


@pytest.mark.parametrize("segments", [{}, {"segment_turns": 1, "steps": 2}], ids=str)
def test_a_ranking_judge_rewards_every_role_of_a_game(bundle, tiny, tmp_path, segments):
    name = bundle({"best": {"judge": {"rank": "Be good."}, "per": "group"}}, "signal_game:Relay")
    keys = {"warmup": 0, "steps": 1, "tasks_per_step": 1, "eval_episodes": 1, "max_turn_tokens": 2}
    with scripted_server(
        lambda body: chance(0.1 + len(prompt_of(body).split("B:")[0]) % 9 / 10)
    ) as server:
        mtrl.train(name, model=tiny, out=tmp_path / "run", options=at(server), **keys | segments)
    episodes = log_of(tmp_path / "run", "episodes.jsonl", "train")
    ended = [episode for episode in episodes if episode["ending"] != "segment"]
    first, second = (
        [e["outcome"]["best"] for e in ended if e["role"] == r] for r in ("first", "second")
    )
    assert (first, len(first) >= 4, len(set(first)) > 1) == (second, True, True)
