"""Where a game is played, by a policy for each of its roles."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mtrl.config import ModelConfig
from mtrl.models.policy import Policy
from mtrl.rollouts.by_role import ByRole
from mtrl.rollouts.player import Encoders
from mtrl.rollouts.sampler import TokenSampler
from mtrl.trainers.arena import Arena, token_limits


class TeamArena(Arena):
    def __init__(self, config: ModelConfig, cast: Mapping[str, Policy]):
        super().__init__(config, next(iter(cast.values())))
        self.cast = cast
        contexts = (token_limits(config, policy).context for policy in cast.values())
        self.limits = replace(self.limits, context=min(filter(None, contexts), default=None))

    @property
    def _encoders(self) -> Encoders:
        return {role: policy.chat for role, policy in self.cast.items()}

    @contextmanager
    def _sampler(self, temperature: float) -> Iterator[TokenSampler]:
        with ExitStack() as stack:
            policies = dict.fromkeys(self.cast.values())
            samplers = {
                policy: stack.enter_context(policy.sampler(temperature)) for policy in policies
            }
            yield ByRole({role: samplers[policy] for role, policy in self.cast.items()})


def arena_for(config: ModelConfig, cast: Mapping[str, Policy]) -> Arena:
    return TeamArena(config, cast) if len(cast) > 1 else Arena(config, *cast.values())
