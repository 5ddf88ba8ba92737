"""SmolLM2: its real template, tokenizer and weights."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from scripted import roll_out
from tiny_models import load
from training import learn, trainer_for
from transformers import AutoModelForCausalLM

from mtrl.envs.search.env import SearchQA
from mtrl.models.tree.engine import TreeEngine
from mtrl.rollouts.demonstrations import demonstration
from mtrl.rollouts.limits import Limits
from mtrl.rows import row_of

pytestmark = pytest.mark.pretrained
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def policy():
    return load(MODEL, lora_rank=4, precision="fp32")


def test_a_demonstration_is_the_templates_own_text(policy):
    chat = demonstration(gym.make("mtrl/search-qa").unwrapped, 0)
    text = policy.tokenizer.decode(row_of(policy.renderer.turns(chat)).ids)
    assert isinstance(policy.engine, TreeEngine)
    assert text.count("<|im_start|>system") == 1
    assert text.endswith(
        f"</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n{chat[3]['content']}\n"
        f"</tool_response><|im_end|>\n<|im_start|>assistant\n{chat[4]['content']}<|im_end|>"
    )


def test_greedy_rollouts_equal_transformers_generate(policy):
    make = partial(gym.make, "mtrl/search-qa", max_turns=1)
    with policy.sampler() as sampler:
        episodes = roll_out(make, sampler, policy.renderer, Limits(10), [0, 1], 1, 2, temperature=0)
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for [turn] in (episode.turns for episode in episodes):
        ids = plain.generate(torch.tensor([turn.prompt_ids]), max_new_tokens=10, do_sample=False)
        assert ids[0].tolist() == turn.prompt_ids + turn.ids


def test_first_update_ratios_are_one_through_several_turns(policy, monkeypatch):
    monkeypatch.setattr(SearchQA, "on_reply", lambda self, text: "Go on.")
    keys = {"tasks_per_step": 1, "group_size": 2, "temperature": 0.3, "max_turn_tokens": 40}
    trainer = trainer_for(policy, "mtrl/search-qa", {"max_turns": 3}, **keys)
    episodes = trainer.collector.batch(0).episodes
    longest = max(episodes, key=lambda episode: len(episode.turns))
    assert len(longest.turns) == 3
    longest.outcome = {"prize": 1}  # untrained, the model earns the same in every episode
    assert learn(trainer.states[0].algorithm, episodes)["ratio_gap"] < 1e-3
