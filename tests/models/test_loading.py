"""What a run may start from, and the settings of its LoRA and learning rate."""

import json
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from tiny_models import load, make_tokenizer, save_model
from training import log_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import mtrl
from mtrl import UsageError

IDS = torch.arange(3, 30)[None]
SHORT = {"eval_episodes": 1, "max_turn_tokens": 4, "tasks_per_step": 2, "group_size": 2}
STILL = {"warmup": 2, "steps": 0, "sft_learning_rate": 1e-9}
MOVING = {"warmup": 2, "steps": 1, "sft_learning_rate": 0.02, "trainer": "training:by_parity"}


@pytest.fixture(scope="module")
def train(coin, tiny):
    return partial(mtrl.train, coin, model=tiny, **SHORT)


@torch.no_grad()
def logits_of(model, kind=AutoModelForCausalLM):
    return (model if callable(model) else kind.from_pretrained(model)).eval()(IDS).logits


def is_close(first, second):
    return torch.allclose(first, second, atol=1e-4)


def adapter_at(folder, base, config):
    """As plain PEFT saves it: with no tokenizer."""
    torch.manual_seed(0)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    tuned.save_pretrained(folder)
    return logits_of(tuned)


def lora(**keys):
    usual = {"r": 4, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1}
    return LoraConfig(**usual | keys, init_lora_weights=False, task_type="CAUSAL_LM")


@pytest.mark.parametrize(
    ("config", "rank", "goes_on"),
    [
        (lora(), {}, True),
        (lora(use_rslora=True, target_modules="all-linear"), {"lora_rank": 16}, True),
        (lora(), {"lora_rank": 0}, False),
        (lora(use_dora=True), {}, False),
        (lora(rank_pattern={"q_proj": 2}), {}, False),
        (IA3Config(init_ia3_weights=False), {}, False),
    ],
)
def test_a_run_starts_from_a_peft_adapter(config, rank, goes_on, train, coin, tiny, tmp_path):
    tuned, run = adapter_at(tmp_path / "start", tiny, config), tmp_path / "run"
    assert not is_close(tuned, logits_of(tiny))
    train(model=tmp_path / "start", out=run, **rank, **STILL)
    assert is_close(logits_of(run / "model"), tuned)
    assert (run / "adapter").exists() == goes_on
    if goes_on:
        assert is_close(logits_of(run / "adapter", AutoPeftModelForCausalLM), tuned)
    scored = [tmp_path / "start", run / "checkpoints" / "warmup-000001", run / "model"]
    for number, model in enumerate(scored):
        mtrl.evaluate(coin, model=model, episodes=1, max_turn_tokens=4, out=tmp_path / str(number))
    first, *others = (log_of(tmp_path / n, "episodes.jsonl")[0]["turns"][0] for n in "012")
    assert all(own["logprobs"] == pytest.approx(first["logprobs"], abs=1e-4) for own in others)


def test_a_lora_made_by_peft_trains_on_with_a_ratio_of_one(train, tiny, tmp_path):
    tuned, run = adapter_at(tmp_path / "start", tiny, lora()), tmp_path / "run"
    train(model=tmp_path / "start", out=run, **MOVING | {"warmup": 0, "learning_rate": 0.01})
    assert log_of(run, "metrics.jsonl", "train")[0]["ratio_gap"] < 1e-4
    adapter = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), run / "adapter")
    assert is_close(logits_of(adapter), logits_of(run / "model"))
    assert not is_close(logits_of(adapter), tuned)


def test_an_adapter_of_another_model_is_refused(train, tiny, tmp_path):
    for name, sizes in [("wider", {"hidden_size": 64}), ("deeper", {"num_hidden_layers": 3})]:
        adapter_at(tmp_path / "a", save_model(tmp_path / name, **sizes), lora())
        path = tmp_path / "a" / "adapter_config.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": tiny})
        )
        with pytest.raises(UsageError, match=r"does not fit|size mismatch"):
            train(model=tmp_path / "a", out=tmp_path / "run", **STILL)


@pytest.fixture(scope="module", params=[0, 2])
def earlier(request, train, tmp_path_factory):
    """A run with that LoRA rank."""
    train(out=(out := tmp_path_factory.mktemp("earlier")), lora_rank=request.param, **MOVING)
    return out


@pytest.mark.parametrize("after", [{}, {"lora_rank": 0}, {"lora_rank": 4}])
def test_a_run_starts_from_any_checkpoint(earlier, after, train, tmp_path):
    train(model=earlier / "checkpoints/step-000001", out=tmp_path / "b", **after, **STILL)
    train(model=tmp_path / "b/checkpoints/warmup-000001", out=tmp_path / "c", **STILL)
    assert all(
        is_close(logits_of(earlier / "model"), logits_of(tmp_path / n / "model")) for n in "bc"
    )


def test_the_loras_settings_shape_it(train, tmp_path):
    train(
        out=tmp_path / "a",
        lora_rank=2,
        lora_alpha=7,
        lora_target_modules="q_proj,up_proj",
        **MOVING,
    )
    stored = json.loads((tmp_path / "a/adapter/adapter_config.json").read_text())
    assert (stored["r"], stored["lora_alpha"]) == (2, 7)
    assert sorted(stored["target_modules"]) == ["q_proj", "up_proj"]
    assert log_of(tmp_path / "a", "metrics.jsonl", "train")[0]["ratio_gap"] < 1e-4
    for targets, said in [("q_proj,kproj", "did you mean 'k_proj'"), ("lm_head", "cannot have")]:
        with pytest.raises(UsageError, match=said):
            train(out=tmp_path / "b", lora_target_modules=targets, **MOVING)


def test_dropout_acts_in_supervised_steps_alone_and_is_seeded(train, tmp_path):
    for name, dropout in [("a", 0), ("b", 0.5), ("c", 0.5)]:
        train(out=tmp_path / name, lora_dropout=dropout, **MOVING)
        assert log_of(tmp_path / name, "metrics.jsonl", "train")[0]["ratio_gap"] < 1e-4
    plain, dropped, again = (logits_of(tmp_path / name / "model") for name in "abc")
    assert torch.equal(dropped, again) and not is_close(dropped, plain)


@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        ("constant", [0.5, 1, 1, 1]),
        ("linear", [0.5, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 0.75, 0.25]),
    ],
)
def test_the_optimiser_follows_the_schedule(kind, factors, train, tmp_path, monkeypatch):
    rates, step = [], torch.optim.AdamW.step

    def recording(optimizer):
        rates.append(optimizer.param_groups[0]["lr"])
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", recording)
    keys = {"trainer": "sft", "warmup": 2, "steps": 4, "sft_learning_rate": 0.01}
    train(out=tmp_path, lr_scheduler_type=kind, lr_warmup_steps=1, **keys)
    assert rates == pytest.approx([0.01 * factor for factor in (1, *factors)])
    assert [m["learning_rate"] for m in log_of(tmp_path, "metrics.jsonl", "train")] == rates[1:]


def test_a_model_in_4_bits_takes_steps_and_exports_what_was_trained(train, coin, tmp_path):
    model = save_model(tmp_path / "m", hidden_size=64, head_dim=16, intermediate_size=128)
    train(model=model, out=tmp_path / "run", load_in_4bit=True, **MOVING)
    [step] = log_of(tmp_path / "run", "metrics.jsonl", "train")
    assert step["ratio_gap"] < 1e-3 and step["grad_norm"] > 0
    for name in ("model", "checkpoints/step-000001"):
        out = tmp_path / name[:5]
        mtrl.evaluate(coin, model=tmp_path / "run" / name, episodes=1, out=out)
        [ours], [theirs] = (
            log_of(out, "episodes.jsonl"),
            log_of(tmp_path / "run", "episodes.jsonl", "final"),
        )
        assert ours["turns"][0]["logprobs"] == pytest.approx(
            theirs["turns"][0]["logprobs"], abs=1e-3
        )
    assert "quantization" not in (tmp_path / "run/model/config.json").read_text()
    with pytest.raises(UsageError, match="cannot be combined with lora_rank 0"):
        train(out=tmp_path / "other", load_in_4bit=True, lora_rank=0)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        (
            "mistral3",
            {"model_type": "mistral"},
            {
                "model_type": "pixtral",
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "head_dim": 8,
            },
        ),
        (
            "qwen3_vl",
            {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []},
        ),
    ],
)
def test_the_text_model_in_a_multimodal_wrapper_trains(kind, text, vision, rank, train, tmp_path):
    tokenizer, folder = make_tokenizer(), tmp_path / "m"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(kind, text_config=sizes | text, vision_config=vision)
    torch.manual_seed(0)
    (start := AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")

    train(model=folder, out=tmp_path / "run", lora_rank=rank, **MOVING)
    assert log_of(tmp_path / "run", "metrics.jsonl", "train")[0]["ratio_gap"] < 1e-4
    assert (tmp_path / "run/model/preprocessor_config.json").is_file()
    end = AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model").state_dict()
    changed = [name for name, own in start.state_dict().items() if not own.equal(end[name])]
    assert changed and all("language_model" in n or "lm_head" in n for n in changed)


def test_a_model_takes_no_kernels_from_the_hub(tiny):
    assert not load(tiny).model.use_kernels
