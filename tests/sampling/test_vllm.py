"""Training on episodes from a server. `MTRL_TEST_VLLM` may name a `vllm` program to try too."""

import os
import threading
from contextlib import closing, contextmanager

import pytest
import torch
from stand_ins import Refusal, free_port
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient
from tiny_models import load, save_model
from training import algorithm_for, episode_of, gradient_of, log_of, weights_of
from vllm_server import stand_in

import mtrl
from mtrl import EnvFailure, UsageError
from mtrl.models.serving.check import ServerCheck
from mtrl.models.serving.weights import ServedWeights
from mtrl.sampling.servers import vllm
from mtrl.sampling.servers.inside.mtrl_key_check import OnEveryRoute
from mtrl.trainers.learner import Learner
from mtrl.trainers.losses import truncated_weights

KEYS = {
    "trainer": "training:by_parity",
    "warmup": 0,
    "steps": 3,
    "tasks_per_step": 2,
    "updates_per_step": 1,
    "eval_episodes": 1,
    "max_turn_tokens": 6,
    "learning_rate": 1e-2,
    "max_kl": 1000,  # or weights that are one step old would hardly differ
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def loopback(no_backoff, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its own sampling settings would spoil the ratios. Its heads are the least that vLLM takes."""
    hidden = {"do_sample": True, "top_k": 2, "temperature": 0.1}
    sizes = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
    folder = save_model(tmp_path_factory.mktemp("served"), generation=hidden, **sizes)
    settings = folder / "tokenizer_config.json"  # a vLLM on transformers 4 lacks the new name
    settings.write_text(
        settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast")
    )
    return str(folder)


@pytest.fixture
def train(coin, model, tmp_path):
    def run(url, **keys):
        mtrl.train(coin, model=model, out=tmp_path / "run", vllm_url=url, **KEYS | keys)
        return log_of(tmp_path / "run", "metrics.jsonl", "train")

    return run


@contextmanager
def served(kind, model):
    """The server's URL, or the keys with which mtrl starts it."""
    if kind == "stand-in":
        with stand_in(model) as server:
            yield f"{server.url}/v1/", {}
    elif program := os.environ.get("MTRL_TEST_VLLM"):
        flags = "--enforce-eager --max-model-len=512"
        yield None, {"sampler": "vllm", "server_program": program, "server_args": flags}
    else:
        pytest.skip("MTRL_TEST_VLLM names no program")


@pytest.mark.parametrize("lora_rank", [8, 0])
@pytest.mark.parametrize("kind", ["stand-in", "vllm"])
def test_the_server_samples_with_the_trainers_weights(train, model, tmp_path, kind, lora_rank):
    keys = {"lora_rank": lora_rank, "temperature": 0.7, "warmup": 2}
    with served(kind, model) as (url, starting):
        keys |= starting
        fresh = train(url, max_staleness=0, **keys)
        (tmp_path / "run").rename(tmp_path / "fresh")
        stale = train(url, max_staleness=1, **keys)
    tolerance = 0.05 if kind == "vllm" and lora_rank else 1e-3  # it serves a LoRA in 16 bits only
    assert [step["ratio_gap"] < tolerance for step in fresh] == [True] * 3
    assert [step["staleness"] for step in fresh] == [0, 0, 0]
    # The same comparison fails for weights that are one step old.
    assert {(step["staleness"], step["ratio_gap"] > 0.3) for step in stale} == {
        (0, False),
        (1, True),
    }


def test_the_next_batch_is_sampled_during_the_update(train, model, monkeypatch):
    updating, asked_meanwhile, update = threading.Event(), threading.Event(), Learner.update
    sampled = []

    def hold_the_second_batch(route, body):
        if route == "/v1/completions" and body["temperature"] and not body.get("ignore_eos"):
            sampled.append(body)
            if len(sampled) > 2 * 4:  # a random model's first turn is its last
                assert updating.wait(60)
                asked_meanwhile.set()

    def update_once_it_is_asked_for(*args):
        updating.set()
        assert asked_meanwhile.wait(60)
        return update(*args)

    monkeypatch.setattr(Learner, "update", update_once_it_is_asked_for)
    with stand_in(model) as server:
        server.before = hold_the_second_batch
        assert len(train(server.url, steps=2)) == 2
    assert len(sampled) == 2 * 2 * 4  # and none after the last step


def test_staleness_is_bounded_and_nothing_is_left_behind(train, model, tmp_path):
    with stand_in(model) as server:
        steps = train(server.url, max_staleness=2, steps=5, eval_every_tokens=200)
        assert all(0 <= step["staleness"] <= 2 for step in steps)
        assert max(step["capped"] for step in steps) > 0
        resumed = train(server.url, max_staleness=2, steps=6, resume=True)
        assert (resumed[5]["staleness"], resumed[5]["ratio_gap"] < 1e-3) == (0, True)
        assert list(server.models) == [model]
    assert not list((tmp_path / "run").glob("served*"))


def test_a_model_learns_from_stale_episodes(warmed, coin, tmp_path):
    keys = {"lora_rank": 0, "warmup": 0, "steps": 8, "tasks_per_step": 3, "learning_rate": 3e-4}
    with stand_in(f"{warmed}/model") as server:
        keys |= {"max_turn_tokens": 32, "eval_episodes": 2, "vllm_url": server.url}
        mtrl.train(coin, model=warmed, out=tmp_path, device="cpu", **keys)
    before, after = (
        mtrl.evaluate(coin, model=run, temperature=1, split="all")["success"]
        for run in (warmed, tmp_path)
    )
    assert after > before + 0.15


def test_the_worked_example_of_truncated_weights():
    old, sampled = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.3, 0.2]]).log()
    assert truncated_weights(old, sampled, 2).tolist() == pytest.approx([2, 1, 0.5])


@pytest.mark.parametrize("passes", [1, 2], ids=["old from the update", "old from a pass"])
@pytest.mark.parametrize(("likelier_here", "weight"), [(0.5, 0.5), (1.5, 1.5), (3, 2)])
def test_a_stale_token_is_weighted_and_not_clipped(tiny, passes, likelier_here, weight):
    def gradient(ratio):
        trainer = algorithm_for(load(tiny), trainer="grpo", passes=passes, max_grad_norm=1e9)
        episodes = [episode_of(trainer.policy, [7 + n, 9], n) for n in (0, 1)]
        for turn in (episode.turns[0] for episode in episodes):
            turn.logprobs = (torch.tensor(turn.logprobs) - torch.tensor(ratio).log()).tolist()
        return gradient_of(trainer, episodes, off_policy=True)

    torch.testing.assert_close(
        gradient(likelier_here), weight * gradient(1.0), atol=1e-5, rtol=1e-4
    )


def test_a_hiccup_is_retried_and_an_episode_that_keeps_failing_is_left_out(train, model):
    seeds = []

    def misbehave(route, body):
        if body.get("temperature") and not body.get("ignore_eos"):
            seeds.append(body["seed"])
            if body["seed"] == seeds[0] or seeds.count(body["seed"]) == 1:
                raise Refusal(503, "overloaded")

    with stand_in(model) as server:
        server.before = misbehave
        [step] = train(server.url, steps=1)
    assert (step["failed_episodes"], step["ratio_gap"] < 1e-3) == (1, True)


def test_a_server_that_goes_down_stops_the_run_which_can_be_resumed(train, model):
    def fail_at_new_weights(route, body):
        if sum(seen == "/v1/load_lora_adapter" for seen, _ in server.requests) > 4:
            raise Refusal(500, "engine dead")

    with stand_in(model) as server:
        server.before = fail_at_new_weights
        with pytest.raises(EnvFailure, match=r"HTTP 500 .*engine dead"):
            train(server.url, checkpoint_seconds=0)
    with stand_in(model) as moved:
        assert [step["step"] for step in train(moved.url, resume=True)] == [1, 2, 3]


def test_a_wrong_setup_is_refused_and_leaves_the_folder_free(train, model):
    for settings, keys, message in [
        ({"processed_logprobs": False}, {"temperature": 0.9}, "--logprobs-mode"),
        ({"lora": False}, {}, "--enable-lora"),
        ({"ignored": "lora"}, {}, "ignores all or part of the LoRA"),
        ({"ignored": "mlp"}, {}, "ignores all or part of the LoRA"),
        ({}, {"trainer": "trl-grpo"}, "trl-grpo cannot be combined with vllm_url"),
    ]:
        with stand_in(model, **settings) as server, pytest.raises(UsageError, match=message):
            train(server.url, **keys)
    with stand_in(model) as server:
        assert len(train(server.url, steps=None, token_budget=1)) == 1  # though it sampled ahead


def test_the_start_check_changes_no_weight_and_no_random_stream(model, tmp_path):
    policy = load(model, lora_rank=4)
    with stand_in(model) as server, closing(vllm.VLLM(server.url)) as client:
        server.add_adapter = torch.random.fork_rng(devices=[])(server.add_adapter)
        weights, stream = weights_of(policy), torch.get_rng_state()
        ServerCheck(client, ServedWeights(client, tmp_path), policy).run(temperature=1)
    assert [route for route, _ in server.requests].count("/v1/load_lora_adapter") == 2
    assert torch.equal(weights_of(policy), weights) and torch.equal(torch.get_rng_state(), stream)


def test_a_server_with_another_model_is_refused(train, tmp_path):
    other = save_model(tmp_path / "other", hidden_size=128, head_dim=32, initializer_range=0.3)
    with stand_in(other) as server, pytest.raises(UsageError, match="from the trainer's"):
        train(server.url)


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://[", "ftp://127.0.0.1"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(UsageError, match="vllm_url"):
        vllm.VLLM(url)


def test_no_secret_reaches_an_error_or_the_folder(train, model, tmp_path, monkeypatch):
    with pytest.raises(EnvFailure, match="ConnectError") as failure:
        train(f"http://me:secret@127.0.0.1:{free_port()}")
    assert "secret" not in str(failure.value)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with stand_in(model) as server:
        train(server.url, steps=1)
        assert server.authorization == "Bearer secret"
        train(server.url.replace("//", "//me:secret@"), steps=2, resume=True)
    assert "secret" not in (tmp_path / "run" / "config.yaml").read_text().replace(str(tmp_path), "")


def test_the_servers_context_limit_truncates_episodes(train, model, tmp_path):
    with stand_in(model, max_model_len=120) as server:
        train(server.url, steps=1, tasks_per_step=1, max_turn_tokens=200)
    episodes = log_of(tmp_path / "run", "episodes.jsonl", "train")
    assert "context_tokens" in {episode["ending"] for episode in episodes}


def test_a_cache_that_was_not_reset_is_an_error(model, monkeypatch):
    monkeypatch.setattr(vllm, "_SECONDS_BETWEEN_RESETS", 0)
    with stand_in(model) as server, closing(vllm.VLLM(server.url)) as client:
        answers = iter([False, True, *[False] * 5])
        routes = {"/collective_rpc": lambda **_: None}
        routes["/reset_prefix_cache"] = lambda **_: {"success": next(answers)}
        server.routes = lambda: routes
        client.load_weights(model)
        with pytest.raises(EnvFailure, match="did not drop the prefixes"):
            client.load_weights(model)


def test_a_server_that_mtrl_starts_wants_its_key_on_every_route(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "the-key")
    app = Starlette(routes=[Route("/{any}", lambda _: Response(), methods=["POST"])])
    app.add_middleware(OnEveryRoute)
    asked = [("/sleep", "wrong"), ("/sleep", "the-key"), ("/health", "wrong")]
    with TestClient(app) as client:
        replies = [
            client.post(route, headers={"Authorization": f"Bearer {k}"}) for route, k in asked
        ]
    assert [reply.status_code for reply in replies] == [401, 200, 200]
