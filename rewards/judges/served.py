"""A judge behind an OpenAI-compatible server."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from functools import partial
from threading import Semaphore
from typing import Any

from mtrl.actions import END_THINK
from mtrl.background import in_background
from mtrl.errors import EnvFailure, SetupError
from mtrl.rewards.judges.budget import Budget
from mtrl.rewards.judges.prompts import YES_OR_NO, Answer, Prompt
from mtrl.rewards.judges.settings import BackendSettings
from mtrl.servers import MISCONFIGURED, Refusal, Server, chat_address
from mtrl.types import Usage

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
_WAYS: tuple[dict[str, Any], ...] = (
    {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20},
    {"max_tokens": 1024, "temperature": 0, "response_format": _FORMAT},
    {"max_completion_tokens": 4096},  # all that a reasoning model takes
)
"""Of asking, best first. A server that cannot do one is asked in the next from then on."""
_LAST_LINE_OF_JSON = re.compile(r"(?:^|\n)\s*(\{[^{}]*\})\s*(?:```)?\s*$")
_LEAST_MASS = 0.1  # of yes and no together; with less, the model was about to say something else
_FAILURES_IN_A_ROW = 16


class ServedJudge:
    takes_pairs = False

    def __init__(self, settings: BackendSettings, budget: Budget):
        address = chat_address(settings.base_url or "", "base_url")
        key = os.environ.get(settings.key_variable)
        self._server = Server("the judge", address, settings.timeout, key)
        self._settings, self._budget = settings, budget
        self._seats = Semaphore(settings.concurrency)
        self._way = 0
        self.identity = f"{address} {settings.model}"

    def answer(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, Answer]]:
        """Once many have failed in a row, the rest do not each wait out their retries."""
        failures: list[str] = []
        pending = {}
        for prompt in prompts:
            self._seats.acquire()
            if len(failures) >= _FAILURES_IN_A_ROW:
                self._seats.release()
                yield prompt, Answer(None, failures[-1])
            else:
                pending[in_background(self._answer_in_a_seat, prompt, failures)] = prompt
            for future in [future for future in pending if future.done()]:
                yield pending.pop(future), future.result()
        for future in as_completed(pending):
            yield pending[future], future.result()

    def _answer_in_a_seat(self, prompt: Prompt, failures: list[str]) -> Answer:
        spent: list[Usage] = []
        try:
            answer = Answer(self._ask(prompt, spent), usage=sum(spent, Usage()))
            failures.clear()
        except EnvFailure as failure:
            answer = Answer(None, str(failure), sum(spent, Usage()))
            failures.append(answer.problem)
        finally:
            self._seats.release()
        return answer

    def _ask(self, prompt: Prompt, spent: list[Usage]) -> float:
        self._budget.take_a_call()
        spent.append(Usage(calls=1))
        problem, unable = "", True
        for way in range(self._way, len(_WAYS)):
            message = {"role": "user", "content": prompt.worded(_IN_JSON if way else YES_OR_NO)}
            body = {"model": self._settings.model, "messages": [message], **_WAYS[way]}
            read = partial(self._read, way, len(message["content"]), spent)
            try:
                yes = self._server.chat(read, self._settings.retries, **body)
            except Refusal as refusal:
                if refusal.status in MISCONFIGURED:
                    raise SetupError(str(refusal)) from None
                problem = str(refusal)
                continue
            if yes is not None and not math.isnan(yes):
                self._way = max(self._way, way) if unable else self._way
                return yes
            unable = yes is None
        raise EnvFailure(problem)

    def _read(self, way: int, characters: int, spent: list[Usage], reply: Any) -> float | None:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        read = usage.get("prompt_tokens") or characters // 3  # a guess keeps the cap working
        spent.append(self._budget.pay(int(read), int(usage.get("completion_tokens") or 0)))
        return verdict_in(choice["message"]["content"]) if way else _chance_of_yes(choice)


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
