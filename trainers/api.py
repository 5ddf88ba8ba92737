"""`mtrl.train` and `mtrl.evaluate`."""

from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mtrl import registry
from mtrl.config import OWN_KEYS, EvalConfig, ModelConfig, merge_keys
from mtrl.errors import UsageError
from mtrl.progress import Progress
from mtrl.rollouts.batch import Rollouts
from mtrl.runs.launch import settle, stored_keys
from mtrl.trainers.catalog import trainer_class
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.evaluation import play_sample, scores_of
from mtrl.trainers.loop import Loop
from mtrl.trainers.model_sources import load_policy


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
    name, keys = _name_and_keys(env, keys)
    return run_training(name, keys, Path(out) if out else None, resume, Progress())


def evaluate(env: str | gym.Env[Any, Any], **keys: Any) -> dict[str, Any]:
    """Score a model on held-out tasks. `keys` and the result are those of `mtrl eval --json`."""
    return run_evaluation(*_name_and_keys(env, keys), Progress())


def run_training(
    env: str, keys: dict[str, Any], out: Path | None, resume: bool, progress: Progress
) -> dict[str, Any]:
    run, config = settle(env, keys, out, resume)
    make_trainer = trainer_class(config.trainer)
    with _rollouts(env, config, "train") as rollouts, _rollouts(env, config, "test") as held_out:
        demos = Demonstrations(config, rollouts.env, held_out.env.tasks)
        if config.warmup:
            demos.take(0, 1)  # an environment with no demonstrator fails now, not after scoring
        trainer = make_trainer(config, load_policy(config, config.lora_rank), rollouts, demos)
        with run.locked():
            if not resume:  # another process may have taken the folder while the model loaded
                run.require_unused()
            loop = Loop(run, trainer, held_out, progress)
            run.write_config({"env": env, **stored_keys(config), "steps": trainer.steps})
            progress.started(run.path)
            return {"env": env, **loop.run()}


def run_evaluation(env: str, keys: dict[str, Any], progress: Progress) -> dict[str, Any]:
    config = EvalConfig.parse(keys, "eval")
    with _rollouts(env, config, config.split) as rollouts:
        policy = load_policy(config)
        episodes = play_sample(
            config, policy, rollouts, config.episodes, config.temperature, progress, "score"
        )
    return {"env": env, "model": config.model, **scores_of(episodes)}


def _rollouts(env: str, config: ModelConfig, split: str) -> closing[Rollouts]:
    if "split" in config.options:
        raise UsageError("split is not an option here: train and eval split the tasks themselves")
    make = partial(registry.make, env, **config.env_options(), split=split)
    return closing(Rollouts(make, config.parallel_episodes))


def _name_and_keys(
    env: str | gym.Env[Any, Any], keys: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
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
