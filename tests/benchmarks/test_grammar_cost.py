import json

from benchmarks import grammar_cost


def test_both_sides_replay_the_recorded_turns(tiny, coin, capsys):
    """The benchmark raises if they do not."""
    keys = {"model": tiny, "tasks_per_step": 1, "max_turn_tokens": 24}
    grammar_cost.main(coin, json.dumps(keys), steps=1)
    result = json.loads(capsys.readouterr().out)
    [with_one], [without] = result["seconds"].values()
    assert result["sampled_tokens"] > 4
    assert result["ratio"] == with_one / without
