"""A tokenizer in which an environment's boilerplate is short, and a name always reads the same.

A common word is a token, and so is common text that always stands together. Rare words, such as
names and numbers, are spelled in pieces that hold no space or quote: copying one is then a matter
of repeating its tokens.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

WORD = re.compile(r"\w+")
_UNIT = re.compile(r"\w+|\W")
_COMMON_SHARE = 0.05
_END = "<|end|>"
_CONTROLS = [_END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_TEMPLATE = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

_Run = tuple[str, ...]


def rare_words(chats: Sequence[Sequence[str]]) -> set[str]:
    """The words that few chats hold. A chat is the texts of its messages."""
    holders = Counter(word for chat in chats for word in set(WORD.findall("\n".join(chat))))
    return {word for word, count in holders.items() if count < _COMMON_SHARE * len(chats)}


def make_tokenizer(chats: Sequence[Sequence[str]], pieces: int) -> Any:
    """`pieces` is the number of tokens, beyond single bytes, for spelling rare words."""
    rare = rare_words(chats)
    runs = Counter(
        tuple(units)
        for chat in chats
        for text in chat
        for is_rare, units in groupby(_UNIT.findall(text), rare.__contains__)
        if not is_rare
    )
    phrases = _phrases(runs, least_count=_COMMON_SHARE * len(chats))
    spelled = (_BYTES.pre_tokenize_str(text)[0][0] for text in phrases | _pieces(rare, pieces))
    vocabulary = [*_CONTROLS, *sorted({*spelled, *_BYTES.alphabet()})]
    # With equal scores, a unigram model finds the spelling with the fewest tokens.
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in vocabulary]))
    tokenizer.pre_tokenizer, tokenizer.decoder = _BYTES, decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROLS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )


def _phrases(runs: Counter[_Run], least_count: float) -> set[str]:
    """Join each unit to the neighbour that it always has: first the next, then the one before."""
    for side in (0, 1):
        while joins := _inseparable(runs, side, least_count):
            runs = Counter({_joined(run, joins): count for run, count in runs.items()})
    return {unit for run in runs for unit in run}


def _inseparable(runs: Counter[_Run], side: int, least_count: float) -> set[tuple[str, str]]:
    units, pairs = Counter[str](), Counter[tuple[str, str]]()
    for run, count in runs.items():
        for unit in run:
            units[unit] += count
        for pair in pairwise(run):
            pairs[pair] += count
    return {pair for pair, count in pairs.items() if least_count <= count == units[pair[side]]}


def _joined(run: _Run, joins: set[tuple[str, str]]) -> _Run:
    joined, last = [run[0]], run[0]
    for unit in run[1:]:
        if (last, unit) in joins:
            joined[-1] += unit
        else:
            joined.append(unit)
        last = unit
    return tuple(joined)


def _pieces(words: Iterable[str], count: int) -> set[str]:
    words = sorted(words)
    letters = set("".join(words))
    bpe = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=len(letters) + count, show_progress=False)
    bpe.train_from_iterator(words, trainer)
    return set(bpe.get_vocab()) - letters
