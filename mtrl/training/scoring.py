"""A run's greedy scores: on held-out tasks before, between and after its steps, and on others."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtrl.errors import warn_once
from mtrl.evaluation.scores import Scores, held_out_in, judge_usage, leading, scores_of
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream
from mtrl.runs.episodes import episode_record
from mtrl.runs.faults import note_cut_off_turns
from mtrl.runs.folder import EPISODES
from mtrl.runs.inputs import changes_between
from mtrl.runtime.progress import Progress
from mtrl.training.health import watch_tools
from mtrl.training.record import RunRecord, WeightsName
from mtrl.types import Episode


class Scorer:
    def __init__(self, record: RunRecord, held_out: EnvPool, progress: Progress):
        self._record, self._held_out, self._progress = record, held_out, progress
        self._state, self._config = record.state, record.trainer.config
        self._has_noted_cuts = False

    def score(self, stage: str, same_weights_as: str | None = None) -> None:
        """The stage is base, warmup or final. A resumed run keeps the scores that it has."""
        if stage not in self._state.scores:
            self._take_a_score(stage, same_weights_as)
            self._record.save()
            if stage == "warmup":
                self._record.track(self.as_metrics(self._state.scores[stage]))

    def adopt(self, stage: str, score: Scores, solved: list[bool | None]) -> None:
        self._state.scores.setdefault(stage, score)
        self._state.solved.setdefault(stage, solved)

    def score_midway_if_due(self) -> None:
        state, every = self._state, self._config.eval_every_tokens
        if every and state.tokens // every > state.scored_at // every:
            score = scores_of(self._play_held_out("score", shows_progress=False))
            self._record.log(self.as_metrics(score))
            state.scored_at = state.tokens

    def rescore_if_changed(self, inputs: Mapping[str, str]) -> None:
        """Scores that were taken with other code must not stand beside the new ones."""
        state, record = self._state, self._record
        changed, state.inputs = changes_between(state.inputs, inputs), dict(inputs)
        if not changed:
            return
        warn_once(
            f"Warning: after step {state.steps}, this changed: {changed}. The scores were taken "
            "anew, but the metrics of earlier steps are from before."
        )
        record.delete_journals()
        stages: list[WeightsName] = [stage for stage in ("base", "warmup") if stage in state.scores]
        state.scores, state.solved, state.tools, state.recent_success = {}, {}, {}, []
        state.best = state.chosen_steps = state.fallback = None
        # Until all are back, no checkpoint is saved, so a crash here starts this again.
        for stage in (stage for stage in stages if record.checkpoint_of(stage).exists()):
            with record.with_weights(stage):
                is_the_base = stage == "warmup" and not state.warmup_steps
                self._take_a_score(stage, "base" if is_the_base else None, is_repeated=True)
        record.save()

    def play(
        self, envs: EnvPool, tasks: Sequence[int], title: str, shows_progress: bool = True
    ) -> list[Episode]:
        config, state, collector = self._config, self._state, self._record.trainer.collector
        name = f"score-{state.warmup_steps}-{state.steps}-{title.replace(' ', '_')}"
        journals, seed = (
            collector.journals and collector.journals / name,
            [config.seed, Stream.EVALUATION],
        )
        requests = requests_for(tasks, 1, seed, collector.limits, temperature=0, journals=journals)
        progress = self._progress if shows_progress else Progress()
        bar = progress.bar(title, len(tasks), at_once=config.parallel_episodes)
        with state.timing("scoring"), bar as advance:
            episodes = collector.play(requests, envs, advance)
        state.judging += judge_usage(episodes)
        return episodes

    def note_cut_off_turns(self, episodes: list[Episode]) -> None:
        self._has_noted_cuts = self._has_noted_cuts or note_cut_off_turns(episodes, self._config)

    def as_metrics(self, score: Scores, phase: str = "held_out") -> dict[str, Any]:
        return {
            "phase": phase,
            "step": self._state.steps,
            "total_tokens": self._state.tokens,
            **score,
        }

    def _take_a_score(
        self, stage: str, same_weights_as: str | None, is_repeated: bool = False
    ) -> None:
        state, record = self._state, self._record
        if same_weights_as:
            self.adopt(stage, state.scores[same_weights_as], state.solved[same_weights_as])
            return
        episodes = self._play_held_out(f"score {stage}")
        ends_again = stage == "final" and record.ranks.once(self._has_ended_before)
        step = state.steps if ends_again or is_repeated else None
        record.run.append(EPISODES, (episode_record(e, stage, step) for e in episodes))
        if stage != "base" or not record.trainer.warmup_steps:
            self.note_cut_off_turns(episodes)
        if stage != "final":
            watch_tools(state.tools, episodes, stops=False)
        solved = [e.success or (None if e.failure else False) for e in leading(episodes)]
        self.adopt(stage, scores_of(episodes), solved)

    def _has_ended_before(self) -> bool:
        """Whether the log holds a final scoring. A run that ended with no steps has none."""
        records = self._record.run.read_log(EPISODES) if self._record.was_resumed else ()
        return any(record.get("phase") == "final" for _, record in records)

    def _play_held_out(self, title: str, shows_progress: bool = True) -> list[Episode]:
        tasks = held_out_in(self._held_out, self._config.eval_episodes)
        return self.play(self._held_out, tasks, title, shows_progress)
