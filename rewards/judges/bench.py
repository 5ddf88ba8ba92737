"""A back end with its cache and its budget, shared by every judge that has the same settings."""

import hashlib
from collections.abc import Sequence
from functools import cache, cached_property
from time import monotonic

from mtrl.rewards.judges import cache as disk
from mtrl.rewards.judges.budget import Budget
from mtrl.rewards.judges.prompts import YES_OR_NO, Answer, Backend, Prompt
from mtrl.rewards.judges.served import ServedJudge
from mtrl.rewards.judges.settings import BackendSettings
from mtrl.settings import import_callable
from mtrl.types import Usage

_LOCAL = "mtrl.models.local_judges:load_judge"  # by name, since it brings torch
_SAVE_EVERY_SECONDS = 2


class Bench:
    def __init__(self, settings: BackendSettings):
        self._settings = settings

    @cached_property
    def backend(self) -> Backend:
        make = ServedJudge if self._settings.base_url else import_callable(_LOCAL)
        return make(self._settings, Budget(self._settings))

    def answer(self, prompts: Sequence[Prompt]) -> dict[Prompt, Answer]:
        """Each distinct prompt is asked once. A failure is not kept."""
        keys = {prompt: self._key(prompt) for prompt in prompts}
        known = disk.look_up(list(keys.values())) if self._settings.cache and keys else {}
        answers = {
            p: Answer(known[k], usage=Usage(cached=1)) for p, k in keys.items() if k in known
        }
        unsaved: dict[str, float] = {}
        saved_at = monotonic()
        try:
            for prompt, answer in self.backend.answer([p for p in keys if p not in answers]):
                answers[prompt] = answer
                if answer.yes is not None and self._settings.cache:
                    unsaved[keys[prompt]] = answer.yes
                if unsaved and monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                    disk.keep(unsaved)
                    unsaved, saved_at = {}, monotonic()
        finally:
            if unsaved:
                disk.keep(unsaved)
        return answers

    def _key(self, prompt: Prompt) -> str:
        asked = self.backend.identity, prompt.pair or prompt.worded(YES_OR_NO)
        return hashlib.sha256(ascii(asked).encode()).hexdigest()


bench_for = cache(Bench)
