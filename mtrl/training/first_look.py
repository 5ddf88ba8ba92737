"""Defaults that follow from the model's weights, and from watching it on a few training tasks."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from mtrl.chat.actions import parse_action
from mtrl.config.commands import RunKeys
from mtrl.evaluation.scores import held_out_in
from mtrl.models.inference import LocalInference
from mtrl.models.policy import Policy
from mtrl.rollouts.collector import play, unless_all_failed
from mtrl.rollouts.demonstrations import Demos
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.rollouts.tasks import Stream
from mtrl.runtime.progress import Progress
from mtrl.types import Episode, Turn

_Keys = TypeVar("_Keys", bound=RunKeys)
_TASKS = 16
_TRIAL_LIMITS = (256, 1024)
_LEAST_LIMIT, _LIMIT_STEP = 128, 64
_MANY_CUT_OFF = 0.25
_CALLS_OFTEN, _SOLVES_OFTEN = 0.5, 0.25
_LARGE_WEIGHTS = 0.17  # the size of SmolLM2's, on which the default rate was chosen
_SURPRISE_OF_NOISE = 4.0  # nats for each token, where language has about one


def suited_to_weights(config: _Keys, policies: Iterable[Policy]) -> _Keys:
    """Adam's steps have one size whatever the weights' is, so smaller weights need a lower rate.

    SmolLM2's are nine times Granite's, and the rate that teaches the one ruins the other.
    """
    sizes = [policy.weight_size for policy in policies if policy.weight_size]
    if config.sft_learning_rate or not (config.lora_rank and sizes):
        return config
    rate = config.learning_rate_of("sft_learning_rate") * min(1, min(sizes) / _LARGE_WEIGHTS)
    return config.model_copy(update={"sft_learning_rate": float(f"{rate:.0e}")})


def suited_to_behaviour(
    config: _Keys,
    given: Collection[str],
    envs: EnvPool,
    inference: LocalInference,
    demos: Demos,
    progress: Progress,
    only_imitates: bool = False,
) -> _Keys:
    """It sets `warmup` and `max_turn_tokens`, unless the user has, or has named demonstrations."""
    fits_the_limit = "max_turn_tokens" not in config.model_fields_set
    asks_for_demos = "warmup" in given or config.demos or config.max_demos or only_imitates
    may_skip = bool(config.warmup) and not asks_for_demos
    if not (fits_the_limit or may_skip):
        return config
    for limit in _TRIAL_LIMITS if fits_the_limit else [config.max_turn_tokens]:
        episodes = _trial(config, limit, envs, inference, progress)
        turns = [t for e in episodes for t in e.turns if not _is_noise(t)]
        if sum(turn.stop == "token_limit" for turn in turns) <= _MANY_CUT_OFF * len(turns):
            break

    suited: dict[str, Any] = {}
    if (acts := can_act(episodes)) and may_skip:
        suited["warmup"] = 0
        logging.getLogger("mtrl").warning(
            "Note: the model can already act, so it gets no warm-up. --warmup 96 would give it one."
        )
    if fits_the_limit:
        imitates = only_imitates or suited.get("warmup", config.warmup)
        writers = [[len(t.ids) - t.thinking_tokens for t in turns]] if acts or not imitates else []
        writers += [list(_lengths_in(demos, inference))] if imitates else []
        suited["max_turn_tokens"] = max(map(limit_for, writers))
    return config.model_copy(update=suited)


def can_act(episodes: Sequence[Episode]) -> bool:
    """Whether RL has something to work with: the model often calls its tools, or often succeeds."""
    solves = fmean(episode.success for episode in episodes)
    return solves >= _SOLVES_OFTEN or fmean(map(calls_a_tool, episodes)) >= _CALLS_OFTEN


def calls_a_tool(episode: Episode) -> bool:
    """It counts even if the tool turns the call down."""
    names = {tool["function"]["name"] for tool in episode.tools}
    return any(c.name in names for turn in episode.turns for c in parse_action(turn.text).calls)


def limit_for(lengths: Sequence[int]) -> int:
    """Twice a long turn. With no limit, a batch would wait for the rare turn that never ends."""
    long = np.quantile(lengths, 0.9, method="higher") if lengths else 0
    return max(_LEAST_LIMIT, _LIMIT_STEP * ceil(2 * long / _LIMIT_STEP))


def _trial(
    config: RunKeys, limit: int, envs: EnvPool, inference: LocalInference, progress: Progress
) -> list[Episode]:
    tasks, seed = held_out_in(envs, _TASKS), [config.start_seed, Stream.FIRST_LOOK]
    limits = replace(Limits.of(config, *inference.contexts), turn=limit)
    with progress.bar("first look", len(tasks), at_once=len(tasks)) as advance:
        requests = requests_for(tasks, 1, seed, limits, temperature=config.temperature)
        episodes = play(requests, envs, inference, on_finished=advance)
    return [episode for episode in unless_all_failed(episodes) if not episode.failure]


def _is_noise(turn: Turn) -> bool:
    """A random model never ends its turns, and no limit would suit it better than the least."""
    return -sum(turn.logprobs) > _SURPRISE_OF_NOISE * len(turn.logprobs)


def _lengths_in(demos: Demos, inference: LocalInference) -> Iterator[int]:
    renderer = next(iter(inference.policies.values())).renderer
    for chat in demos.take(0, min(_TASKS, demos.distinct)):
        yield from (len(turn.ids) for turn in renderer.turns(chat, chat.tools) if not turn.copied)
