"""tiny's one-off warm-up, which stands in for pretraining.

RL on a few thousand episodes can draw out a skill, but cannot build one. So tiny first learns to
copy, then to follow the expert, and is then briefly taught to copy any name in sight. Like a
pretrained model, it ends up able to read the task, and not in the habit of solving it.
"""

import hashlib
import json
import logging
import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

from mtrl.chat.actions import message_text
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.errors import UsageError, warn_once
from mtrl.files.atomic import atomic_folder
from mtrl.files.cache import cache_folder
from mtrl.models.loading import as_os_error
from mtrl.models.tiny.tokenizer import WORD, make_tokenizer, rare_words
from mtrl.rollouts.demonstrations import Demos
from mtrl.rows import Row, row_of
from mtrl.types import Message

MAX_POSITIONS = 4096
_HEAD_WIDTH = 16
_LOOK_BACK = (1, 2)
_SHARPNESS = 6.0
_DRILLS, _DRILL_LENGTH, _MAX_DRILL_STEPS, _DRILLED_LOSS = 32, 32, 400, 0.15
_CHATS_PER_STEP, _STEPS_PER_CHECK, _CHECKED_SHARE = 16, 50, 0.1
_MAX_STEPS, _MAX_TOKENS = 1200, 3_000_000
_SHORT_CHAT = 256  # tokens; past this, attention makes each token cost more
_COOLING_SHARE = 0.6
_AIMLESS_STEPS, _AIMLESS_RATE = 60, 0.1
_RAMP_STEPS = 20
ENOUGH_IMITATION = 0.5
_ENOUGH_OF_EXCERPTS = 0.95  # an episode takes many of them, and must get each one right
_INNER_RATE, _OUTER_RATE = 0.01, 3e-3
_log = logging.getLogger("mtrl")
_RECIPE = 1  # a run's checkpoints fit only the tokenizer and sizes that this recipe gives
_CHATS, _CHATS_IN_KEY = 1000, 64


@dataclass(frozen=True)
class Size:
    """The least that works in benchmarks/tiny_sizes.py: copying a name takes two layers, and
    choosing which name takes this width."""

    width: int = 48
    layers: int = 2
    pieces: int = 128
    """Tokens, beyond single bytes, for spelling rare words."""


def make_network(size: Size, tokenizer: Any) -> Any:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=size.width,
        intermediate_size=2 * size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // _HEAD_WIDTH,
        attention_bias=True,
        tie_word_embeddings=True,
        initializer_range=0.05,
        max_position_embeddings=MAX_POSITIONS,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    first, last = (model.model.layers[number].self_attn for number in (0, -1))
    with torch.no_grad():
        for head, distance in enumerate(_LOOK_BACK[: config.num_attention_heads]):
            _look_back(first, head, distance, model.model.rotary_emb.inv_freq)
        last.o_proj.weight.copy_(last.v_proj.weight.T)  # its heads pass on what they attend to
    return model


def _look_back(attention: Any, head: int, distance: int, frequencies: torch.Tensor) -> None:
    """A constant query and key, which the rotary positions align at exactly that distance."""
    rows = slice(head * _HEAD_WIDTH, (head + 1) * _HEAD_WIDTH)
    for projection, offset in ((attention.q_proj, 0), (attention.k_proj, distance)):
        angles = offset * frequencies
        projection.weight[rows] = 0
        projection.bias[rows] = _SHARPNESS * torch.cat([angles.cos(), angles.sin()])


@dataclass(frozen=True)
class Skill:
    """Measured on chats that the model has not trained on."""

    copying: float
    """How often it goes on with the right token inside a rare word."""
    imitation: float
    """The mean probability that it gives to all of the expert's turns in a chat."""


@dataclass(frozen=True)
class _Batch:
    ids: Tensor
    trained: Tensor

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "_Batch":
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
        trained = torch.zeros_like(ids, dtype=torch.bool)
        for mask, row in zip(trained, rows, strict=True):
            mask[row.positions] = True
        return cls(ids, trained)


class Pretraining:
    """Draws from torch's global generator."""

    def __init__(self, chats: Sequence[list[Message]], size: Size):
        texts = [[message_text(message) for message in chat] for chat in chats]
        self.tokenizer = make_tokenizer(texts, size.pieces)
        self.model = make_network(size, self.tokenizer)
        rows = self.rows_of(chats)
        if not rows:
            raise UsageError(f"no demonstration fits tiny's context of {MAX_POSITIONS} tokens")
        # Long chats get smaller batches and fewer steps, so that no data makes this take long.
        longest = max(len(row.ids) for row in rows)
        cost_factor = max(1.0, longest / _SHORT_CHAT)
        self._batch_size = max(1, int(_CHATS_PER_STEP / cost_factor))
        self._steps = min(_MAX_STEPS, int(_MAX_TOKENS / (self._batch_size * longest * cost_factor)))
        checked = max(1, int(_CHECKED_SHARE * len(rows) / cost_factor))
        self._checked, self._rows = rows[:checked], rows[checked:] or rows
        if len(rows) <= _CHATS_PER_STEP:  # none can be spared, and it can only learn them by heart
            self._checked = self._rows = rows
            self._batch_size = min(self._batch_size, len(rows))
        self._chats, self._rare = chats, rare_words(texts)
        excerpts = any(message.get("weight") == 0 for chat in chats for message in chat)
        self._enough = _ENOUGH_OF_EXCERPTS if excerpts else ENOUGH_IMITATION
        spellings = (self.tokenizer.encode(word) for word in self._rare)
        self._spelling = torch.tensor(sorted({token for ids in spellings for token in ids})).long()

        inner = [p for p in self.model.model.layers.parameters() if p.ndim == 2]
        outer = [p for p in self.model.parameters() if all(p is not other for other in inner)]
        self._optimizers = {
            torch.optim.Muon(inner, momentum=0.9, weight_decay=0.02): _INNER_RATE,
            torch.optim.AdamW(outer, betas=(0.9, 0.98), weight_decay=0.0, fused=True): _OUTER_RATE,
        }

    def learn_the_task(self) -> Skill:
        """Drills, and then demonstrations until the skill is enough or the steps are spent."""
        for step in range(1, _MAX_DRILL_STEPS + 1 if len(self._spelling) else 0):
            if self._learn(self._drills(), min(1, step / _RAMP_STEPS)) < _DRILLED_LOSS:
                break
        for step in range(1, self._steps + 1):
            self._learn(self._scrambled(self._rows), rate=1)
            if step % _STEPS_PER_CHECK == 0 and self.skill(self._checked).imitation >= self._enough:
                break
        cooling = round(_COOLING_SHARE * step)
        for left in range(cooling, 0, -1):
            self._learn(self._scrambled(self._rows), rate=left / cooling)
        return self.skill(self._checked)

    def lose_the_habit(self) -> None:
        rng = random.Random(0)
        rows = self.rows_of([self._aimless(chat, rng) for chat in self._chats]) or self._rows
        for _ in range(_AIMLESS_STEPS):
            self._learn(self._scrambled(rows), _AIMLESS_RATE)

    def rows_of(self, chats: Sequence[list[Message]]) -> list[Row]:
        encoder = TagRenderer(self.tokenizer, None, MAX_POSITIONS)
        rows = (row_of(encoder.turns(chat)) for chat in chats)
        return [row for row in rows if 0 < len(row.ids) <= MAX_POSITIONS]

    @torch.no_grad()
    def skill(self, rows: Sequence[Row]) -> Skill:
        copied, chances = [], []
        for start in range(0, len(rows), self._batch_size):
            batch = _Batch.of(rows[start : start + self._batch_size])
            logits, targets, trained = self._predict(batch)
            inside_a_word = torch.isin(batch.ids[:, :-1], self._spelling)[trained]
            copied.append((logits.argmax(-1) == targets)[inside_a_word])
            surprise = cross_entropy(logits, targets, reduction="none")
            chances += [
                (-of_chat.sum()).exp().item() for of_chat in surprise.split(trained.sum(1).tolist())
            ]
        copying = torch.cat(copied).float().mean().nan_to_num(1.0).item()
        return Skill(copying, sum(chances) / len(chances))

    def _drills(self) -> _Batch:
        """Random tokens that repeat, each row with a period of its own."""
        tokens = self._spelling[torch.randint(len(self._spelling), (_DRILLS, _DRILL_LENGTH))]
        periods = torch.randint(3, _DRILL_LENGTH // 2 + 1, (_DRILLS, 1))
        positions = torch.arange(_DRILL_LENGTH)
        return _Batch(tokens.gather(1, positions % periods), positions > periods)

    def _scrambled(self, rows: Sequence[Row]) -> _Batch:
        """Each row swaps the spelling tokens about, so no name can be learned by heart."""
        batch = _Batch.of([rows[pick] for pick in torch.randint(len(rows), (self._batch_size,))])
        swaps = torch.arange(len(self.tokenizer)).repeat(self._batch_size, 1)
        shuffles = torch.rand(self._batch_size, len(self._spelling)).argsort(1)
        swaps[:, self._spelling] = self._spelling[shuffles]
        return _Batch(swaps.gather(1, batch.ids), batch.trained)

    def _aimless(self, chat: list[Message], rng: random.Random) -> list[Message]:
        """Where the expert copies a rare word from the message before, copy any of them."""

        def any_in_sight(word: re.Match[str]) -> str:
            return rng.choice(in_sight) if word[0] in in_sight else word[0]

        changed, in_sight = [], list[str]()
        for message in chat:
            text = message_text(message)
            if message["role"] == "assistant":
                text = WORD.sub(any_in_sight, text)
            in_sight = sorted(self._rare.intersection(WORD.findall(text)))
            changed.append(
                {"role": message["role"], "content": text, "weight": message.get("weight")}
            )
        return changed

    def _predict(self, batch: _Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The trained tokens' logits, those tokens, and the mask of the positions before them."""
        trained = batch.trained[:, 1:]
        hidden = self.model.model(batch.ids[:, :-1], use_cache=False).last_hidden_state
        return self.model.lm_head(hidden[trained]), batch.ids[:, 1:][trained], trained

    def _learn(self, batch: _Batch, rate: float) -> float:
        logits, targets, _ = self._predict(batch)
        loss: Any = cross_entropy(logits, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer, full_rate in self._optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * full_rate
            optimizer.step()
        self.model.zero_grad()
        return float(loss.item())


def tiny_folder(demos: Demos, seed: int = 0) -> Path:
    """A model's folder, named after the demonstrations that it is made from."""
    try:
        count = _CHATS if any(part.repeats_differ for part in demos.parts) else demos.distinct
        opening = demos.take(0, min(_CHATS_IN_KEY, count))
    except UsageError as error:
        raise UsageError(
            f"tiny is made from demonstrations, with or without a warm-up: {error}"
        ) from None
    key = json.dumps([_RECIPE, asdict(Size()), count, opening, *[seed] * bool(seed)])
    folder = cache_folder() / "tiny" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError as error:
            raise UsageError(
                f"cannot keep tiny in {folder.parent}: {error}; set MTRL_CACHE"
            ) from None
        with lock:
            if not folder.is_dir():
                _make(demos, min(_CHATS, count), folder, seed)
    return folder


def _make(demos: Demos, count: int, folder: Path, seed: int) -> None:
    _log.info("Making tiny for this environment. That happens once, and takes a minute or so.")
    started, threads = perf_counter(), torch.get_num_threads()
    torch.set_num_threads(1)  # rounding follows the thread count, and more would gain little
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            pretraining = Pretraining(demos.take(0, count), Size())
            skill = pretraining.learn_the_task()
            pretraining.lose_the_habit()
    finally:
        torch.set_num_threads(threads)
    with atomic_folder(folder) as draft, as_os_error():
        pretraining.model.save_pretrained(draft)
        pretraining.tokenizer.save_pretrained(draft)
    _log.info("Made tiny in %.0f s.", perf_counter() - started)
    if skill.imitation < ENOUGH_IMITATION:
        warn_once(
            f"Warning: at its best, tiny repeated only {skill.imitation:.0%} of the expert's "
            "episodes. This task may need a pretrained model."
        )
