"""`mtrl.train` and `mtrl.evaluate`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl.config import OWN_KEYS, EvalConfig, merge_keys
from mtrl.errors import UsageError
from mtrl.models.loading import pick_device
from mtrl.models.ranks import join
from mtrl.progress import Progress
from mtrl.runs.folder import SERVED, RunFolder, locked
from mtrl.runs.launch import settle, stored_keys
from mtrl.runs.sweep_plot import draw_sweep
from mtrl.runs.trackers import check_tracker
from mtrl.trainers.arena import Arena
from mtrl.trainers.catalog import trainer_class
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.evaluation import Scores, play_sample, scores_of
from mtrl.trainers.loop import Loop
from mtrl.trainers.model_sources import load_policy
from mtrl.trainers.served_arena import ServedArena
from mtrl.trainers.splits import rollouts_of


def train(
    env: str | gym.Env[Any, Any],
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Warm up and train a model, and score it on held-out tasks before and after.

    `env` is a registered name, or what `gym.make` returned. `keys` are those of `mtrl train`,
    such as `trainer`, `model` and `steps`. The result is what `mtrl train --json` prints.
    """
    name, keys = name_and_keys(env, keys)
    return run_training(name, keys, Path(out) if out else None, resume, Progress())


def evaluate(env: str | gym.Env[Any, Any], **keys: Any) -> dict[str, Any]:
    """Score a model on held-out tasks. `keys` and the result are those of `mtrl eval --json`."""
    return run_evaluation(*name_and_keys(env, keys), Progress())


def run_training(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    with open_run(env, keys, out, resume, progress) as loop:
        return {"env": env, **loop.run()}


@contextmanager
def open_run(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> Iterator[Loop]:
    run, config = settle(env, keys, out, resume)
    make_trainer = trainer_class(config.trainer)
    make_trainer.check(config)
    check_tracker(config.log_to)
    ranks = join(pick_device(config.device))
    run = RunFolder(ranks.gather(run.path)[0], read_only=not ranks.is_first)
    with ExitStack() as stack:
        rollouts = stack.enter_context(rollouts_of(env, config, "train"))
        test = stack.enter_context(rollouts_of(env, config, "test"))
        demos = Demonstrations(rollouts.env, test.env.tasks, config.demos, config.seed)
        if config.warmup:
            demos.take(0, 1)  # an environment with no demonstrator fails now, not after scoring
        policy = load_policy(env, config, config.lora_rank, ranks)
        trainer = make_trainer(config, policy, rollouts, demos)

        def claim_the_folder() -> None:
            stack.enter_context(locked(run.path))
            if not resume:  # another process may have taken the folder while the model loaded
                run.require_unused()

        ranks.once(claim_the_folder)
        loop = Loop(run, trainer, test if config.eval_split == "test" else rollouts, progress)
        if config.vllm_url:
            served = stack.enter_context(closing(ServedArena(config, policy, run.path / SERVED)))
            served.check()
            trainer.arena = served
        stored = {"env": env, **stored_keys(config), "steps": trainer.steps}
        ranks.once(lambda: run.write_config(stored))
        progress.started(run.path)
        yield loop


def run_evaluation(env: str, keys: dict[str, Any], progress: Progress) -> dict[str, Any]:
    config = EvalConfig.parse(keys, "eval")
    ranks = join(pick_device(config.device))
    plot = Path(config.plot).expanduser() if config.plot else None
    if plot and (plot.is_dir() or not plot.parent.is_dir()):
        raise UsageError(f"plot: cannot write to {plot}")
    with rollouts_of(env, config, config.split) as rollouts:
        policy = load_policy(env, config, ranks=ranks)

        def score(budget: int | None, title: str) -> Scores:
            arena = Arena(config.model_copy(update={"thinking_budget": budget}), policy)
            count, temperature = config.episodes, config.temperature
            return scores_of(
                play_sample(config, arena, rollouts, count, temperature, progress, title)
            )

        result = {"env": env, "model": config.model}
        if not config.sweep:
            return result | score(config.thinking_budget, "score")
        scores = {budget: score(budget, f"budget {budget}") for budget in sorted(set(config.sweep))}
    sweep = [{"thinking_budget": budget, **score} for budget, score in scores.items()]
    if plot:
        ranks.once(lambda: draw_sweep(sweep, plot))
    spent = {
        key: sum(s.get(key, 0) for s in sweep) for key in sweep[-1] if key.startswith("judge_")
    }
    return result | scores[max(scores)] | spent | {"sweep": sweep}


def name_and_keys(env: str | gym.Env[Any, Any], keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A batch needs many copies of an environment, so an instance is turned back into its spec."""
    if isinstance(env, str):
        return env.removeprefix("mtrl:"), keys
    spec = env.spec
    if spec is None or spec.additional_wrappers or spec.max_episode_steps:
        raise UsageError("give a registered name, or what gym.make returned with no wrapper added")
    defaults = gym.spec(spec.id).kwargs
    options = {key: value for key, value in spec.kwargs.items() if value != defaults.get(key)}
    for unused in ("split", "render_mode"):
        options.pop(unused, None)
    own: dict[str, Any] = {key: options.pop(key) for key in OWN_KEYS if key in options}
    return spec.id, merge_keys({**own, "options": options}, keys)
