from pathlib import Path

from model_kinds import ON_THE_TREE

import mtrl
from benchmarks import hybrid_step


def test_it_runs_at_a_toy_size(tiny, tmp_path):
    shape = ON_THE_TREE["qwen3_5_text"] | {"num_hidden_layers": 2, "head_dim": 8}
    shape |= {"hidden_size": 16, "intermediate_size": 16}
    keys = {"max_turn_tokens": 2, "eval_episodes": 1, "options": {"max_turns": 2}}
    model = hybrid_step.warmed_up(tmp_path / "model", shape, tiny, keys | {"warmup": 0})
    keys |= {"model": str(model), "steps": 1, "tasks_per_step": 1, "group_size": 2}
    figures = hybrid_step.measure(Path(mtrl.__file__).parents[1], "mtrl/search-qa", keys)
    assert figures["turns"] >= 1
    assert figures["ratio_gap"] < 1e-4
