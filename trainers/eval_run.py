"""`mtrl eval`: one scoring, or one for each thinking budget."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mtrl import registry
from mtrl.errors import UsageError
from mtrl.models.loading import pick_device
from mtrl.models.ranks import join
from mtrl.progress import Progress
from mtrl.runs import eval_folder
from mtrl.runs.folder import JOURNALS, RunFolder
from mtrl.runs.sweep_plot import draw_sweep
from mtrl.trainers.batch_metrics import judge_usage
from mtrl.trainers.evaluation import play_sample, scores_of
from mtrl.trainers.model_sources import load_cast
from mtrl.trainers.splits import CONTEXT_WRAPPERS, is_fixed, rollouts_of
from mtrl.trainers.team_arena import arena_for


def run_evaluation(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    out = out and out.expanduser()
    config = eval_folder.settle(env, keys, _usual_keys(env, keys.get("model")), out, resume)
    plot = Path(config.plot).expanduser() if config.plot else None
    if plot and (plot.is_dir() or not plot.parent.is_dir()):
        raise UsageError(f"plot: cannot write to {plot}")
    ranks, played = join(pick_device(config.device)), {}
    with ExitStack() as stack:
        rollouts = stack.enter_context(rollouts_of(env, config, config.split))
        cast = load_cast(env, config, ranks=ranks)
        if out:
            ranks.once(lambda: stack.enter_context(eval_folder.claimed(out, env, config)))
            progress.started(out)
        budgets: Sequence[int | None] = sorted(set(config.sweep))
        for budget in budgets or [config.thinking_budget]:
            arena = arena_for(config.model_copy(update={"thinking_budget": budget}), cast)
            arena.journals = out and out / JOURNALS
            title = f"budget {budget}" if config.sweep else "score"
            how = config.episodes, config.temperature, progress, title, title.replace(" ", "-")
            played[budget] = play_sample(config, arena, rollouts, *how)

        episodes = [episode for own in played.values() for episode in own]
        result = {"env": env, "model": config.model, **scores_of(played[budget])}
        result |= judge_usage(episodes).figures()
        if config.sweep:
            result["sweep"] = [
                {"thinking_budget": b, **scores_of(own)} for b, own in played.items()
            ]
        if plot:
            ranks.once(lambda: draw_sweep(result["sweep"], plot))
        if out:
            ranks.once(lambda: eval_folder.write_results(out, episodes, result))
    return result


def _usual_keys(env: str, model: Any) -> dict[str, Any]:
    """The bundle's context policy; or for a run on it, that run's, and its fixed partners."""
    keys = registry.require(env).train
    run = RunFolder(Path(str(model)).expanduser())
    if run.is_run and (saved := run.read_config()).get("env") == env:
        keys = saved
    partners = {role: player for role, player in keys.get("models", {}).items() if is_fixed(player)}
    return {key: keys[key] for key in CONTEXT_WRAPPERS if key in keys} | {"models": partners}
