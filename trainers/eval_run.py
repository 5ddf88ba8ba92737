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
from mtrl.runs.folder import JOURNALS
from mtrl.runs.sweep_plot import draw_sweep
from mtrl.trainers.arena import Arena
from mtrl.trainers.batch_metrics import judge_usage
from mtrl.trainers.evaluation import play_sample, scores_of
from mtrl.trainers.model_sources import load_policy
from mtrl.trainers.splits import CONTEXT_WRAPPERS, rollouts_of


def run_evaluation(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    out = out and out.expanduser()
    usual = {k: v for k, v in registry.require(env).train.items() if k in CONTEXT_WRAPPERS}
    config = eval_folder.settle(env, keys, usual, out, resume)
    plot = Path(config.plot).expanduser() if config.plot else None
    if plot and (plot.is_dir() or not plot.parent.is_dir()):
        raise UsageError(f"plot: cannot write to {plot}")
    ranks, played = join(pick_device(config.device)), {}
    with ExitStack() as stack:
        rollouts = stack.enter_context(rollouts_of(env, config, config.split))
        policy = load_policy(env, config, ranks=ranks)
        if out:
            ranks.once(lambda: stack.enter_context(eval_folder.claimed(out, env, config)))
            progress.started(out)
        budgets: Sequence[int | None] = sorted(set(config.sweep))
        for budget in budgets or [config.thinking_budget]:
            arena = Arena(config.model_copy(update={"thinking_budget": budget}), policy)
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
