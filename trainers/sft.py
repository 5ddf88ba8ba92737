"""Supervised fine-tuning: the warm-up, and the `sft` trainer that carries it on."""

from math import ceil

from mtrl.errors import UsageError
from mtrl.trainers.arena import token_limits
from mtrl.trainers.base import StepResult, Trainer
from mtrl.trainers.learner import Update
from mtrl.trainers.rows import row_of
from mtrl.types import Row


class SFT(Trainer):
    continues_warmup = True
    rate_key = "sft_learning_rate"

    @property
    def steps(self) -> int | None:
        config = self.config
        if config.steps is None and config.token_budget is None and config.demos is not None:
            return ceil((self.demos.distinct - self._warmup_chats) / self.config.sft_batch_size)
        return super().steps

    def step(self, number: int) -> StepResult:
        size = self.config.sft_batch_size
        return self._imitate(self._warmup_chats + number * size, size)

    @property
    def _warmup_chats(self) -> int:
        return min(self.config.warmup, self.demos.distinct)

    def _imitate(self, start: int, count: int) -> StepResult:
        rows = self._rows(start, count)
        if not rows:
            self._check_that_some_chat_fits()
        tokens = sum(len(row.positions) for row in rows)
        update = self._update(rows, tokens) if rows else Update()
        return StepResult(
            {
                "loss": update.loss if rows else None,
                "grad_norm": update.grad_norm,
                "skipped_updates": int(update.skipped),
                "demonstrations": start + count,
                "dropped_chats": count - len(rows),
                "trained_tokens": update.computed_tokens,
            },
            tokens,
        )

    def _update(self, rows: list[Row], tokens: int) -> Update:
        rate = self.config.rate(self.rate_key)
        return self.learner.update(rows, lambda _, logprobs: -logprobs, tokens, rate)

    def _rows(self, start: int, count: int) -> list[Row]:
        """Each chat's turns that fit the context whole. A chat with none is dropped."""
        limit = token_limits(self.config, self.policy).context
        rows = []
        for chat in self.demos.take(start, count):
            turns = self.policy.chat.turns(chat)
            while turns and limit and sum(len(t.prompt_ids) + len(t.ids) for t in turns) > limit:
                turns.pop()
            if turns:
                rows.append(row_of(turns))
        return rows

    def _check_that_some_chat_fits(self) -> None:
        if not any(self._rows(index, 1) for index in range(self.demos.distinct)):
            limit = token_limits(self.config, self.policy).context
            raise UsageError(
                f"no demonstration has a turn within {limit} tokens; raise max_context_tokens"
            )


class Warmup(SFT):
    """One pass over the first `warmup` demonstrations."""

    @property
    def steps(self) -> int:
        return ceil(self._warmup_chats / self.config.sft_batch_size)

    def step(self, number: int) -> StepResult:
        start = number * self.config.sft_batch_size
        return self._imitate(start, min(self.config.sft_batch_size, self._warmup_chats - start))
