"""The default model: its real template, tokenizer and weights."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from tiny_models import load

from mtrl.config import TrainConfig
from mtrl.models.tree_engine import TreeEngine
from mtrl.rollouts.batch import Rollouts
from mtrl.rollouts.limits import Limits
from mtrl.trainers.demonstrations import demonstration
from mtrl.trainers.grpo import MTGRPO
from mtrl.trainers.rows import row_of

pytestmark = pytest.mark.pretrained
MODEL = TrainConfig().model


@pytest.fixture(scope="module")
def policy():
    return load(MODEL, lora_rank=4, precision="fp32")


def test_a_demonstration_is_the_templates_own_text(policy):
    chat = demonstration(gym.make("mtrl/search-qa").unwrapped, 0)
    text = policy.tokenizer.decode(row_of(policy.chat.turns(chat)).ids)
    assert isinstance(policy.engine, TreeEngine)
    assert text.count("<|im_start|>system") == 1
    assert text.endswith(
        f"</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n{chat[3]['content']}\n"
        f"</tool_response><|im_end|>\n<|im_start|>assistant\n{chat[4]['content']}<|im_end|>"
    )


def test_greedy_rollouts_equal_transformers_generate(policy):
    rollouts = Rollouts(partial(gym.make, "mtrl/search-qa", max_turns=1), 2)
    episodes = rollouts.play(partial(policy.sampler, 0), policy.chat, Limits(10), [0, 1], 1, [0])
    plain = load(MODEL, None, prefix_tree=False, precision="fp32").model
    for [turn] in (episode.turns for episode in episodes):
        ids = plain.generate(torch.tensor([turn.prompt_ids]), max_new_tokens=10, do_sample=False)
        assert ids[0].tolist() == turn.prompt_ids + turn.ids


def test_first_update_ratios_are_one_through_several_turns(policy):
    config = TrainConfig(
        tasks_per_step=3, group_size=2, updates_per_step=1, temperature=0.3, max_turn_tokens=40
    )
    rollouts = Rollouts(partial(gym.make, "mtrl/search-qa", max_turns=3), 6)
    trainer = MTGRPO(config, policy, rollouts, None)
    episodes = trainer.play(0)
    longest = max(episodes, key=lambda episode: len(episode.turns))
    assert len(longest.turns) == 3
    longest.outcome = {"prize": 1}  # untrained, the model earns the same in every episode
    assert trainer.learn(episodes)["ratio_gap"] < 1e-3
