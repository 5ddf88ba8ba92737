import json

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import ScriptedSampler, answer, roll_out, search
from tiny_models import OPENS_THINKING, make_tokenizer, save_model
from training import log_of

import mtrl
from benchmarks.scripted_inference import WholeTurns
from mtrl import UsageError
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.rollouts.limits import Limits
from mtrl.rows import rows_of
from mtrl.trainers.trl.inputs import columns_of

TOKENIZER = make_tokenizer()
END = TOKENIZER.eos_token_id
CHAT = TagRenderer(TOKENIZER, END, 200)
ids = TOKENIZER.encode
OPEN, CLOSE, [WORD] = ids("<think>"), ids("</think>"), ids("hello")
RAMBLE = OPEN + [WORD] * 50
SEARCH, ANSWER = [*ids(search("town")), END], [*ids(answer("x")), END]
ENV = gym.make("mtrl/search-qa")


def roll(draws, chat=CHAT, turn=40, **limits):
    sampler = ScriptedSampler(draws)
    [episode] = roll_out(lambda: ENV, sampler, chat, Limits(turn, **limits))
    return episode, sampler.contexts


@given(st.integers(0, 49))
def test_thinking_is_closed_at_the_budget_and_only_sampled_tokens_carry_loss(budget):
    episode, contexts = roll([RAMBLE, ANSWER], turn=len(OPEN + ANSWER), turn_thinking=budget)
    [turn], [row] = episode.turns, rows_of([episode])
    thought = OPEN + [WORD] * budget
    assert (episode.ending, turn.rewards["format"]) == ("terminated", 0)
    assert turn.text == f"<think>{'hello' * budget}</think>{answer('x')}"
    assert contexts[1] == contexts[0] + thought + CLOSE
    assert row.ids == contexts[1] + ANSWER
    assert [row.ids[position] for position in row.positions] == turn.ids == thought + ANSWER
    assert len(row.sampled_logprobs) == episode.sampled_tokens == len(turn.ids)
    assert episode.metrics | {"thinking_tokens": budget, "cut_off_rate": 1} == episode.metrics

    for_trl = {name: column[0] for name, column in columns_of([episode], END).items()}
    assert for_trl["completion_ids"] == thought + CLOSE + ANSWER
    assert for_trl["env_mask"] == [1] * len(thought) + [0] * len(CLOSE) + [1] * len(ANSWER)


def test_a_thought_within_its_budget_is_left_alone():
    episode, _ = roll([[*OPEN, WORD, *CLOSE, *ANSWER]], turn_thinking=1 + len(CLOSE))
    assert (episode.turns[0].forced, episode.metrics["cut_off_rate"]) == ([], 0)


def test_the_episodes_budget_is_shared_by_its_turns():
    script = [RAMBLE, SEARCH, RAMBLE, SEARCH, RAMBLE, ANSWER]
    episode, contexts = roll(script, turn_thinking=7, episode_thinking=10)
    assert [turn.thinking_tokens for turn in episode.turns] == [7, 3, 0]
    assert rows_of([episode])[0].ids == contexts[-1] + ANSWER


def test_opening_another_thought_buys_nothing_and_ends_at_the_turns_limit():
    episode, _ = roll([RAMBLE] * 3, turn=3 * len(OPEN), turn_thinking=4)
    assert (episode.ending, episode.turns[0].thinking_tokens) == ("turn_tokens", 4)


def test_a_tag_inside_a_call_opens_no_thought():
    episode, _ = roll([[*ids(search("<think> a town")), END], ANSWER], turn=99, turn_thinking=0)
    assert not any(turn.forced or turn.invalid for turn in episode.turns)


@pytest.mark.parametrize("budget", [0, 3])
def test_a_template_may_open_the_thought(budget):
    chat = TagRenderer(make_tokenizer(OPENS_THINKING), END, 200)
    episode, _ = roll([[WORD] * 9] * bool(budget) + [ANSWER], chat, turn_thinking=budget)
    assert episode.turns[0].text == f"<think>{'hello' * budget}</think>{answer('x')}"


@given(st.integers(1, 30))
def test_forced_tokens_never_overflow_the_context(room):
    limit = len(roll([ANSWER])[1][0]) + room
    episode, _ = roll([RAMBLE, [WORD] * 50], context=limit, turn_thinking=5)
    [turn] = episode.turns
    assert episode.ending == "context_tokens"
    assert len(turn.prompt_ids + turn.spoken) <= limit
    assert turn.spoken[-1] == turn.ids[-1]


def test_the_length_cost_is_for_sampled_tokens():
    free, charged = (roll([RAMBLE, ANSWER], turn_thinking=5, length_cost=c)[0] for c in (0, 0.01))
    assert free.reward - charged.reward == pytest.approx(0.01 * (len(OPEN + ANSWER) + 5))


def test_a_group_shares_its_random_budget():
    def ramble(requests):
        turns = (ANSWER if ids[-len(CLOSE) :] == CLOSE else RAMBLE for ids, _ in requests)
        return [[(token, -1.0) for token in turn] for turn in turns]

    limits = Limits(40, turn_thinking=3, random_budgets=True)
    episodes = roll_out(lambda: ENV, WholeTurns(ramble), CHAT, limits, [0] * 30, 2)
    spent = [episode.metrics["thinking_tokens"] for episode in episodes]
    assert spent[::2] == spent[1::2]
    assert set(spent) == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A random model: its template opens a thought, which it never closes."""
    return str(save_model(tmp_path_factory.mktemp("thinker"), template=OPENS_THINKING))


@pytest.mark.parametrize("trainer", ["training:by_parity", "ppo", "trl-mt-grpo"])
def test_sampler_and_trainer_agree_across_forced_tokens(thinker, tmp_path, trainer):
    keys = {"warmup": 0, "steps": 1, "tasks_per_step": 4, "eval_episodes": 4, "max_turn_tokens": 6}
    keys |= {
        "episode_thinking_budget": 8,
        "random_budgets": True,
        "length_cost": 0.01,
        "device": "cpu",
    }
    result = mtrl.train("mtrl/search-qa", trainer=trainer, model=thinker, out=tmp_path, **keys)
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert step["ratio_gap"] < 1e-4
    assert step["cut_off_rate"] > 0.9
    assert step["thinking_tokens"] < result["scores"]["final"]["thinking_tokens"] == 8


def test_eval_sweeps_budgets_and_plots_them(mtrl_, thinker, tmp_path):
    line = f"eval mtrl/search-qa --model {thinker} --episodes 2 --max-turn-tokens 4 --sweep 9,0,3"
    line += " --options.max_turns 1"
    status, out, _ = mtrl_(f"{line} --plot sweep.png --json")
    sweep = json.loads(out)["sweep"]
    assert [point["thinking_budget"] for point in sweep] == [0, 3, 9]
    none, few, more = (point["thinking_tokens"] for point in sweep)
    assert 0 == none < few <= 3 < more <= 9
    assert (status, (tmp_path / "sweep.png").read_bytes()[:4]) == (0, b"\x89PNG")
    assert "budget 9" in mtrl_(line)[1]


@pytest.mark.parametrize(
    ("call", "keys", "message"),
    [
        (mtrl.evaluate, {"plot": "a.png"}, "plot needs a sweep"),
        (mtrl.evaluate, {"sweep": "1,x"}, "sweep.1"),
        (mtrl.evaluate, {"sweep": [1], "plot": "no/such/a.png"}, "cannot write"),
        (mtrl.evaluate, {"sweep": [1], "thinking_budget": 2}, "not both"),
        (mtrl.train, {"random_budgets": True}, "needs thinking_budget"),
    ],
)
def test_senseless_budgets_are_refused(call, keys, message):
    with pytest.raises(UsageError, match=message):
        call("mtrl/search-qa", **keys)
