"""Sampling policies in this process, with the built-in sampler."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import Lock

import numpy as np

from mtrl.config.commands import ModelConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.actors import Actor, Inference, TokenActor
from mtrl.rollouts.limits import EpisodeUsage, Limits
from mtrl.rollouts.role_chat import Chat
from mtrl.runs.checkpoints import run_of
from mtrl.sampling.scheduler import run_together
from mtrl.types import Episode, Message, Tools


class LocalInference(Inference):
    def __init__(self, policies: Mapping[str, Policy]):
        """`policies` holds one for each role. It may be replaced between batches."""
        self.policies, first = policies, next(iter(policies.values()))
        self.ranks, self.repeatable = first.ranks, first.device.type == "cpu"
        self.contexts = tuple(policy.max_positions for policy in policies.values())
        self.digests = {role: policy.digest for role, policy in policies.items()}
        self._version: int | None = None

    def sync(self, version: int | None) -> None:
        self._version = version

    @contextmanager
    def actors(self) -> Iterator[Mapping[str, Actor]]:
        with ExitStack() as stack:
            actors = {}
            for policy in dict.fromkeys(self.policies.values()):
                sampler = stack.enter_context(policy.sampler(self._version))
                actors[policy] = TokenActor(policy.renderer, sampler)

            yield {role: actors[policy] for role, policy in self.policies.items()}


class LocalPartner:
    """A model that plays a role inside an environment, greedily."""

    def __init__(self, source: str, max_tokens: int):
        # A model that no run has trained in its own format plays in tags.
        trained = run.read_config().get("tool_format") if (run := run_of(source)) else None
        keys = {"model": source, "tool_format": trained or "tags"}
        self._policy, self._lock = Policy(ModelConfig.parse(keys, "partner")), Lock()
        self._limits = Limits(max_tokens, context=self._policy.max_positions)

    def __call__(self, messages: list[Message], tools: Tools = ()) -> str:
        with self._lock, self._policy.sampler() as sampler:
            actor = TokenActor(self._policy.renderer, sampler)
            chat = Chat(Episode("", 0), np.random.SeedSequence(0), temperature=0, tools=list(tools))
            turn = actor.prompt(chat, messages)
            room = self._limits.room(EpisodeUsage(), len(turn.prompt_ids))
            run_together([actor.write(chat, turn, room, journal=None)])
        return turn.text
