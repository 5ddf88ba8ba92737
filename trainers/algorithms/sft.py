"""Supervised fine-tuning: the warm-up, the `sft` trainer, and imitation beside RL."""

from statistics import fmean

from mtrl.errors import UsageError
from mtrl.rollouts.demonstrations import Demos
from mtrl.rows import Row, row_of
from mtrl.trainers.algorithms.base import Algorithm, Metrics
from mtrl.trainers.learner import Update
from mtrl.trainers.losses import supervised_loss
from mtrl.types import Conversation, Turn, contexts_of, turns_within


class SFT(Algorithm):
    learning_rate_key = "sft_learning_rate"

    def imitate(self, demos: Demos, start: int, count: int) -> tuple[Metrics, int]:
        """One update. With its metrics come the tokens that it was trained on."""
        rows = self._rows(demos.take(start, count))
        if not (rows or any(self._rows(demos.take(n, 1)) for n in range(demos.distinct))):
            raise UsageError(
                f"no demonstration has a turn within {self._limits.context} tokens; "
                "raise max_context_tokens"
            )
        tokens = sum(len(row.positions) for row in rows)
        with self.policy.dropping_out(seed=hash((self.config.seed, start))):
            update = self._update(rows, tokens) if rows else Update()
        return {
            "loss": update.loss if rows else None,
            "grad_norm": update.grad_norm,
            "skipped_updates": int(update.skipped),
            "demonstrations": start + count,
            "dropped_chats": count - len(rows),
            "trained_tokens": update.computed_tokens,
        }, tokens

    def imitate_turns(self, demonstrations: list[list[Turn]], share: float, step: int) -> Metrics:
        """Beside RL, at that `share` of the rate. A batch that is not full takes a shorter step."""
        if not (lessons := [rows for rows in map(self._rows_of_turns, demonstrations) if rows]):
            return {}
        size, losses, total = self.config.sft_batch_size, [], 0
        with self.policy.dropping_out(seed=hash((self.config.seed, step, -1))):
            for start in range(0, len(lessons), size):
                batch = lessons[start : start + size]
                rows = [row for lesson in batch for row in lesson]
                tokens = sum(len(row.positions) for row in rows)
                rate = self.learning_rate * share * len(batch) / size
                losses.append(self.learner.update(rows, supervised_loss, tokens, rate).loss)
                total += tokens
        return {
            "imitated_demos": len(lessons),
            "imitated_tokens": total,
            "imitation_loss": fmean(losses),
        }

    def _update(self, rows: list[Row], tokens: int) -> Update:
        return self.learner.update(rows, supervised_loss, tokens, self.learning_rate)

    def _rows(self, chats: list[Conversation]) -> list[Row]:
        """Each chat's turns that fit the context whole. A chat with none is dropped."""
        written = (self.policy.renderer.turns(chat, chat.tools) for chat in chats)
        return [row for turns in written for row in self._rows_of_turns(turns)]

    def _rows_of_turns(self, turns: list[Turn]) -> list[Row]:
        """Unlike a sampled turn, an expert's does not stop where the context ends."""
        fitting = (turns_within(context, self._limits.context) for context in contexts_of(turns))
        return [row for row in map(row_of, filter(None, fitting)) if row.positions]
