"""A local model as an environment's fixed partner."""

from threading import Lock

import numpy as np

from mtrl.config import ModelConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.limits import Limits, Spent
from mtrl.rollouts.sampler import Context
from mtrl.rollouts.speech import Speech
from mtrl.types import Message, Turn


class LocalPartner:
    def __init__(self, source: str, max_tokens: int):
        # A partner is part of the environment, so it plays alike on every CPU.
        self._policy, self._lock = Policy(ModelConfig(model=source, precision="gpu-bf16")), Lock()
        self._limits = Limits(max_tokens, context=self._policy.max_positions)

    def __call__(self, chat: list[Message]) -> str:
        with self._lock, self._policy.sampler(temperature=0) as sampler:
            turn = Turn(self._policy.chat.prompt(chat))
            context = Context(list(turn.prompt_ids), np.random.default_rng(0))
            speech = Speech(turn, Spent(), context, self._policy.chat, self._limits)
            ended = not speech.has_room
            while not ended:
                [draws] = sampler.draw([context])
                ended = speech.take(draws)
        return turn.text
