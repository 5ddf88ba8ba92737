"""Two models over thinking budgets."""

from tiny_models import OPENS_THINKING, save_model
from training import log_of

import mtrl


def test_a_sweep_scores_both_models_at_each_budget(coin, tmp_path):
    first, second = (
        str(save_model(tmp_path / str(size), template=OPENS_THINKING, initializer_range=size))
        for size in (0.1, 0.3)
    )
    keys = {"episodes": 2, "max_turn_tokens": 2, "options": {"max_turns": 1}}
    both = mtrl.evaluate(
        coin, model=first, against=second, sweep=[5, 0], out=tmp_path / "a", **keys
    )
    mtrl.evaluate(coin, model=second, sweep=[5], out=tmp_path / "b", **keys)

    for point, budget in zip(both["sweep"], (0, 5), strict=True):
        assert point["thinking_budget"] == budget
        assert point["thinking_tokens"] == point["against"]["thinking_tokens"] == budget
        assert (point["against"]["model"], point["difference"]["tasks"]) == (second, 2)
    assert both["against"] == both["sweep"][-1]["against"]

    def sampled(folder, phase):
        return [e["turns"][0]["ids"] for e in log_of(tmp_path / folder, "episodes.jsonl", phase)]

    assert sampled("a", "against budget 5") == sampled("b", "budget 5") != sampled("a", "budget 5")
