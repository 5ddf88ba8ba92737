"""A run's held-out scores: when they are due, and where they are recorded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mtrl.progress import Progress
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.checkpoints import RunState
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import EPISODES, RunFolder
from mtrl.trainers.arena import Request
from mtrl.trainers.base import Trainer
from mtrl.trainers.batch_metrics import judge_usage, leading
from mtrl.trainers.evaluation import Scores, held_out_tasks, scores_of
from mtrl.trainers.seeds import Stream
from mtrl.types import Episode

Record = dict[str, Any]


class Scoring:
    def __init__(self, run: RunFolder, state: RunState, trainer: Trainer, held_out: Rollouts):
        self._run, self._state, self._held_out = run, state, held_out
        self._config, self._trainer = trainer.config, trainer

    def adopt(self, stage: str, score: Scores, solved: list[bool | None]) -> None:
        """Take a score that was measured elsewhere, on the same weights."""
        self._state.scores.setdefault(stage, score)
        self._state.solved.setdefault(stage, solved)

    def score(self, stage: str, same_weights_as: str | None, progress: Progress) -> None:
        state = self._state
        if same_weights_as:
            self.adopt(stage, state.scores[same_weights_as], state.solved[same_weights_as])
            return
        episodes = self._play(progress, f"score {stage}")
        self._run.append(EPISODES, (episode_record(e, stage, None) for e in episodes))
        solved = [None if episode.failure else episode.success for episode in leading(episodes)]
        self.adopt(stage, scores_of(episodes), solved)

    def score_midway_if_due(self, log: Callable[[Record], None]) -> None:
        state, every = self._state, self._config.eval_every_tokens
        if every and state.tokens // every > state.scored_at // every:
            log(_record(state.steps, state.tokens, scores_of(self._play(Progress(), "score"))))
            state.scored_at = state.tokens

    def record(self, stage: str) -> Record:
        """The score after the warm-up, or the final one, in the form of a midway scoring."""
        state = self._state
        at = (state.steps, state.tokens) if stage == "final" else (0, 0)
        return _record(*at, state.scores[stage])

    def _play(self, progress: Progress, title: str) -> list[Episode]:
        config, state = self._config, self._state
        tasks = held_out_tasks(self._held_out, config.eval_episodes)
        name = f"score-{state.warmup_steps}-{state.steps}-{title.replace(' ', '_')}"
        request = Request(self._held_out, tasks, 1, [config.seed, Stream.EVALUATION], 0, name=name)
        bar = progress.bar(title, len(tasks), at_once=config.parallel_episodes)
        with state.timing("scoring"), bar as advance:
            episodes = self._trainer.arena.play(replace(request, on_finished=advance))
        self._state.judging += judge_usage(episodes)
        return episodes


def _record(step: int, tokens: int, score: Scores) -> Record:
    return {"phase": "held_out", "step": step, "total_tokens": tokens, **score}
