"""Judges that run in this process: a language model, an NLI classifier, or a cross-encoder."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import transformers
from torch import Tensor

from mtrl.errors import EnvFailure, SetupError
from mtrl.files.cache import fingerprint
from mtrl.models.loading import file_of, load_whole, loading, pick_device, uses_bf16
from mtrl.rewards.judges.backend import YES_OR_NO, Answer, BackendSettings, Budget, Prompt
from mtrl.types import Usage

_BATCH_TOKENS = 2048
_MAX_TOKENS = 8192
_Encoded = dict[str, list[int]]


def load_judge(settings: BackendSettings, budget: Budget) -> "_LocalJudge":
    source = str(Path(settings.model or "").expanduser())
    with loading(source):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    classifies = any(name.endswith("SequenceClassification") for name in config.architectures or ())
    return (_Classifier if classifies else _LanguageModel)(source, config, settings, budget)


class _LocalJudge:
    takes_pairs: bool

    def __init__(self, source: str, config: Any, settings: BackendSettings, budget: Budget):
        self._source, self._config, self._budget = source, config, budget
        self._device, self._lock = pick_device(settings.device), Lock()
        with loading(source):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        positions = getattr(config, "max_position_embeddings", _MAX_TOKENS)
        self._limit = min(positions, self._tokenizer.model_max_length, _MAX_TOKENS)
        if Path(source).is_dir():
            self.identity: str | None = fingerprint(source, lambda folder: sorted(folder.iterdir()))
        else:
            # The hub's cache keeps each commit in a folder of that name.
            self.identity = f"{source} {Path(file_of(source, 'config.json')).parent.name}"

    def answer(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, Answer]]:
        """In batches of like length. The same prompts always give the same batches."""
        encoded = {}
        for prompt in prompts:
            try:
                self._budget.take_a_call()
                with self._lock:
                    encoded[prompt] = self._encode(prompt)
            except EnvFailure as failure:
                yield prompt, Answer(None, str(failure))
        waiting = sorted(encoded, key=lambda prompt: -len(encoded[prompt]["input_ids"]))
        while waiting:
            size = max(1, _BATCH_TOKENS // len(encoded[waiting[0]]["input_ids"]))
            batch, waiting = waiting[:size], waiting[size:]
            with self._lock, torch.no_grad():
                padded = self._tokenizer.pad([encoded[p] for p in batch], return_tensors="pt")
                chances = self._chances(padded.to(self._device))
            for prompt, yes in zip(batch, chances.tolist(), strict=True):
                usage = self._budget.pay(len(encoded[prompt]["input_ids"]), 0) + Usage(calls=1)
                yield prompt, Answer(yes, "", usage) if yes == yes else Answer(None, "NaN", usage)

    def _load(self, kind: Any) -> Any:
        dtype = torch.bfloat16 if uses_bf16("auto", self._device) else torch.float32
        return load_whole(kind, self._source, dtype).to(self._device).eval()

    def _encode(self, prompt: Prompt) -> _Encoded:
        raise NotImplementedError

    def _chances(self, batch: Any) -> Tensor:
        raise NotImplementedError


class _Classifier(_LocalJudge):
    """One output is a cross-encoder's relevance. Of several, one must be labelled entailment."""

    takes_pairs = True

    @cached_property
    def _model(self) -> Any:
        return self._load(transformers.AutoModelForSequenceClassification)

    @cached_property
    def _entailment(self) -> int | None:
        labels = {name.lower(): int(number) for number, name in self._config.id2label.items()}
        if len(labels) > 1 and "entailment" not in labels:
            raise SetupError(f"{self._source} has the labels {list(labels)}, and no entailment")
        return labels.get("entailment")

    def _encode(self, prompt: Prompt) -> _Encoded:
        text, claim = prompt.pair or ("", "")
        pair = (claim, text) if self._entailment is None else (text, claim)
        options = {"truncation": True, "max_length": self._limit, "split_special_tokens": True}
        return dict(self._tokenizer(*pair, **options))

    def _chances(self, batch: Any) -> Tensor:
        logits: Tensor = self._model(**batch).logits.float()
        if self._entailment is None:
            return logits[:, 0].sigmoid()
        return logits.softmax(-1)[:, self._entailment]


class _LanguageModel(_LocalJudge):
    """The probability of yes against no, as the first token of its reply."""

    takes_pairs = False

    @cached_property
    def _model(self) -> Any:
        if self._config.is_encoder_decoder:
            return self._load(transformers.AutoModelForSeq2SeqLM)
        return self._load(transformers.AutoModelForCausalLM)

    @cached_property
    def _yes_and_no(self) -> tuple[list[int], list[int]]:
        def first_tokens(word: str) -> set[int]:
            spellings = (space + case for space in ("", " ") for case in (word, word.title()))
            return {self._tokenizer.encode(s, add_special_tokens=False)[0] for s in spellings}

        yes, no = first_tokens("yes"), first_tokens("no")
        return sorted(yes - no), sorted(no - yes)

    def _encode(self, prompt: Prompt) -> _Encoded:
        tokenizer, text = self._tokenizer, prompt.worded(YES_OR_NO)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right" if self._config.is_encoder_decoder else "left"
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            text = tokenizer.apply_chat_template(chat, **options)
        ids = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template, verbose=False)
        if len(ids) > self._limit:  # the question stands last
            del ids[self._limit // 2 : len(ids) - self._limit // 2]
        return {"input_ids": ids}

    def _chances(self, batch: Any) -> Tensor:
        if self._config.is_encoder_decoder:
            start = self._model.generation_config.decoder_start_token_id
            more: dict[str, Any] = {
                "decoder_input_ids": torch.full_like(batch["input_ids"][:, :1], start)
            }
        else:
            positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            more = {"position_ids": positions, "logits_to_keep": 1}
        logits: Tensor = self._model(**batch, **more, use_cache=False).logits[:, -1].float()
        yes, no = (logits[:, tokens].logsumexp(1) for tokens in self._yes_and_no)
        return (yes - no).sigmoid()
