"""The judge client: a back end behind a cache on disk, and the back end for a chat server.

A local judge is known by its weights, so all runs share its answers. A server can be given other
weights under the same name, so its answers stay with one run. The cache is safe to delete.
"""

import hashlib
import json
import math
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import closing
from functools import cache, cached_property, partial
from pathlib import Path
from threading import Semaphore
from time import monotonic
from typing import Any

from mtrl.chat.actions import END_THINK
from mtrl.config.base import import_callable
from mtrl.errors import EnvFailure, SetupError, warn_once
from mtrl.files.cache import cache_folder
from mtrl.files.ledger import JUDGEMENTS, SPENDING, Ledger
from mtrl.rewards.judges.backend import YES_OR_NO, Answer, Backend, BackendSettings, Budget, Prompt
from mtrl.runtime.background import in_background
from mtrl.runtime.servers import MISCONFIGURED, Refusal, Server, chat_address, key_for
from mtrl.types import Usage

_LOCAL = "mtrl.models.local_judges:load_judge"  # by name, since it brings torch
_LOAD, _SAVE = "SELECT key, yes FROM answers WHERE key = ?", "REPLACE INTO answers VALUES (?, ?)"
_SAVE_EVERY_SECONDS = 2
_IN_JSON = 'Reply with only {"verdict": "yes"} or {"verdict": "no"}.'
_SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"type": "string", "enum": ["yes", "no"]}},
    "required": ["verdict"],
    "additionalProperties": False,
}
_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "verdict", "schema": _SCHEMA, "strict": True},
}
_MODES: tuple[dict[str, Any], ...] = (
    {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20},
    {"max_tokens": 1024, "temperature": 0, "response_format": _FORMAT},
    {"max_completion_tokens": 4096},  # all that a reasoning model takes
)
"""Ways to ask, best first. A server that cannot do one is asked in the next from then on."""
_LAST_LINE_OF_JSON = re.compile(r"(?:^|\n)\s*(\{[^{}]*\})\s*(?:```)?\s*$")
_LEAST_MASS = 0.1  # of yes and no together; with less, the model was about to say something else
_FAILURES_IN_A_ROW = 16
_THOUGHT_TOO_LONG = "the judge used up its tokens before it gave a verdict"


class JudgeClient:
    """Judges with the same settings share one, and so its budget."""

    def __init__(self, settings: BackendSettings):
        self._settings, self._budget = settings, Budget(settings)
        self.begin_a_run(None)

    @cached_property
    def backend(self) -> Backend:
        make = ServedJudge if self._settings.base_url else import_callable(_LOCAL)
        return make(self._settings, self._budget)

    def begin_a_run(self, folder: Path | None) -> None:
        """A server may have other weights by now, and a cap holds for one run with its resumes."""
        settings = self._settings
        spending = folder / SPENDING if folder and settings.is_capped else None
        self._budget.ledger = Ledger(spending, f"the judge {settings.model}")
        is_shared = settings.cache or not settings.base_url
        place = cache_folder() if is_shared else folder
        self._file = place / JUDGEMENTS if place and settings.cache is not False else None
        self._known: dict[str, float] = {}  # where there is no file
        if settings.base_url:
            vars(self).pop("backend", None)

    def answer(self, prompts: Sequence[Prompt]) -> dict[Prompt, Answer]:
        """Each distinct prompt is asked once. A failure is not kept."""
        answers: dict[Prompt, Answer] = {}
        if self._file and self._file.exists() and prompts and self.backend.identity is None:
            answers = self._ask(prompts[:1])
        keys = {prompt: self._key(prompt) for prompt in prompts if prompt not in answers}
        known = self._load(list(keys.values()))
        for prompt, key in keys.items():
            if key in known:
                answers[prompt] = Answer(known[key], usage=Usage(cached=1))
        return answers | self._ask([prompt for prompt in keys if prompt not in answers])

    def _ask(self, prompts: Sequence[Prompt]) -> dict[Prompt, Answer]:
        answers, unsaved, saved_at = {}, dict[str, float](), monotonic()
        try:
            for prompt, answer in self.backend.answer(prompts):
                answers[prompt] = answer
                if answer.yes is not None:
                    unsaved[self._key(prompt)] = answer.yes
                if monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                    self._save(unsaved)
                    unsaved, saved_at = {}, monotonic()
        finally:
            self._save(unsaved)
        return answers

    def _load(self, keys: Sequence[str]) -> dict[str, float]:
        if self._file and keys:
            return dict(_run_on_cache(self._file, _LOAD, [[key] for key in keys]))
        return self._known

    def _save(self, answers: dict[str, float]) -> None:
        if self._file and answers:
            _run_on_cache(self._file, _SAVE, answers.items())
        elif self._settings.cache is not False:
            self._known |= answers

    def _key(self, prompt: Prompt) -> str:
        asked = self.backend.identity, prompt.pair or prompt.worded(YES_OR_NO)
        return hashlib.sha256(ascii(asked).encode()).hexdigest()


client_for = cache(JudgeClient)


class ServedJudge:
    takes_pairs = False

    def __init__(self, settings: BackendSettings, budget: Budget):
        address = chat_address(settings.base_url or "", "base_url")
        key = key_for(address, settings.key_variable)
        self._server = Server("the judge", address, settings.timeout, key)
        self._settings, self._budget = settings, budget
        self._slots = Semaphore(settings.concurrency)
        self._mode = 0
        self.identity: str | None = None

    def answer(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, Answer]]:
        """Once many have failed in a row, the rest do not each wait out their retries."""
        failures: list[str] = []
        pending = {}
        for prompt in prompts:
            self._slots.acquire()
            if len(failures) >= _FAILURES_IN_A_ROW:
                self._slots.release()
                yield prompt, Answer(None, failures[-1])
            else:
                pending[in_background(self._answer_in_a_slot, prompt, failures)] = prompt
            for future in [future for future in pending if future.done()]:
                yield pending.pop(future), future.result()
        for future in as_completed(pending):
            yield pending[future], future.result()

    def _answer_in_a_slot(self, prompt: Prompt, failures: list[str]) -> Answer:
        spent: list[Usage] = []
        try:
            answer = Answer(self._ask(prompt, spent), usage=sum(spent, Usage()))
            failures.clear()
        except EnvFailure as failure:
            answer = Answer(None, str(failure), sum(spent, Usage()))
            failures.append(answer.problem)
        finally:
            self._slots.release()
        return answer

    def _ask(self, prompt: Prompt, spent: list[Usage]) -> float:
        self._budget.take_a_call()
        spent.append(Usage(calls=1))
        problem, unable = "", True
        for mode in range(self._mode, len(_MODES)):
            message = {"role": "user", "content": prompt.worded(_IN_JSON if mode else YES_OR_NO)}
            body = {"model": self._settings.model, "messages": [message], **_MODES[mode]}
            read = partial(self._read, mode, len(message["content"]), spent)
            try:
                yes = self._server.chat(read, self._settings.retries, **body)
            except Refusal as refusal:
                if refusal.status in MISCONFIGURED:
                    raise SetupError(str(refusal)) from None
                problem = str(refusal)
                continue
            problem = problem if yes is not None or not mode else _THOUGHT_TOO_LONG
            if yes is not None and not math.isnan(yes):
                self._mode = max(self._mode, mode) if unable else self._mode
                return yes
            unable = yes is None
        raise EnvFailure(problem)

    def _read(self, mode: int, characters: int, spent: list[Usage], reply: Any) -> float | None:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        served = self._settings.model, reply.get("model"), reply.get("system_fingerprint")
        self.identity = self.identity or f"{self._server.name} {served}"
        read = usage.get("prompt_tokens") or characters // 3  # a guess keeps the cap working
        spent.append(self._budget.pay(int(read), int(usage.get("completion_tokens") or 0)))
        if mode and choice.get("finish_reason") == "length":
            return None  # it thinks at length, so it is asked in the next way from now on
        return verdict_in(choice["message"]["content"]) if mode else _chance_of_yes(choice)


def verdict_in(reply: str) -> float:
    """Only an object that ends the reply, on lines of its own: not one that it quotes."""
    found = _LAST_LINE_OF_JSON.search(reply.rpartition(END_THINK)[2][-2000:].rstrip())
    if found is None:
        raise ValueError(f"no verdict ends {reply[-80:]!r}")
    return {"yes": 1.0, "no": 0.0}[json.loads(found[1])["verdict"].lower()]


def _chance_of_yes(choice: Any) -> float | None:
    """None if the server gives no log-probs, and NaN if this reply's are of other words."""
    tokens = (choice.get("logprobs") or {}).get("content")
    if not tokens or not tokens[0].get("top_logprobs"):
        return None
    mass = {"yes": 0.0, "no": 0.0}
    for entry in tokens[0]["top_logprobs"]:
        if (word := entry["token"].strip(" \n▁Ġ").lower()) in mass:
            mass[word] += math.exp(min(0.0, entry["logprob"]))
    total = sum(mass.values())
    return mass["yes"] / total if total >= _LEAST_MASS else math.nan


def _run_on_cache(path: Path, sql: str, parameters: Iterable[Sequence[Any]]) -> list[Any]:
    """The rows that `sql` gives for each set of parameters, all in one transaction."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, yes REAL)")
            return [row for values in parameters for row in database.execute(sql, values)]
    except (OSError, sqlite3.Error) as error:
        warn_once(f"Judgements are not cached, since {path} cannot be used: {error}")
        return []
