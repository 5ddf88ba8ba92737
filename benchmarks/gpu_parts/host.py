"""The host's work for one decoding step, with the GPU's settings and no model.

Episodes are played as in training. All that a step does on the host is counted: the tree, the
table, padding and uploads, drawing, stop checks and scheduling. A graph's replay does nothing,
and the vocabulary is 16, since a GPU would do the arithmetic on the logits.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from benchmarks.gpu_parts.models import CONTROLS, word_tokenizer
from benchmarks.scripted_inference import OneSampler
from benchmarks.speed.environments import scripted
from mtrl.chat.renderers.tags import TagRenderer
from mtrl.models.engine import Context
from mtrl.models.local_sampler import LocalSampler
from mtrl.models.tree.decoder import Decoding, TreeDecoder
from mtrl.rollouts.collector import play
from mtrl.rollouts.groups import requests_for
from mtrl.rollouts.limits import Limits
from mtrl.rollouts.pool import EnvPool
from mtrl.sampling.sampler import Draw

SHAPES = ((48, 500), (64, 2000), (256, 2000))
_VOCABULARY, _STEPS, _OPENING = 16, 200, 100
_RUBRIC = {"variety": {"score": "benchmarks.speed.environments:variety", "per": "outcome"}}


class _NoModel:
    device, config = torch.device("cpu"), AutoConfig.for_model("qwen2")

    def __init__(self) -> None:
        self.base_model, self._head = self, torch.nn.Linear(1, _VOCABULARY).requires_grad_(False)
        self._head.bias[: len(CONTROLS)] = -1e9  # so that no turn ends

    def __call__(self, input_ids: Tensor, tree_pass: object = None, **_: object) -> SimpleNamespace:
        hidden = torch.zeros(*input_ids.shape, 1)
        return SimpleNamespace(last_hidden_state=hidden, logits=tree_pass or self._head(hidden))

    def modules(self) -> list[torch.nn.Module]:
        return [self._head]

    def get_output_embeddings(self) -> torch.nn.Linear:
        return self._head

    get_input_embeddings = get_output_embeddings


def _replay_nothing(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    output = run()
    return lambda: output


class _Clocked(LocalSampler):
    def __init__(self) -> None:
        decoding = Decoding(paged=True, capture=_replay_nothing, cache_bytes=1e15)
        super().__init__(TreeDecoder(_NoModel(), decoding), guesses=False)
        self.times: list[float] = []

    def draw(self, contexts: Sequence[Context]) -> list[list[Draw]]:
        self.times.append(perf_counter())
        return super().draw(contexts)


def ms_per_step() -> dict[str, float]:
    """Means over 200 steps, after the one that reads the prompts. Episodes share 100 tokens."""
    torch.set_num_threads(1)
    renderer, figures = TagRenderer(word_tokenizer(_VOCABULARY), None, 2048), {}
    for episodes, length in SHAPES:
        sizes = {"vocabulary": _VOCABULARY, "opening_words": _OPENING, "words": length - _OPENING}
        make, sampler = partial(scripted, 1, rubric=_RUBRIC, max_turns=1, **sizes), _Clocked()
        with closing(EnvPool(make, episodes)) as envs:
            requests = requests_for(range(episodes), 1, [0], Limits(_STEPS + 2))
            play(requests, envs, OneSampler(renderer, sampler, repeatable=False))
        figures[f"{episodes}x{length}"] = 1e3 * fmean(np.diff(sampler.times[1:]))
    return figures
