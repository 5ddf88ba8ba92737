"""Playing mtrl's episodes with something other than its own sampler."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

from mtrl.chat.renderers.base import Renderer
from mtrl.rollouts.actors import Actor, Inference, TokenActor
from mtrl.sampling.sampler import Completion, Draw, Sampler, SamplingParams
from mtrl.sampling.scheduler import Pending

Request = tuple[Sequence[int], SamplingParams]


class OneSampler(Inference):
    """It plays every role."""

    def __init__(self, renderer: Renderer, sampler: Sampler, repeatable: bool = True):
        self._renderer, self._sampler, self.repeatable = renderer, sampler, repeatable

    def actors(self) -> AbstractContextManager[Mapping[str, Actor]]:
        return nullcontext({"": TokenActor(self._renderer, self._sampler)})


class WholeTurns:
    """A sampler that hands `generate` all the prompts that wait, and gets a turn for each."""

    def __init__(self, generate: Callable[[list[Request]], Sequence[Sequence[Draw]]]):
        self._generate = generate
        self._waiting: dict[Future[Sequence[Draw]], Request] = {}

    async def sample(self, ids: Sequence[int], params: SamplingParams) -> Completion:
        draws, completion = Pending[Sequence[Draw]](decoded=self._step), Completion()
        self._waiting[draws.future] = ids, params
        completion.extend(await draws, params)
        return completion

    def release(self, cache_key: str) -> None:
        pass

    def _step(self) -> bool:
        waiting, self._waiting = self._waiting, {}
        for future, draws in zip(waiting, self._generate(list(waiting.values())), strict=True):
            future.set_result(draws)
        return False
