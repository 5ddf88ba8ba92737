"""bf16 on a CPU, the sizes that a GPU gets, and running out of memory."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from chat_servers import SMOLLM2
from model_kinds import ON_THE_TREE
from peft import PeftModel
from safetensors.torch import load_file
from tiny_models import load, save_model
from training import algorithm_for, episode_of, gradient_of
from trees import branching_rows, draw, gradients, policy_of

from mtrl import UsageError
from mtrl.config.commands import EvalConfig, TrainConfig
from mtrl.envs.partners import partner
from mtrl.models import fast_layers
from mtrl.models.loading import suited_to_device
from mtrl.models.memory import pass_tokens
from mtrl.models.tree import attention, decoder, probe
from mtrl.models.tree.engine import TreeEngine
from mtrl.rows import Row


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 256, "head_dim": 64, "attention_bias": True}
    return str(save_model(tmp_path_factory.mktemp("wide"), **sizes))


def test_a_cpu_in_bf16_narrows_only_its_frozen_linear_layers(wide):
    policy, exact, rows = (
        *(policy_of(wide, precision=p) for p in ("bf16", "fp32")),
        branching_rows(),
    )
    for name, weights in policy.model.named_parameters():
        assert (weights.dtype == torch.bfloat16) == name.endswith("base_layer.weight")
    actual, expected = (gradients(p.model, p.outputs(rows, 1, 230), rows) for p in (policy, exact))
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.02

    with policy.sampler() as sampler:
        tokens, sampled = zip(*draw(sampler, [[5, 6, 7]], 6)[0], strict=True)
    [(_, scored, _)] = policy.outputs([Row([5, 6, 7, *tokens], list(range(3, 9)))], 1, 100)
    assert scored.tolist() == pytest.approx(sampled, abs=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wide_model_reads_a_prompt_of_several_passes(wide, precision, monkeypatch):
    monkeypatch.setattr(decoder, "_PASS_ON_A_CPU", 16)
    policy, prompt = policy_of(wide, precision=precision), list(range(5, 55))
    with policy.sampler() as sampler:
        [[(token, sampled)]] = draw(sampler, [prompt], 1)
    [(_, scored, _)] = policy.outputs([Row([*prompt, token], [50])], 1, 100)
    assert scored.item() == pytest.approx(sampled, abs=0.02 if precision == "bf16" else 1e-5)


def test_large_blocks_of_attention_give_the_same_gradient_through_products(wide, monkeypatch):
    policy, rows, results = policy_of(wide, precision="fp32"), branching_rows(), []
    for by_products in (False, True):
        monkeypatch.setattr(attention, "_takes_products", lambda *_, takes=by_products: takes)
        results.append(gradients(policy.model, policy.outputs(rows, 1, 230), rows))
    assert 0 < (results[0] - results[1]).norm() < 1e-5 * results[0].norm()
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


@torch.no_grad()
def test_a_lora_under_half_a_step_of_bf16_still_moves_the_training_pass(wide):
    layer = policy_of(wide, precision="bf16").model.model.layers[0].mlp.up_proj
    a, b = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
    x = torch.randn(2000, 512, generator=torch.Generator().manual_seed(0))
    b *= 2e-4 * layer.base_layer(x).std() / (2 * x @ a.T @ b.T).std()
    change, with_it = 2 * x @ a.T @ b.T, layer(x)
    b.zero_()
    assert ((with_it - layer(x)) * change).sum() / change.square().sum() == pytest.approx(1, 0.1)


def test_a_model_trained_in_bf16_on_a_cpu_is_exported_with_all_of_its_lora(wide, tmp_path):
    policy = policy_of(wide, precision="bf16")
    layer = policy.model.model.layers[0].mlp.up_proj
    expected = layer.weight + 2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    policy.export(policy.trainable, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    torch.testing.assert_close(saved, expected, atol=1e-7, rtol=0)


def test_a_cpu_takes_bf16_only_when_asked(wide):
    policies = [load(wide, 4, **keys) for keys in ({}, {"precision": "bf16"})]
    assert [policy.narrow for policy in policies] == [False, True]
    assert all(isinstance(policy.engine, TreeEngine) and not policy.bf16 for policy in policies)


def test_a_gpu_plays_more_episodes_at_once_unless_the_user_set_that(monkeypatch):
    assert suited_to_device(config := TrainConfig(device="cpu")) == config
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    configs = map(suited_to_device, (TrainConfig(), TrainConfig(parallel_episodes=64)))
    assert [config.parallel_episodes for config in configs] == [256, 64]
    assert suited_to_device(EvalConfig()) == EvalConfig(parallel_episodes=256)


@pytest.mark.parametrize(
    ("layers", "width", "lora_rank", "tokens"),
    [(24, 896, 4, 32768), (28, 3584, 4, 7168), (28, 3584, 0, 2048), (80, 8192, 0, 1024)],
)
def test_a_gpus_passes_are_as_long_as_the_model_allows(
    tiny, monkeypatch, layers, width, lora_rank, tokens
):
    card = SimpleNamespace(total_memory=85e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    policy = load(tiny, lora_rank)
    policy.model.config.update({"num_hidden_layers": layers, "hidden_size": width})
    assert pass_tokens(policy.model, torch.device("cuda"), bf16=True) == tokens
    assert policy.pass_tokens == 1152


def test_a_hybrids_passes_are_half_as_long_as_a_fused_models(tmp_path, monkeypatch):
    card = SimpleNamespace(total_memory=85e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    model = load(save_model(tmp_path, "lfm2", **ON_THE_TREE["lfm2"]), 4).model
    model.config.update({"layer_types": ["conv"] * 24, "num_hidden_layers": 24, "hidden_size": 896})
    assert pass_tokens(model, torch.device("cuda"), bf16=True) == 16384


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(tiny, caplog, name):
    def update(most):
        policy = policy_of(tiny)
        episodes = [episode_of(policy, [7 + n] * (9 + 6 * n), n % 2) for n in range(6)]
        passes = []

        def count(_, inputs):
            passes.append(inputs[0].numel())
            if passes[-1] > most and len(passes) > 1:  # some gradient is there already
                raise torch.OutOfMemoryError("CUDA out of memory")

        policy.model.get_input_embeddings().register_forward_pre_hook(count)
        return gradient_of(algorithm_for(policy, trainer=name, micro_batch_tokens=90), episodes)

    torch.testing.assert_close(update(45), update(1000), atol=1e-6, rtol=1e-4)
    assert "Memory ran out, so micro_batch_tokens is now 45." in caplog.text
    with pytest.raises(UsageError, match=r"episode of \d+ tokens.*gradient_checkpointing"):
        update(20)


def test_fused_layers_that_differ_from_the_models_own_give_way(tiny, monkeypatch, caplog):
    monkeypatch.setattr(fast_layers.FusedLayer, "_attend", lambda self, q, *_: q)
    rows = branching_rows(stem=20)
    tree, flat = policy_of(tiny), policy_of(tiny, prefix_tree=False)
    actual, expected = (gradients(p.model, p.outputs(rows, 1, 230), rows) for p in (tree, flat))
    assert isinstance(tree.engine, TreeEngine)
    assert "The fused layers are not used" in caplog.text
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("llama", {}), ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2})],
)
def test_a_published_lora_loads_in_peft(tmp_path, kind, sizes):
    folder, ids = save_model(tmp_path / "base", kind, **sizes), torch.tensor([[5, 6, 7, 8]])
    policy = policy_of(folder)
    policy.publish(policy.trainable, tmp_path / "lora")
    loaded = PeftModel.from_pretrained(load(folder).model, tmp_path / "lora")
    torch.testing.assert_close(loaded(ids).logits, policy.model(ids).logits, atol=1e-5, rtol=0)


def test_a_lora_on_bf16_weights_is_exported_whole(wide, tmp_path, monkeypatch):
    """As on a GPU, the whole model is in bf16. The LoRA lies far below its last bit."""
    monkeypatch.setattr("mtrl.models.policy.narrows_weights", lambda *_: False)
    policy = policy_of(wide, precision="bf16")
    layer = policy.model.model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data *= 0.01
    base, learned = layer.weight.detach().clone(), layer.get_delta_weight("default").detach()
    assert base.dtype == torch.bfloat16
    policy.export(policy.trainable, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    assert (saved - base.float() - learned).norm() < 1e-3 * learned.norm()

    (tmp_path / "trained_on.json").write_text("{}")
    again = load(tmp_path, None, precision="bf16").model.model.layers[0].self_attn.q_proj.weight
    kept = ((again.float() - base.float()) * learned).sum() / learned.square().sum()
    assert (again.dtype, kept.item()) == (torch.bfloat16, pytest.approx(1, abs=0.15))


@pytest.mark.pretrained
def test_a_real_model_keeps_its_fused_layers_in_bf16(monkeypatch):
    monkeypatch.setattr("mtrl.models.policy.narrows_weights", lambda *_: False)
    model = load(SMOLLM2, None, precision="bf16").model
    layers = [own for own in model.modules() if isinstance(own, fast_layers.FusedLayer)]
    assert layers and all(layer.enabled for layer in layers)
    logits = torch.randn(4, 100)
    with pytest.raises(NotImplementedError):
        probe._compare(model, logits + 0.5 * torch.randn(4, 100), logits)


def test_partners_in_many_threads_share_one_model(tiny):
    with ThreadPoolExecutor(4) as threads:
        assert len(set(map(id, threads.map(partner, [tiny] * 4)))) == 1
