"""The chat templates that TRL ships, each on a byte-level tokenizer with its control tokens."""

import re
from functools import cache
from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mtrl.chat.renderers.choice import renderer_for
from mtrl.config.commands import ModelConfig

_FOLDER = files("trl") / "chat_templates"
_NOT_CAUSAL_TEXT = ("diffusion", "idefics", "llava", "smolvlm")
NAMES = sorted(
    path.name.removesuffix(".jinja")
    for path in _FOLDER.iterdir()
    if path.name.endswith(".jinja")
    and "training" not in path.name
    and not path.name.startswith(_NOT_CAUSAL_TEXT)
)
_WITHOUT_CALLS = re.compile(
    r"cohere2?|deepseek_r1_distill.*|deepseekv3_v3|gemma3?|lfm2|lfm2_v3|llama3|llama3_1_v2|mistral"
    r"|mistral_v[23]|olmo3_think.*|phi.*|qwen2|qwen2_5_vl|qwen2_base|smollm2"
)
IN_TAGS = [name for name in NAMES if _WITHOUT_CALLS.fullmatch(name)]
NATIVE = [name for name in NAMES if name not in IN_TAGS]
FAMILIES = [
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "glm4moe", "glm5", "gptoss"),
    *("inkling", "laguna_v4", "lfm2_2_5_v3", "llama3_1", "mistral_medium_3_5", "muse_spark"),
    *("nemotron_3_nano", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"),
]
"""One template of each."""
_CONTROL = re.compile(
    r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜|<(?:start|end)_of_turn>"
    r"|</?(?:think|tool_call|tool_response|assistant|arg_key|arg_value|function_calls)>"
)
_EOS = {"mistral": "</s>", "gemma": "<eos>", "deepseek": "<｜end▁of▁sentence｜>"}


def template_of(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_of(name, template=None):
    template = template or template_of(name)
    eos = next((own for start, own in _EOS.items() if name.startswith(start)), "<|endoftext|>")
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({eos, "<bos>", *_CONTROL.findall(template)}))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, bos_token="<bos>", chat_template=template
    )


@cache
def renderer_of(name, tool_format="auto", **kwargs):
    config = ModelConfig(tool_format=tool_format, chat_template_kwargs=kwargs)
    return renderer_for(tokenizer_of(name), None, config)
