"""The sweep over horizons."""

import json

from benchmarks import horizons


def test_a_ratio_has_students_interval_on_its_logarithms():
    assert horizons.ratio([1, 1, 1], [1, 2, 4]) == "0.50 [0.09, 2.80]"


def test_the_sweep_stops_a_run_at_its_threshold_and_keeps_it(tiny, tmp_path, monkeypatch, capsys):
    keys = {"model": str(tiny), "steps": 4, "tasks_per_step": 2, "max_turn_tokens": 16}
    task = horizons.Task("Toy", "mtrl/search-qa", "success", threshold=0, keys=keys)
    monkeypatch.setattr(horizons, "TASKS", {"toy": task})
    for _ in range(2):
        horizons.main(tmp_path, ["toy"], horizons.TRAINERS[:1], seeds=1)
    _, first, _, second = capsys.readouterr().out.splitlines()
    run = json.loads((tmp_path / "toy-mt-grpo-0.json").read_text(encoding="utf-8"))
    assert (len(run["scores"]), run["reached"], first) == (task.window, True, second)
    assert (tmp_path / "horizons.png").read_bytes().startswith(b"\x89PNG")
