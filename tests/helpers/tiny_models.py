"""Small random models, with a tokenizer trained on the spot and a choice of chat templates."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mtrl.config.commands import ModelConfig
from mtrl.models.policy import Policy

_HEADER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_EACH = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"

# Prints any role, and adds a system prompt of its own: it knows no tool role.
PLAIN = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}" + _EACH + "{% endfor %}" + _HEADER
)
# Has a tool role, drops earlier thinking, and gives the last turn an empty thought.
REWRITING = (
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|im_start|>assistant\n"
    "{% if loop.last %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% elif m.role == 'tool' %}<|im_start|>user\n<result>{{ m.content }}</result><|im_end|>\n"
    "{% elif m.role in ['user', 'system'] %}" + _EACH + "{% endif %}"
    "{% endfor %}" + _HEADER
)
# Knows only user and assistant, and insists that they alternate.
STRICT = (
    "{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + _EACH + "{% endfor %}" + _HEADER
)
OPENS_THINKING = PLAIN + "{% if add_generation_prompt %}<think>{% endif %}"
TEMPLATES = {"plain": PLAIN, "rewriting": REWRITING, "strict": STRICT, "thinking": OPENS_THINKING}

_TEXT = """Answer the question. Search the encyclopedia. When you know, reply hello he llo
<tool_call>{"name": "search", "arguments": {"query": "..."}}</tool_call> <answer>heads</answer>
<tool_call>{"name": "pick", "arguments": {"side": "tails"}}</tool_call> <tool_response>
</tool_response> system user assistant Toss Who Where is the of A town person company
hello
he
llo"""
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}


def make_tokenizer(template=PLAIN, eos="<|im_end|>"):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([_TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=eos, pad_token=eos, chat_template=template
    )


def save_model(folder, kind="llama", template=PLAIN, generation=None, tokenizer=None, **settings):
    tokenizer = tokenizer or make_tokenizer(template)
    ids = dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    sizes = {k: v for k, v in (_SIZES | settings).items() if v is not None}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), bos_token_id=0, **ids, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(model, lora_rank=0, **keys):
    return Policy(ModelConfig(**{"model": str(model), "device": "cpu", **keys}), lora_rank)
