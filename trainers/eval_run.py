"""`mtrl eval`: scoring a model, local or served; beside another, or over thinking budgets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from mtrl import launcher, registry
from mtrl.config import EvalConfig
from mtrl.errors import UsageError
from mtrl.progress import Progress
from mtrl.rollouts.batch import Rollouts, unless_all_failed
from mtrl.rollouts.chat_api import ChatAPI
from mtrl.rollouts.limits import Limits
from mtrl.runs import eval_folder
from mtrl.runs.folder import JOURNALS, RunFolder
from mtrl.trainers.batch_metrics import judge_usage
from mtrl.trainers.evaluation import held_out_tasks, paired_scores, scores_of
from mtrl.trainers.seeds import Stream
from mtrl.trainers.splits import CONTEXT_WRAPPERS, is_fixed, roles_with_a_policy, rollouts_of
from mtrl.types import Episode

Play = Callable[[EvalConfig, Sequence[int], Sequence[int], str, Callable[..., None]], list[Episode]]
"""From the keys, some tasks, a seed, a name for their journals, and what to call as each ends."""
_SERVED_TURN_TOKENS = 2048
_LEAST_BEFORE_STOPPING = 30


def run_evaluation(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    out = out and out.expanduser()
    config = eval_folder.settle(env, keys, _usual_keys(env, keys), out, resume)
    if not config.base_url:
        from mtrl.models.loading import suited_to_device  # a served model needs no torch

        config = suited_to_device(config)
    plot = Path(config.plot).expanduser() if config.plot else None
    if plot and (plot.is_dir() or not plot.parent.is_dir()):
        raise UsageError(f"plot: cannot write to {plot}")
    with ExitStack() as stack:
        rollouts = stack.enter_context(rollouts_of(env, config, config.split))
        sides = {"score": config} | ({"against": config.rival()} if config.against else {})
        spending: list[ChatAPI] = []
        plays = {
            name: stack.enter_context(_player(env, own, rollouts, out, spending))
            for name, own in sides.items()
        }
        if out and launcher.is_first_rank():
            stack.enter_context(eval_folder.claimed(out, env, config))
            progress.started(out)
        if config.sweep:
            budgets = sorted(set(config.sweep))
            sides = {
                f"budget {n}": config.model_copy(update={"thinking_budget": n}) for n in budgets
            }
            plays = dict.fromkeys(sides, plays["score"])
        played = _play_in_rounds(config, rollouts, sides, plays, progress)

        episodes = [episode for own in played.values() for episode in own]
        result = {"env": env, "model": config.model, **_results(config, sides, played)}
        result |= judge_usage(episodes).figures()
        if spending:
            result["cost"] = sum(api.cost for api in spending)
        if plot and launcher.is_first_rank():
            from mtrl.runs.sweep_plot import draw_sweep  # matplotlib is slow to import

            draw_sweep(result["sweep"], plot)
        if out and launcher.is_first_rank():
            eval_folder.write_results(out, played, result)
    return result


def _play_in_rounds(
    config: EvalConfig,
    rollouts: Rollouts,
    sides: dict[str, EvalConfig],
    plays: dict[str, Play],
    progress: Progress,
) -> dict[str, list[Episode]]:
    """There is one round, unless it may stop once an interval is tight enough."""
    tasks = held_out_tasks(rollouts, config.episodes)
    size = max(_LEAST_BEFORE_STOPPING, config.parallel_episodes) if config.within else len(tasks)
    played: dict[str, list[Episode]] = {name: [] for name in sides}
    total = len(tasks) * config.samples * len(sides)
    with progress.bar("score", total, at_once=config.parallel_episodes) as advance:
        for first in range(0, len(tasks), size):
            seed = [config.seed, Stream.EVALUATION, *([first] if first else [])]
            for name, own in sides.items():
                journals = f"{name.replace(' ', '-')}-{first}"
                for episode in plays[name](
                    own, tasks[first : first + size], seed, journals, advance
                ):
                    episode.group += first
                    played[name].append(episode)
                unless_all_failed(played[name])
            if config.within:
                result = _results(config, sides, played)
                low, high = (result.get("difference") or {}).get(
                    "interval", result["intervals"]["success"]
                )
                if high - low <= 2 * config.within:
                    break
    return played


def _results(
    config: EvalConfig, sides: dict[str, EvalConfig], played: dict[str, list[Episode]]
) -> dict[str, Any]:
    scores = {name: scores_of(episodes) for name, episodes in played.items()}
    if config.sweep:
        sweep = [{"thinking_budget": sides[n].thinking_budget, **own} for n, own in scores.items()]
        return [*scores.values()][-1] | {"sweep": sweep}
    if config.against:
        rival = {"model": config.against, **scores["against"]}
        difference = paired_scores(played["against"], played["score"])
        return scores["score"] | {"against": rival, "difference": difference}
    return scores["score"]


@contextmanager
def _player(
    env: str, config: EvalConfig, rollouts: Rollouts, out: Path | None, spending: list[ChatAPI]
) -> Iterator[Play]:
    folder = out and out / JOURNALS
    if not config.base_url:
        from mtrl.trainers.local_player import local_player  # only this needs torch

        with local_player(env, config, rollouts, folder) as play:
            yield play
        return
    if len(roles := roles_with_a_policy(env, config)) > 1:
        raise UsageError(
            f"a served model plays one role; fix the others, as in --models.{roles[1]} scripted"
        )
    with closing(ChatAPI(config, rollouts, Limits.of(config))) as api:
        spending.append(api)
        yield lambda own, tasks, seed, name, advance: api.play(
            tasks, own.samples, seed, folder and folder / name, advance
        )


def _usual_keys(env: str, given: dict[str, Any]) -> dict[str, Any]:
    """The bundle's context policy; or for a run on it, that run's, and its fixed partners."""
    keys = registry.require(env).train
    run = RunFolder(Path(str(given.get("model"))).expanduser())
    if run.is_run and (saved := run.read_config()).get("env") == env:
        keys = saved
    partners = {role: player for role, player in keys.get("models", {}).items() if is_fixed(player)}
    usual = {key: keys[key] for key in CONTEXT_WRAPPERS if key in keys} | {"models": partners}
    served = {"max_turn_tokens": _SERVED_TURN_TOKENS, "parallel_episodes": 8}
    return usual | (served if given.get("base_url") or given.get("against_url") else {})
