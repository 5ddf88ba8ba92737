"""What a run ships: a model that servers play as mtrl did, its adapter, and its card."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_servers import llama_cpp, transformers_serve
from families import tokenizer_of
from peft import AutoPeftModelForCausalLM
from tiny_models import save_model
from training import log_of
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import mtrl
from mtrl.rows import row_of
from mtrl.types import Turn

IDS = torch.arange(3, 30)[None]
SHORT = {"eval_episodes": 2, "max_turn_tokens": 4, "tasks_per_step": 1, "group_size": 2}


def logits_of(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder).eval()(IDS).logits.detach()


@pytest.fixture(scope="module")
def run(coin, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    keys = {"warmup": 2, "steps": 3, "sft_learning_rate": 0.02, "checkpoint_seconds": 0}
    mtrl.train(coin, trainer="sft", model=tiny, out=out, lora_rank=2, **keys, **SHORT)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("server", [llama_cpp, transformers_serve])
def test_a_real_server_plays_the_local_episodes_from_the_exported_files(
    server, coin, warmed, tmp_path
):
    def episodes(name, **keys):
        mtrl.evaluate(coin, episodes=4, max_turn_tokens=32, out=tmp_path / name, **keys)
        return log_of(tmp_path / name, "episodes.jsonl")

    model = str(shutil.copytree(f"{warmed}/model", tmp_path / "model"))
    with server(model, tmp_path) as url:
        served = episodes("served", model=model, base_url=url)
    assert len(served) == 4
    for ours, theirs in zip(episodes("local", model=warmed), served, strict=True):
        [[own_call], [native]] = (e["messages"][2]["tool_calls"] for e in (ours, theirs))
        assert native["function"] == own_call["function"]
        assert native["id"] != own_call["id"]  # the server parsed it
        assert [t["text"] for t in theirs["turns"]] == [t["text"] for t in ours["turns"]]


def test_the_exported_template_gives_a_stored_episodes_tokens(warmed):
    tokenizer = AutoTokenizer.from_pretrained(f"{warmed}/model")
    episode = log_of(warmed, "episodes.jsonl", "final")[0]
    ids = row_of([Turn(turn["prompt_ids"], turn["ids"]) for turn in episode["turns"]]).ids
    served = tokenizer.apply_chat_template(episode["messages"], episode["tools"])["input_ids"]
    assert len(episode["turns"]) > 1 and served[: len(ids)] == ids


def test_the_adapter_loads_in_peft_and_is_the_model(run, tiny):
    merged = logits_of(run / "model")
    assert torch.allclose(logits_of(run / "adapter", AutoPeftModelForCausalLM), merged, atol=1e-4)
    assert not torch.allclose(logits_of(tiny), merged, atol=1e-2)


@pytest.mark.parametrize("own", [None, 7, [7], [7, 9]])
def test_the_model_keeps_its_generation_settings_and_stops_at_every_end(own, coin, tmp_path):
    tokenizer, settings = tokenizer_of("qwen2_5"), {"do_sample": True, "top_p": 0.8}
    model = save_model(
        tmp_path / "m", tokenizer=tokenizer, generation=settings | {"eos_token_id": own}
    )
    mtrl.train(coin, model=model, out=tmp_path / "run", warmup=0, steps=0, **SHORT)
    exported = GenerationConfig.from_pretrained(tmp_path / "run" / "model")
    ends = {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert set(np.ravel(exported.eos_token_id)) == ends | set(np.ravel(own or []))
    assert (exported.do_sample, exported.top_p) == (True, 0.8)


def test_the_card_says_how_to_use_the_model(run):
    card, episode = (run / "model" / "README.md").read_text(), log_of(run, "episodes.jsonl")[0]
    assert episode["messages"][0]["content"] in card and '"name": "pick"' in card
    assert 'transformers serve "$PWD"\n' in card and "| At the end | 0.0% | 2 |" in card
    assert "--tool-call-parser hermes" in card and str(run.parent) not in card


@pytest.mark.parametrize(("family", "is_hermes"), [("qwen2_5", True), ("llama3_1", False)])
def test_the_card_names_a_parser_only_if_it_knows_one(family, is_hermes, coin, tmp_path):
    model = save_model(tmp_path / "m", tokenizer=tokenizer_of(family))
    mtrl.train(coin, model=model, out=tmp_path / "run", warmup=0, steps=0, **SHORT)
    card = (tmp_path / "run" / "model" / "README.md").read_text()
    assert ("vllm serve" in card, "PARSER" in card, str(tmp_path) in card) == (
        is_hermes,
        False,
        False,
    )


def test_any_checkpoint_is_exported(run, mtrl_):
    for name in ("last", "3", "2", "warmup", "best"):
        status, out, _ = mtrl_(f"export {run} --checkpoint {name} --out {name} --json")
        assert status == 0 and json.loads(out)["adapter"] == f"{name}/adapter"
    for name in ("last", "3"):
        assert torch.allclose(logits_of(name), logits_of(run / "model"), atol=1e-5)
    assert torch.allclose(
        logits_of("2/adapter", AutoPeftModelForCausalLM), logits_of("2"), atol=1e-4
    )
    assert len({logits_of(name).sum().item() for name in ("3", "2", "warmup")}) == 3
    assert "after step 2" in Path("2/README.md").read_text()
    for flags, said in [
        ("1 --out new", "only 0, 2, 3, best"),
        ("2 --out 2", "not an empty folder"),
    ]:
        status, _, error = mtrl_(f"export {run} --checkpoint {flags}")
        assert status == 2 and said in error


def test_a_thinking_model_gets_room_no_warm_up_and_word_of_cut_turns(coin, tmp_path, caplog):
    model = save_model(tmp_path / "m", tokenizer=tokenizer_of("qwen3"), max_position_embeddings=800)
    keys = {"model": model, "steps": 0, "eval_episodes": 1, "options": {"max_turns": 1}}
    mtrl.train(coin, out=tmp_path / "a", **keys)
    stored = (tmp_path / "a" / "config.yaml").read_text()
    assert all(line in stored for line in ("warmup: 0", "turn_tokens: 2048", "format: native"))
    mtrl.train(coin, out=tmp_path / "a", resume=True, tool_format="auto")

    caplog.clear()
    mtrl.train(coin, out=tmp_path / "b", warmup=1, max_turn_tokens=3, **keys)
    assert "teach this model to skip its thinking" in caplog.text
    assert "1 of 1 turns were cut off" in caplog.text

    quiet = {"chat_template_kwargs": {"enable_thinking": False}, "max_turn_tokens": 2}
    mtrl.train(coin, out=tmp_path / "c", sft_batch_size=40, **quiet, **keys)
    assert len(log_of(tmp_path / "c", "metrics.jsonl", "warmup")) == 1
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "c" / "model")
    episode = log_of(tmp_path / "c", "episodes.jsonl", "warmup")[0]
    served = tokenizer.apply_chat_template(
        episode["messages"][:2], episode["tools"], add_generation_prompt=True
    )
    assert served["input_ids"] == episode["turns"][0]["prompt_ids"]
    assert tokenizer.response_template["fields"]["tool_calls"]


def test_a_config_of_510e928_and_its_model_keep_to_tags(coin, tmp_path, mtrl_):
    model = save_model(tmp_path / "m", tokenizer=tokenizer_of("qwen2_5"))
    keys = {"version": 1, "model": str(model), "warmup": 0, "steps": 0, **SHORT}
    keys |= {"env": coin, "corpus": None, "models": {}, "prefix_tree": True}
    Path("old.yaml").write_text(json.dumps(keys | {"max_observation_tokens": 512}))
    assert mtrl_(f"train {coin} --config old.yaml --out run")[0] == 0
    shutil.copytree("run/model", "moved")
    for name, tool_format in [(model, "native"), ("run", "tags"), ("moved", "tags")]:
        rendered = json.loads(mtrl_(f"render {coin} --model {name} --json")[1])
        assert rendered["tool_format"] == tool_format
        assert ("<tools>" in rendered["turns"][0]["prompt"]) == (tool_format == "native")


def test_render_marks_the_trained_tokens_and_needs_no_weights(coin, tmp_path, mtrl_):
    tokenizer_of("qwen3_5_think").save_pretrained(tmp_path / "m")
    line = f"render {coin} --model m --chat-template-kwargs.enable_thinking false"
    call, answer = json.loads(mtrl_(f"{line} --json")[1])["turns"]
    assert call["prompt"].endswith("<think>\n\n</think>\n\n") and "<tools>" in call["prompt"]
    assert call["sampled"].startswith("<tool_call>\n<function=pick>")
    assert call["message"]["tool_calls"][0]["function"]["name"] == "pick"
    assert answer["sampled"] == answer["message"]["content"] + "<|im_end|>"
    assert f"⟦{call['sampled']}⟧{answer['prompt']}⟦{answer['sampled']}⟧" in mtrl_(line)[1]
