"""DAgger (arXiv 1011.0686): imitate the expert in the states that the policy itself reaches."""

from statistics import fmean

from mtrl.config.trainers import RolloutSettings
from mtrl.rows import Row
from mtrl.trainers.algorithms.base import Metrics, OnPolicy
from mtrl.trainers.credit.groups import scored_groups
from mtrl.trainers.losses import supervised_loss
from mtrl.types import Episode, context_ids


class DAgger(OnPolicy):
    """Each step trains on its own batch. Rewards play no part."""

    Settings = RolloutSettings
    asks_the_expert = bootstraps = True

    def update(self, episodes: list[Episode], off_policy: bool = False) -> Metrics:
        minibatches = [self._rows(part) for part in self._minibatches(scored_groups(episodes))]
        updates = [
            self.learner.update(
                rows,
                supervised_loss,
                sum(len(row.positions) for row in rows),
                self.learning_rate,
            )
            for rows in minibatches * self.config.passes
            if rows
        ]
        if not updates:
            return {"trained_tokens": 0}
        labelled = [turn for e in episodes for turn in e.turns if turn.expert_ids and not e.failure]
        return {
            "expert_agreement": fmean(turn.ids == turn.expert_ids for turn in labelled),
            **self._summary(updates),
        }

    def _rows(self, episodes: list[Episode]) -> list[Row]:
        """The expert's turn in place of each sampled one. The prefix tree shares their contexts."""
        rows, limit = [], self._limits.context
        for episode in episodes:
            for k, turn in enumerate(episode.turns):
                if turn.expert_ids and not turn.copied:
                    context = context_ids(episode.turns[:k], turn)
                    ids = context + turn.expert_ids
                    if not limit or len(ids) <= limit:
                        rows.append(Row(ids, list(range(len(context), len(ids)))))
        return rows
