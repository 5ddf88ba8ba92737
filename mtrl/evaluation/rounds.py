"""Playing the tasks with each model at each thinking budget, and comparing the scores."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtrl.config.commands import EvalConfig
from mtrl.evaluation.candidates import AGAINST, SCORE, Candidate
from mtrl.evaluation.scores import Scores, paired_scores, scores_of
from mtrl.files.atomic import DRAFT_SUFFIX
from mtrl.rollouts.collector import play, unless_all_failed
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream
from mtrl.runs.faults import is_misleading, note_cut_off_turns, warning_about
from mtrl.runs.folder import JOURNALS, PROGRESS, to_json
from mtrl.runtime import launcher
from mtrl.runtime.progress import Progress
from mtrl.types import Episode

_LEAST_BEFORE_STOPPING = 30


class Condition(NamedTuple):
    """A candidate's name, and its thinking budget in a sweep."""

    candidate: str
    budget: int | None

    @property
    def phase(self) -> str:
        """The name under which its episodes are stored."""
        if self.budget is None:
            return self.candidate
        return f"{self.candidate} budget {self.budget}".removeprefix(f"{SCORE} ")

    @property
    def title(self) -> str:
        whose = "The score" if self.candidate == SCORE else "The other model's score"
        return whose if self.budget is None else f"{whose} at budget {self.budget}"


Played = dict[Condition, list[Episode]]


def play_in_rounds(
    candidates: Sequence[Candidate],
    envs: EnvPool,
    tasks: list[int],
    out: Path | None,
    progress: Progress,
) -> Played:
    """There is one round, unless `within` allows it to stop once an interval is tight enough.

    The first candidate's server is running already.
    """
    config, rivals = candidates[0].config, candidates[1:]
    size = max(_LEAST_BEFORE_STOPPING, config.parallel_episodes) if config.within else len(tasks)
    starts, budgets = range(0, len(tasks), size), _budgets(config)
    played: Played = {Condition(c.name, budget): [] for c in candidates for budget in budgets}

    def play_round(candidate: Candidate, start: int) -> None:
        seed = [config.seed, Stream.EVALUATION, *([start] if start else [])]
        for budget in budgets:
            condition, settings = Condition(candidate.name, budget), candidate.config
            if budget is not None:
                settings = settings.model_copy(update={"thinking_budget": budget})
            limits = Limits.of(settings, *candidate.inference.contexts)
            journals = out and out / JOURNALS / f"{condition.phase.replace(' ', '-')}-{start}"
            some = tasks[start : start + size]
            fields = {"temperature": config.temperature, "journals": journals}
            requests = requests_for(some, config.samples, seed, limits, **fields)
            for episode in play(requests, envs, candidate.inference, on_finished=advance):
                episode.group += start
                played[condition].append(episode)
            unless_all_failed(played[condition])
            if not start:
                note_cut_off_turns(played[condition], settings)

    total = len(tasks) * config.samples * len(played)
    with progress.bar("score", total, at_once=config.parallel_episodes) as advance:
        if out and launcher.is_first_rank():
            advance = _also_counted_in(out / PROGRESS, total, advance)
        if rivals and all(candidate.server for candidate in candidates):
            # Both servers need the same GPUs, and are too slow to start for every round.
            for start in starts:
                play_round(candidates[0], start)
            candidates[0].stop_server()
            candidates = rivals
        for rival in rivals:
            rival.start_server()
        for start in starts:
            for candidate in candidates:
                play_round(candidate, start)
            if config.within and _half_width(results_of(config, played)) <= config.within:
                break
    return played


def results_of(config: EvalConfig, played: Played) -> dict[str, Any]:
    """The scores of a sweep's largest budget also stand at the top level."""
    scores = {condition: scores_of(episodes) for condition, episodes in played.items()}
    warnings = [text for c, score in scores.items() for text in warning_about(c.title, score)]
    verdict = {"misleading": any(map(is_misleading, scores.values())), "warnings": warnings}
    by_budget = {}
    for budget in _budgets(config):
        first, rival = Condition(SCORE, budget), Condition(AGAINST, budget)
        by_budget[budget] = result = dict(scores[first])
        if config.against:
            result["against"] = {"model": config.against, **scores[rival]}
            result["difference"] = paired_scores(played[rival], played[first])
    sweep = [{"thinking_budget": budget, **point} for budget, point in by_budget.items()]
    return result | ({"sweep": sweep} if config.sweep else {}) | verdict


def _budgets(config: EvalConfig) -> Sequence[int | None]:
    return sorted(set(config.sweep)) or [None]


def _half_width(result: Scores) -> float:
    difference = result.get("difference")
    low, high = difference["interval"] if difference else result["intervals"]["success"]
    return float(high - low) / 2


def _also_counted_in(path: Path, total: int, advance: Callable[..., None]) -> Callable[..., None]:
    """The episodes are stored only at the end, so until then the viewer shows this count."""
    done, draft = 0, path.with_suffix(DRAFT_SUFFIX)

    def write() -> None:  # sampling waits for this, so it is not synced to the disk
        draft.write_bytes(to_json({"episodes": min(done, total), "of": total}))
        with suppress(PermissionError):  # on Windows, while the viewer reads it
            draft.replace(path)

    def count(episodes: int = 1) -> None:
        nonlocal done
        done += episodes
        write()
        advance(episodes)

    write()
    return count
