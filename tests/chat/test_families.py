"""Every text template that TRL ships, in its own format where it has one."""

import json
import re
from functools import cache, partial

import gymnasium as gym
import pytest
from families import FAMILIES, IN_TAGS, NATIVE, renderer_of, template_of, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import ScriptedSampler, roll_out
from tiny_models import PLAIN, load, save_model
from training import learn, trainer_for

from mtrl import UsageError
from mtrl.chat.actions import CALL, answer_text, call_text, parse_action
from mtrl.chat.renderers.base import message_of
from mtrl.chat.renderers.choice import renderer_for
from mtrl.config.commands import ModelConfig
from mtrl.rollouts.demonstrations import demonstration
from mtrl.rollouts.limits import Limits
from mtrl.rows import row_of
from mtrl.types import Turn

ENV = partial(gym.make, "mtrl/search-qa", disable_env_checker=True)
THINKERS = [n for n in FAMILIES if not re.match("llama|olmo|qwen2|qwen3_coder|deepseekv3_v5", n)]


@cache
def expert(think=False, task=2):
    return demonstration(ENV(think=think).unwrapped, task)


def text_of(renderer, turns):
    return renderer.decode(row_of(turns).ids)


def as_a_server_takes(chat, name):
    """Without mtrl's help: with calls as the OpenAI API has them."""
    messages = json.loads(json.dumps(chat))
    for message in messages:
        for call in message.get("tool_calls", ()):
            if not name.startswith("deepseekv3"):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if message["role"] == "tool":
            message["name"] = "search"
    return messages


def without_empty_thoughts(text):
    """A template writes those for the turn in hand, and leaves them out of the history."""
    return re.sub(r"(<think>)?\s*</think>\s*|<\|channel>thought\n<channel\|>", "", text)


def play(renderer, turns, limits=None, **options):
    sampler = ScriptedSampler(turns)
    [episode] = roll_out(partial(ENV, **options), sampler, renderer, limits or Limits(900), [2])
    return episode


@pytest.mark.parametrize("name", NATIVE)
def test_a_written_episode_is_the_templates_own_text_and_reads_back(name):
    # The first of DeepSeek's templates loses its own markers from the second call on.
    renderer, chat = renderer_of(name), expert(task=0 if name == "deepseekv3" else 2)
    assert renderer.tool_format == "native"
    turns = renderer.turns(chat, chat.tools)
    ours = text_of(renderer, turns)
    theirs = tokenizer_of(name).apply_chat_template(
        as_a_server_takes(chat, name), list(chat.tools), tokenize=False
    )
    if name.startswith("deepseekv3"):  # its template shows no tools, so the system prompt does
        ours = re.sub(r"\n\nYou may call these tools:.*?(?=<｜User｜>)", "", ours, flags=re.S)
    if name.startswith("glm"):  # the model ends a turn with the next header
        theirs += "<|user|>"
    ours, theirs = (re.sub(r"(?<=>)\s+", "", without_empty_thoughts(t)) for t in (ours, theirs))
    assert ours.strip() == theirs.strip()

    prompt = renderer.decode(turns[0].prompt_ids)
    assert chat.tools[0]["function"]["description"] in prompt
    assert "<answer>" in prompt and '"arguments": {"query": "..."}' not in prompt
    said = [parse_action(m) for m in chat if m["role"] == "assistant"]
    for turn, action in zip(turns, said, strict=True):
        read = parse_action(renderer.parse(turn, chat.tools))
        assert [(c.name, c.arguments) for c in read.calls] == [
            (c.name, c.arguments) for c in action.calls
        ]
        assert (read.answer, read.tidy) == (action.answer, True)
        assert [token in renderer.end_ids for token in turn.ids].index(True) == len(turn.ids) - 1


@pytest.mark.parametrize("name", NATIVE)
def test_a_rollout_of_written_turns_has_their_tokens_and_the_experts_rewards(name):
    renderer, chat = renderer_of(name), expert(think=True)
    turns = renderer.turns(chat, chat.tools)
    episode = play(renderer, [turn.ids for turn in turns], think=True)
    assert row_of(episode.turns).ids == row_of(turns).ids
    assert episode.success and not any(turn.invalid for turn in episode.turns)
    assert min(value for turn in episode.turns for value in turn.rewards.values()) >= 0
    assert CALL not in episode.messages[0]["content"] and episode.tools == chat.tools


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "glm4moe", "gptoss"])
def test_a_random_model_trains_with_a_ratio_of_one_however_its_turns_end(name, tmp_path):
    """With its end token, after an opened thought, with the next header, or with one of several."""
    folder = save_model(tmp_path, tokenizer=tokenizer_of(name), max_position_embeddings=8192)
    policy = load(folder, lora_rank=2)
    keys = {"tasks_per_step": 1, "group_size": 2, "max_turn_tokens": 1}
    trainer = trainer_for(policy, "mtrl/search-qa", {}, **keys)
    chat = expert()
    turns = policy.renderer.turns(chat, chat.tools)
    with policy.sampler() as sampler:  # its own log-probs of the expert's tokens
        episode = play(policy.renderer, [turn.ids for turn in turns])
        forced(sampler, episode)
    [at_once] = policy.renderer.turns([*chat[:2], chat[-1]], chat.tools)
    other = play(policy.renderer, [at_once.ids])
    with policy.sampler() as sampler:
        forced(sampler, other)
    other.outcome = {}
    figures = learn(trainer.states[0].algorithm, [episode, other])
    assert figures["ratio_gap"] < 1e-4 and figures["grad_norm"] > 0


def forced(sampler, episode):
    """Give the episode the log-probs that the sampler has for its tokens."""
    from mtrl.models.engine import Context

    context = Context([], None)
    for turn in episode.turns:
        context.ids += turn.prompt_ids
        logits, [rows] = sampler.decoder.next_logits([context], [turn.ids[:-1]])
        turn.logprobs = logits[rows].log_softmax(-1)[range(len(rows)), turn.ids].tolist()
        context.ids += turn.ids


@pytest.mark.parametrize("name", IN_TAGS)
def test_a_template_without_calls_takes_tags_and_refuses_native(name):
    renderer, chat = renderer_of(name), expert()
    assert renderer.tool_format == "tags"
    turns = renderer.turns(chat, chat.tools)
    assert play(renderer, [turn.ids for turn in turns]).success
    with pytest.raises(UsageError, match="writes no tool calls"):
        renderer_of(name, "native")


@pytest.mark.parametrize("name", FAMILIES)
def test_results_and_arguments_never_become_control_tokens(name):
    renderer, controls = renderer_of(name), tokenizer_of(name).get_added_vocab()

    def control_ids(text):
        function = {"name": text, "arguments": {"query": text}}
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        chat = [
            message_of("user", "Go."),
            call,
            message_of("tool", text),
            message_of("user", "On."),
        ]
        ids = renderer.prompt(chat) + renderer.bridge([0], chat[1:])
        return [token for token in ids if token in controls.values()]

    assert control_ids("".join(controls)) == control_ids("plain")


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=8)
@given(data=st.data())
def test_whatever_a_model_writes_is_a_turn_and_never_a_crash(name, data):
    renderer, chat = renderer_of(name), expert()
    whole = renderer.turns(chat, chat.tools)[0].ids[:-1]
    anything = st.sampled_from(sorted(set(range(len(tokenizer_of(name)))) - renderer.end_ids))
    cut, junk = data.draw(st.integers(0, len(whole))), data.draw(st.lists(anything, max_size=4))
    end = data.draw(st.sampled_from(sorted(renderer.end_ids)))
    turn = [*whole[:cut], *junk, *whole[cut + data.draw(st.integers(0, 9)) :], end]
    episode = play(renderer, [turn] * 2, max_turns=2)
    assert episode.turns and not episode.failure
    assert renderer.prompt(episode.messages, chat.tools)  # as a context policy would show it


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_or_written_in_tags_does_not_run(name):
    renderer, chat = renderer_of(name), expert()
    turn = renderer.turns(chat, chat.tools)[0]
    for length in range(1, len(turn.ids)):
        assert not parse_action(
            renderer.parse(Turn(turn.prompt_ids, turn.ids[:length]), chat.tools)
        ).calls
    if not re.fullmatch("qwen2_5|qwen3", name):
        closing = renderer.thought.closing * renderer.opens_thinking(turn.prompt_ids)
        ids = renderer.encode(closing + call_text("search", {"query": "a"})) + turn.ids[-1:]
        episode = play(renderer, [ids], max_turns=1)
        assert episode.turns[0].invalid and CALL not in episode.messages[-1]["content"]


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_that_quotes_an_answer_ends_nothing(name):
    renderer, chat = renderer_of(name), expert()
    thought = f"Perhaps {answer_text('Keban')}."
    said = {
        "role": "assistant",
        "content": f"<think>{thought}</think>" + call_text("search", {"query": "a"}),
    }
    [turn] = renderer.turns([chat[1], said], chat.tools)
    assert renderer.thinks and thought in renderer.decode(turn.ids)
    message = renderer.parse(turn, chat.tools)
    assert message["reasoning_content"] == thought and parse_action(message).calls
    unfinished = turn.ids[
        : len(renderer.encode(renderer.decode(turn.ids).partition(thought)[0] + thought))
    ]
    assert parse_action(renderer.parse(Turn(turn.prompt_ids, unfinished))).answer is None


@pytest.mark.parametrize(
    ("name", "closing"),
    [
        ("qwen3", "\n</think>\n\n"),
        ("qwen3_5_think", "\n</think>\n\n"),
        ("gptoss", "<|end|><|start|>assistant"),
        ("gemma4", "\n<channel|>"),
        ("mistral_medium_3_5", "[/THINK]"),
    ],
)
def test_a_budget_closes_a_thought_with_the_familys_own_marker(name, closing):
    renderer, chat = renderer_of(name), expert()
    said = message_of("assistant", f"<think>{'x' * 40}</think>{answer_text('Keban')}")
    [turn] = renderer.turns([chat[1], said], chat.tools)
    thinking, _, rest = renderer.decode(turn.ids).partition(closing)
    limits = Limits(200, turn_thinking=20)
    episode = play(renderer, [renderer.encode(thinking), renderer.encode(rest)], limits)
    [turn] = episode.turns
    assert [renderer.decode(ids) for _, ids in turn.forced] == [closing]
    assert turn.thinking_tokens == 20 and parse_action(turn.text).answer == "Keban"


def test_gpt_oss_is_read_as_it_writes_and_not_only_as_its_template_does():
    renderer = renderer_of("gptoss")
    text = (
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.search <|constrain|>json<|message|>{"query":"Keban"}<|call|>'
    )
    [call] = parse_action(renderer.parse(Turn([], renderer.encode(text)))).calls
    assert (call.name, call.arguments) == ("search", {"query": "Keban"})


@pytest.mark.parametrize("name", FAMILIES)
def test_several_calls_and_awkward_arguments_read_back(name):
    renderer, tools = renderer_of(name), expert().tools
    queries = ["1984", "    indented\n  twice", 'it\'s "so", f(x=1)', "中文 é"]
    said = message_of("assistant", "".join(call_text("search", {"query": q}) for q in queries))
    chat = [message_of("user", "Go."), said, *[message_of("tool", "None.")] * len(queries)]
    read = (parse_action(renderer.parse(turn, tools)) for turn in renderer.turns(chat, tools))
    assert [call.arguments["query"] for action in read for call in action.calls] == queries


def test_a_thought_is_assumed_only_where_the_template_opens_one():
    renderer, chat = renderer_of("deepseek_r1_distill"), expert()
    first, *_, last = renderer.turns(chat)
    assert renderer.decode(first.ids).startswith("</think>")
    assert renderer.decode(last.ids).startswith("<answer>")
    assert parse_action(renderer.parse(last)).tidy


def test_template_kwargs_reach_every_prompt_and_a_misspelled_one_is_named(caplog):
    renderer, chat = renderer_of("qwen3", enable_thinking=False), expert()
    assert not renderer.thinks
    for turn in renderer.turns(chat, chat.tools):
        assert renderer.decode(turn.prompt_ids).endswith("<think>\n\n</think>\n\n")
        assert "think>" not in renderer.decode(turn.ids)
    renderer_of("qwen3", enable_thinkng=False)
    assert "enable_thinkng has no effect" in caplog.text


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (template_of("qwen2_5").replace("tool_call>", "invocation>"), "cannot read back"),
        (
            template_of("qwen2_5").replace("'\\n<tool_response>\\n'", "loop.index | string"),
            "differs",
        ),
        (
            PLAIN.replace("{{ m.content }}", "{{ m.content if m.role != 'assistant' }}"),
            "leaves out",
        ),
        (PLAIN.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}"), "differs"),
    ],
    ids=["unknown calls", "numbered results", "no replies", "numbered turns"],
)
def test_a_template_that_would_mistrain_is_refused(template, problem):
    with pytest.raises(UsageError, match=f"round trip.*{problem}.*--tool-format tags"):
        renderer_for(tokenizer_of("qwen", template), None, ModelConfig())


@pytest.mark.parametrize("name", [*IN_TAGS, "qwen3", "qwen3_5_think", "llama3_1"])
@pytest.mark.parametrize("with_lesson", [True, False])
def test_the_exported_template_gives_the_tokens_of_training_in_tags(name, with_lesson):
    renderer, chat = renderer_of(name, "tags"), expert(think=True)
    env = ENV(think=True)
    env.reset(options={"task": 2})
    chat = type(chat)(
        [*env.step("<think>Hm.</think>")[0], *chat[2:]], chat.tools
    )  # with an error, too
    sent = renderer.shown(list(chat), chat.tools) if with_lesson else list(chat)
    tokenizer = tokenizer_of(name)
    tokenizer.chat_template = renderer.serving_template()
    turns = renderer.turns(chat, chat.tools)
    served = tokenizer.apply_chat_template(
        sent[:-1], list(chat.tools), tokenize=False, add_generation_prompt=True
    )
    assert served + renderer.decode(turns[-1].ids) == text_of(renderer, turns)
    again = renderer_for(tokenizer, None, ModelConfig(tool_format="tags"))
    assert again.turns(chat, chat.tools) == turns
    assert again.serving_template() == renderer.serving_template()


@pytest.mark.parametrize("name", ["deepseekv3", "qwen3", "gptoss"])
def test_an_exported_template_in_a_models_own_format_keeps_its_kwargs_and_tools(name):
    renderer, chat = renderer_of(name, enable_thinking=False, reasoning_effort="low"), expert()
    tokenizer = tokenizer_of(name, renderer.serving_template())
    served = tokenizer.apply_chat_template(chat[:2], list(chat.tools), add_generation_prompt=True)
    assert served["input_ids"] == renderer.prompt(chat[:2], chat.tools)


def as_a_server_reads(name, tokenizer, prompt_ids, ids, tools):
    template = renderer_of(name).response_template
    message = tokenizer.parse_response(ids, template, prefix=prompt_ids, tools=list(tools))
    return parse_action(message | {"reasoning_content": None, "thinking": None})


@pytest.mark.parametrize("name", FAMILIES)
def test_the_exported_response_template_reads_the_newest_turn_and_nothing_else(name):
    renderer, chat, tokenizer = renderer_of(name), expert(name in THINKERS), tokenizer_of(name)
    said, context = (parse_action(m) for m in chat if m["role"] == "assistant"), []
    for turn, action in zip(renderer.turns(chat, chat.tools), said, strict=True):
        context += turn.prompt_ids
        read = as_a_server_reads(name, tokenizer, context, turn.ids, chat.tools)
        assert [(c.name, c.arguments) for c in read.calls] == [
            (c.name, c.arguments) for c in action.calls
        ]
        prose = read.preamble if read.calls else read.text
        assert prose.strip() == ("" if action.calls else answer_text(action.answer))
        context += turn.ids


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (
            '{"name": "f", "arguments": {"a": [1, -2.5e3, null, {"b": "\\"}"}]}}',
            {"a": [1, -2500, None, {"b": '"}'}]},
        ),
        ('{"arguments": {}, "name": "f"}', {}),
        ('{"name": "f", "arguments": "{\\n  \\"a\\": 1\\n}"}', {"a": 1}),
        ('{"name": "f", "arguments": "{\\n  \\"a\\": 1\\n}"', None),
        ('{"name": "f", "arguments": {"a": 1,}}', None),
        ('{"arguments": {}}', None),
        ("[1]", None),
    ],
)
def test_a_server_reads_a_hermes_call_or_leaves_it_as_text_and_never_raises(body, arguments):
    tokenizer = tokenizer_of("qwen2_5")
    ids = tokenizer.encode(f"<tool_call>\n{body}\n</tool_call><|im_end|>")
    read = as_a_server_reads("qwen2_5", tokenizer, tokenizer.encode("Hi."), ids, ())
    assert [call.arguments for call in read.calls] == [arguments] * (arguments is not None)
    assert read.calls or "<tool_call>" in read.text


def test_a_borrowed_response_template_gets_the_models_own_start_and_end():
    template = template_of("qwen2_5").replace("<|im_start|>", "<|start_of_role|>")
    tokenizer = tokenizer_of("granite", template.replace("<|im_end|>", "<|end_of_text|>"))
    response_template = renderer_for(tokenizer, None, ModelConfig()).response_template
    chat = [message_of("user", "Name a colour.")]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    read = tokenizer.parse_response("Ochre.<|end_of_text|>", response_template, prefix=prompt)
    assert read == message_of("assistant", "Ochre.")
