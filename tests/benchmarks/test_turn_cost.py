from benchmarks import turn_cost
from mtrl.config.commands import ModelConfig


def test_it_runs_at_a_toy_size(tiny, monkeypatch, capsys):
    monkeypatch.setattr(
        turn_cost, "CONFIG", ModelConfig(model=tiny, keep_turns=2, max_turn_tokens=2)
    )
    turn_cost.main(repeats=1, turns=12, requests=3)
    printed = capsys.readouterr().out
    assert all(f"| {row} |" in printed for row in ("Disk, kB", "12 steps", "3 requests"))
