"""A random model obeys an agent's schemas, and is trained under the masks that it sampled with."""

import json
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import jsonschema
import openai
import pytest
import torch
from agent_runs import ROWS, client_of, user
from families import template_of, tokenizer_of
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from pydantic import BaseModel
from sglang_server import SGLangStandIn
from stand_ins import listening
from tiny_models import load, save_model
from training import algorithm_for, log_of
from trees import gradients
from vllm_server import VLLMStandIn

import mtrl
from mtrl.envs.tool_env import ToolEnv
from mtrl.models.local_sampler import LocalSampler
from mtrl.rows import rows_of
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import RunFolder

SIDE = {"enum": ["heads", "tails"]}
THROW = {
    "type": "object",
    "properties": {"side": SIDE, "note": {"type": "string", "maxLength": 3}},
    "required": ["side", "note"],
    "additionalProperties": False,
}
REPORT = {
    "type": "object",
    "properties": {"throws": {"type": "array", "items": THROW, "minItems": 1, "maxItems": 2}},
    "required": ["throws"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": THROW}} for n in ("a", "b")]
FORMAT = {"type": "json_schema", "json_schema": {"name": "r", "schema": REPORT, "strict": True}}
KEYS = {"data": ROWS, "steps": 2, "tasks_per_step": 2, "group_size": 4, "eval_episodes": 1}
KEYS |= {"max_turn_tokens": 200, "temperature": 0.8}


def agent(task, session):
    """It raises unless both replies are as it asked."""
    create, chat = client_of(session).chat.completions.create, [user(task.question)]
    asked = {"model": session.model, "messages": chat, "tools": TOOLS}
    said = create(**asked, tool_choice={"type": "function", "function": {"name": "b"}})
    [call] = said.choices[0].message.tool_calls
    assert call.function.name == "b"
    jsonschema.validate(throw := json.loads(call.function.arguments), THROW)
    chat += [said.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    said = create(**asked, tool_choice="none", response_format=FORMAT)
    jsonschema.validate(report := json.loads(said.choices[0].message.content), REPORT)
    return float(throw["side"] == report["throws"][0]["side"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(
        save_model(
            tmp_path_factory.mktemp("qwen"),
            template=template_of("qwen2_5"),
            max_position_embeddings=4096,
        )
    )


def trained(out, model, **keys):
    """Its training episodes, all of which kept their schemas and were trained as sampled."""
    result = mtrl.train("mtrl/agent", options={"agent": agent}, model=model, out=out, **KEYS | keys)
    episodes = list(read_episodes(RunFolder(Path(out)), "train"))
    assert result["faults"] == {"failures": [], "errors": [], "tool_exceptions": []}
    assert {len(episode.turns) for episode in episodes} == {2}
    steps = log_of(out, "metrics.jsonl", "train")
    assert [step["ratio_gap"] < 1e-3 for step in steps] == [True] * len(steps)
    assert steps[0]["trained_tokens"]
    return episodes


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return (out := tmp_path_factory.mktemp("run") / "out"), trained(out, model)


@pytest.mark.parametrize("keys", [{"tool_format": "tags"}, {"prefix_tree": False, "lora_rank": 0}])
def test_every_episode_obeys_and_the_ratio_is_one(tmp_path, model, keys):
    trained(tmp_path, model, steps=1, **keys)


@pytest.mark.parametrize("name", ["vllm_url", "sglang_url"])
def test_a_server_is_given_the_grammar(tmp_path, model, name, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin")
    vllm = VLLMStandIn(model, max_model_len=4096)
    sglang = SGLangStandIn(model, "admin", context=4096)
    with listening(vllm if name == "vllm_url" else sglang) as running:
        trained(tmp_path, model, steps=1, tasks_per_step=1, max_staleness=0, **{name: running.url})


def test_the_card_says_to_serve_the_model_under_a_grammar(run, warmed):
    assert "Serve it under a grammar" in (run[0] / "model" / "README.md").read_text()
    assert "grammar" not in Path(warmed, "model", "README.md").read_text()


@pytest.mark.parametrize(("kind", "lora_rank"), [("llama", 0), ("llama", 4), ("gemma2", 4)])
def test_the_gradient_is_that_of_a_plain_masked_softmax(run, tmp_path, kind, lora_rank):
    model = save_model(tmp_path, kind, template_of("qwen2_5"), max_position_embeddings=4096)
    policy, episodes = load(model, lora_rank), run[1][:6]
    rows = rows_of(episodes, every_turn=True)
    vocabulary = from_tokenizer(policy.tokenizer, policy.model.config.vocab_size)

    def plainly(row, episode):
        allowed = []
        for turn in episode.turns:
            matcher = LLMatcher(vocabulary, turn.grammar)
            for token in turn.ids:
                allowed.append(list(matcher.compute_logit_bias()))
                assert matcher.consume_token(token)
        ids, positions = torch.tensor(row.ids), torch.tensor(row.positions)
        logits = policy.model(ids[None]).logits[0, positions - 1] / 0.8
        logits = logits.masked_fill(torch.tensor(allowed)[:, : logits.shape[1]] == 0, -torch.inf)
        return [row], logits.log_softmax(1).gather(1, ids[positions, None])[:, 0], 0

    wanted = gradients(policy.model, map(plainly, rows, episodes), rows)
    found = gradients(policy.model, policy.outputs(rows, 0.8, 600), rows)
    assert (found - wanted).norm() < 1e-5 * wanted.norm()


def test_forced_tokens_do_not_hide_how_far_a_step_went(run, model):
    policy = load(model, 4)
    episodes = run[1][:1]
    algorithm = algorithm_for(policy, temperature=0.8)
    choices = sum(logprob != 0 for turn in episodes[0].turns for logprob in turn.logprobs)
    moved = deepcopy(episodes)
    for turn in moved[0].turns:
        turn.logprobs = [logprob and logprob - 0.2 for logprob in turn.logprobs]
    assert choices < episodes[0].sampled_tokens / 2
    without_rounding = torch.ones(1), 1
    assert algorithm._gauge([moved], False)(without_rounding) == pytest.approx(0.2**2 / 2, rel=0.01)


def test_forced_tokens_take_no_decoding_step(model, monkeypatch):
    passes, draw = [], LocalSampler.draw
    monkeypatch.setattr(LocalSampler, "draw", lambda *given: passes.append(1) or draw(*given))
    form = FORMAT | {"json_schema": {"schema": {"enum": ["a very long word", "b very long word"]}}}

    def asks(task, session):
        create = client_of(session).chat.completions.create
        said = create(model=session.model, messages=[user("?")], response_format=form)
        return float(said.choices[0].message.content.endswith(' very long word"'))

    scores = mtrl.evaluate(
        "mtrl/agent", options={"agent": asks}, data=ROWS, model=model, episodes=1
    )
    assert (scores["success"], len(passes)) == (1, 1)


@pytest.mark.parametrize("strict", [True, False])
def test_with_strict_tools_every_call_of_an_environment_fits_its_tool(tmp_path, strict):
    def call(side: Literal["heads", "tails"]) -> str:
        """Call a side."""
        return side

    # Left to itself, a random model would seldom begin a call.
    def eager(sampler, logits, *others):
        return pick(sampler, logits.index_fill(1, opening, 20), *others)

    pick, tokenizer = LocalSampler._pick, tokenizer_of("qwen2_5")
    model = save_model(tmp_path / "model", tokenizer=tokenizer, max_position_embeddings=4096)
    opening = torch.tensor(tokenizer.encode("<tool_call>", add_special_tokens=False))
    keys = {"options": {"tools": [call], "strict_tools": strict, "max_turns": 1}, "episodes": 4}
    keys |= {"data": [row | {"answer": "x"} for row in ROWS], "split": "all", "temperature": 1}
    with patch.object(LocalSampler, "_pick", eager):
        mtrl.evaluate(
            ToolEnv,
            model=model,
            out=tmp_path / "out",
            max_turn_tokens=500 if strict else 20,
            **keys,
        )
    turns = [e["turns"][0] for e in log_of(tmp_path / "out", "episodes.jsonl")]
    assert [bool(turn["tool_calls"]) and not turn["malformed"] for turn in turns] == [strict] * 4


def test_a_schema_that_cannot_be_compiled_gets_400_and_the_model_is_not_blamed(model):
    form, errors = FORMAT | {"json_schema": {"schema": {"type": "numeral"}}}, []

    def asks(task, session):
        create = partial(client_of(session).chat.completions.create, model=session.model)
        create(messages=[user("?")], max_tokens=2)
        try:
            return create(messages=[user("!")], response_format=form) and 1
        except openai.BadRequestError as error:
            errors.append(str(error))
            raise

    with pytest.raises(mtrl.EnvFailure, match=r"cannot be compiled.*numeral"):
        mtrl.evaluate("mtrl/agent", options={"agent": asks}, data=ROWS, model=model, episodes=1)
    assert "response_format: its schema cannot be compiled" in errors[0]


@pytest.mark.parametrize("is_native", [False, True], ids=["as a tool", "as a response format"])
def test_an_agent_on_pydantic_ai_gets_its_typed_result_and_trains(tmp_path, model, is_native):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    class Throw(BaseModel):
        side: Literal["heads", "tails"]
        is_sure: bool

    async def typed(task, session):
        provider = OpenAIProvider(base_url=session.base_url, api_key=session.api_key)
        policy = OpenAIChatModel(session.model, provider=provider)
        caller = Agent(policy, output_type=NativeOutput(Throw) if is_native else Throw, retries=0)
        return float((await caller.run(task.question)).output.side == "heads")

    keys = KEYS | {"steps": 1, "max_turn_tokens": 600, "model": model, "out": tmp_path}
    mtrl.train("mtrl/agent", options={"agent": typed}, **keys)
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert (step["failed_episodes"], step["crash_rate"]) == (0, 0)
    assert step["ratio_gap"] < 1e-3 and step["grad_norm"] > 0


def test_trl_refuses_what_it_would_train_without_the_masks(tmp_path, model):
    with pytest.raises(mtrl.UsageError, match="sampled under a grammar"):
        trained(tmp_path, model, trainer="trl-grpo")
