"""On-policy distillation: the student samples, and a teacher grades every token."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import fmean

from mtrl.config.trainers import DistillSettings
from mtrl.rows import row_of
from mtrl.trainers.algorithms.base import Metrics
from mtrl.trainers.algorithms.policy_gradient import PolicyGradient
from mtrl.trainers.teachers import load_teacher
from mtrl.types import Episode


class Distill(PolicyGradient):
    """A token's advantage is log teacher - log student, which follows the reverse KL downhill."""

    Settings = DistillSettings
    bootstraps = True

    @contextmanager
    def opened(self, env: str) -> Iterator[None]:
        with closing(load_teacher(env, self.config, self.policy)) as self._teacher:
            yield

    def give_credit(self, groups: list[list[Episode]]) -> Metrics:
        every = (turns for group in groups for episode in group for turns in episode.contexts())
        contexts = [turns for turns in every if any(t.ids and not t.copied for t in turns)]
        graded = self._teacher.logprobs([row_of(turns) for turns in contexts])
        gaps: list[float] = []
        for turns, logprobs in zip(contexts, graded, strict=True):
            remaining = iter(logprobs)
            for turn in (turn for turn in turns if not turn.copied):
                turn.token_advantages = [next(remaining) - logprob for logprob in turn.logprobs]
                turn.advantage = fmean(turn.token_advantages)
                gaps += turn.token_advantages
        return {"kl_to_teacher": -fmean(gaps) if gaps else None}
