"""Features in every pair, and the table of those that cannot be combined."""

from contextlib import ExitStack
from itertools import combinations

import pytest
from on_two_ranks import train_on_two_ranks
from scripted import HELPERS, ROOT
from training import log_of
from vllm_server import stand_in

import mtrl
from mtrl.config.conflicts import CONFLICTS

mtrl.register(HELPERS / "signals.yaml")
KEYS = {
    "env": "test/relay",
    "models": {"second": "scripted"},
    "warmup": 0,
    "steps": 2,
    "tasks_per_step": 2,
    "updates_per_step": 2,
    "eval_episodes": 1,
    "max_turn_tokens": 2,
    "lora_rank": 2,
    "learning_rate": 1e-3,
    "device": "cpu",
}
FEATURES = {
    "game": {"models": {}},
    "segments": {"segment_turns": 2, "steps": 6},
    "branching": {"branching": True},
    "ranks": {},
    "server": {"max_staleness": 0},
    "own rule": {"trainer": "training:by_parity"},
}
SETTINGS = {
    "ppo": {"trainer": "mt-ppo"},
    "all weights": {"lora_rank": 0},
    "fsdp": {"fsdp": True, "lora_rank": 0},
    "task sampler": {"task_sampler": "disagreement"},
    "partner pool": {"partner_pool": 2, "pool_every": 1},
}
COMBINATIONS = [
    *combinations(FEATURES, 2),
    ("game", "segments", "task sampler"),
    tuple(FEATURES),
    ("game", "segments", "branching", "ppo"),
    ("game", "server", "all weights", "partner pool"),
    ("game", "ranks", "fsdp", "partner pool"),
]


def keys_of(combination):
    return KEYS | {k: v for name in combination for k, v in (FEATURES | SETTINGS)[name].items()}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Each combination's folder. Those on two ranks share one launch."""
    folder, plan = tmp_path_factory.mktemp("combinations"), {}
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "127.0.0.1")
        for combination in COMBINATIONS:
            keys = keys_of(combination) | {"model": tiny, "out": folder / "+".join(combination)}
            if "server" in combination:
                keys["vllm_url"] = stack.enter_context(stand_in(tiny, max_model_len=1024)).url
            if "ranks" in combination:
                plan["+".join(combination)] = keys
            else:
                mtrl.train(**keys)
        first, second = train_on_two_ranks(plan, folder)
    assert first == second
    assert [result for result in first.values() if isinstance(result, str)] == []
    return folder


def sampled(run):
    episodes = log_of(run, "episodes.jsonl", "train")
    return [(e["step"], e["group"], e["role"], [t["ids"] for t in e["turns"]]) for e in episodes]


@pytest.mark.slow
@pytest.mark.parametrize("combination", COMBINATIONS, ids="+".join)
def test_features_combine(runs, tiny, tmp_path, combination):
    run = runs / "+".join(combination)
    steps, episodes = (log_of(run, log, "train") for log in ("metrics.jsonl", "episodes.jsonl"))
    turns = [turn for episode in episodes for turn in episode["turns"]]
    roles = ("first/", "second/") if "game" in combination else ("",)

    assert not any(episode["failure"] for episode in episodes)
    assert sum(len(t["ids"]) for t in turns if not t["copied"]) == steps[-1]["total_tokens"]
    for role in roles:
        assert max(step.get(f"{role}grad_norm", 0) for step in steps) > 0
        gaps = [step[f"{role}ratio_gap"] or 0 for step in steps]
        is_stale = {"game", "segments"} <= set(combination)  # a turn waits there for its reply
        assert max(gaps[: 1 if is_stale else None]) < 1e-3
    assert len({episode["role"] for episode in episodes}) == len(roles)
    assert any(e["ending"] == "segment" for e in episodes) == ("segments" in combination)
    assert any(e["ending"] == "turn_limit" and e["outcome"] for e in episodes)
    assert any(turn["copied"] for turn in turns) == ("branching" in combination)
    if "partner pool" not in combination:  # a past partner's turns get no credit either
        assert all((turn["advantage"] is None) == turn["copied"] for turn in turns)
    assert (f"{roles[0]}capped" in steps[0]) == ("server" in combination)
    if "own rule" in combination:
        assert all(t["advantage"] == (-1) ** t["ids"][0] for t in turns if not t["copied"])
    if "server" not in combination:  # one process, stopped half way, plays the same episodes
        keys = keys_of(combination) | {"model": tiny, "out": tmp_path}
        mtrl.train(**keys | {"steps": keys["steps"] // 2})
        mtrl.train(**keys, resume=True)
        assert sampled(tmp_path) == sampled(run)
        if "ranks" not in combination:
            for read in (
                lambda own: log_of(own, "episodes.jsonl", "train"),
                lambda own: [path.read_bytes() for path in sorted(own.glob("model/**/*.safe*"))],
            ):
                assert read(tmp_path) == read(run)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainer": "trl-grpo", "kl_coef": 0.1}, "trl-grpo cannot be combined with kl_coef"),
        ({"trainer": "trl-mt-grpo", "branching": True}, "cannot be combined with branching"),
        ({"segment_turns": 2, "journal": False}, "cannot be combined with journal: false"),
        ({"models": {}, "segment_turns": 2, "partner_pool": 1}, "combined with partner_pool"),
        ({"models": {"second": "other"}, "self_play": True}, "self_play cannot be combined"),
        ({"branching": True, "group_size": 2}, "group_size of at least 3"),
    ],
)
def test_a_conflict_is_refused_before_any_model_loads(tmp_path, keys, message):
    with pytest.raises(mtrl.UsageError, match=message):
        mtrl.train(**KEYS | keys, model="no/such-model", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_docs_list_every_conflict():
    page = (ROOT / "docs" / "reference" / "trainers.md").read_text(encoding="utf-8")
    table = page.partition("## What cannot be combined")[2].partition("\n## ")[0]
    rows = [line.split(" | ")[:2] for line in table.splitlines() if line.startswith("| ")][1:]
    assert rows == [[f"| {first}", "; ".join(others)] for first, others, _ in CONFLICTS]
