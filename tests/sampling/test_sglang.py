"""Training on an SGLang server that the user has started."""

import pytest
from sglang_server import SGLangStandIn
from stand_ins import listening
from tiny_models import save_model
from training import log_of

import mtrl
from mtrl import UsageError

KEYS = {
    "trainer": "training:by_parity",
    "warmup": 0,
    "steps": 2,
    "tasks_per_step": 1,
    "eval_episodes": 1,
    "max_turn_tokens": 4,
    "learning_rate": 1e-2,
    "temperature": 0.8,
    "max_staleness": 0,
    "device": "cpu",
    "precision": "fp32",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    hidden = {"do_sample": True, "top_k": 2, "temperature": 0.1}
    folder = tmp_path_factory.mktemp("served")
    return str(save_model(folder, generation=hidden, initializer_range=0.2))


@pytest.fixture
def train(coin, model, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin")

    def run(server, query="", **keys):
        mtrl.train(coin, model=model, out=tmp_path, sglang_url=server.url + query, **KEYS | keys)
        return log_of(tmp_path, "metrics.jsonl", "train")

    return run


def test_it_samples_with_the_trainers_lora_and_keeps_none(train, model, tmp_path):
    with listening(SGLangStandIn(model, "admin")) as server:
        steps = train(server, "?token=hidden")
    assert [step["ratio_gap"] < 1e-3 for step in steps] == [True] * 2
    assert list(server.models) == [model]
    assert "hidden" not in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"admin_key": None}, "HTTP 403 .* SGLANG_ADMIN_API_KEY"),
        ({"max_lora_rank": 8}, "--max-lora-rank"),
        ({"original_logprobs": True}, "without SGLANG_RETURN_ORIGINAL_LOGPROB"),
    ],
)
def test_a_wrong_setup_is_refused(train, model, settings, message):
    server = SGLangStandIn(model, **{"admin_key": "admin", **settings})
    with listening(server), pytest.raises(UsageError, match=message):
        train(server)


def test_episodes_keep_within_the_servers_context(train, model, tmp_path, caplog):
    with listening(SGLangStandIn(model, "admin", context=120)) as server:
        train(server, steps=1, max_turn_tokens=200, max_context_tokens=200)
    episodes = log_of(tmp_path, "episodes.jsonl", "train")
    assert "context_tokens" in {episode["ending"] for episode in episodes}
    assert "at most 115 tokens" in caplog.text
