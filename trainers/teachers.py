"""The teacher of `distill`: a model in this process, or behind a vLLM or SGLang server."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import isfinite
from typing import Any, Protocol

import torch

from mtrl.config.commands import ModelConfig, TrainConfig
from mtrl.errors import UsageError
from mtrl.files.records import is_url
from mtrl.models.policy import Policy
from mtrl.models.sources import load_policy
from mtrl.rows import Row
from mtrl.runtime.servers import Server, served_model
from mtrl.sampling.servers.client import RETRIES

KEY_VARIABLE = "MTRL_TEACHER_API_KEY"
_REQUESTS_AT_ONCE, _TIMEOUT_SECONDS = 16, 600
_PROBED_TOKENS = 256


class Teacher(Protocol):
    def logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        """Of each row's trained tokens, at temperature 1."""

    def close(self) -> None: ...


def load_teacher(env: str, config: TrainConfig, student: Policy) -> Teacher:
    """It is refused unless it reads token ids as the student does."""
    if not config.teacher:
        raise UsageError(
            "distill needs the setting teacher: a hub name, a model's folder, a run's folder, or "
            "http://localhost:8000/v1#model"
        )
    kind = ServedTeacher if is_url(config.teacher) else LocalTeacher
    return kind(env, config, student)


def _another_tokenizer(teacher: str, difference: str) -> UsageError:
    return UsageError(
        f"the teacher {teacher} has another tokenizer than the model ({difference}), so it cannot "
        "grade the model's tokens. Choose one of the same family, or train sft on its episodes"
    )


class LocalTeacher:
    def __init__(self, env: str, config: TrainConfig, student: Policy):
        keys = {key: getattr(config, key) for key in ModelConfig.model_fields}
        keys |= {"model": config.teacher, "models": {}, "load_in_4bit": False}
        self._policy = load_policy(env, ModelConfig.model_construct(**keys))
        self._max_tokens = config.micro_batch_tokens or self._policy.pass_tokens
        ours, theirs = student.tokenizer.get_vocab(), self._policy.tokenizer.get_vocab()
        if differing := sorted(token for token in ours if theirs.get(token) != ours[token]):
            difference = f"{len(differing):,} tokens differ, such as {differing[0]!r}"
            raise _another_tokenizer(str(config.teacher), difference)

    @torch.no_grad()
    def logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        limit, longest = self._policy.max_positions, max((len(row.ids) for row in rows), default=0)
        if limit and longest > limit:
            raise UsageError(
                f"the teacher takes {limit:,} tokens, and an episode has {longest:,}; "
                "lower max_context_tokens"
            )
        found: dict[int, list[float]] = {}
        for batch, outputs, _ in self._policy.outputs(rows, 1.0, self._max_tokens) if rows else ():
            pieces = outputs.split([len(row.positions) for row in batch])
            found |= {id(row): piece.tolist() for row, piece in zip(batch, pieces, strict=True)}
        return [found[id(row)] for row in rows]

    def close(self) -> None:
        """It holds nothing but memory."""


class ServedTeacher:
    """It echoes the log-probs of a prompt of token ids, through /v1/completions."""

    def __init__(self, env: str, config: TrainConfig, student: Policy):
        address, self._model = served_model(str(config.teacher), "teacher")
        address = address.copy_with(path=address.path.removesuffix("/v1"))
        key, self._ranks = os.environ.get(KEY_VARIABLE), student.ranks
        self._server = Server("the teacher at", address, _TIMEOUT_SECONDS, key)
        self._require_the_tokenizer(student)

    def logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        def ask_for_all() -> list[list[float]]:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
                return list(threads.map(self._grade, rows))

        return self._ranks.once(ask_for_all)

    def close(self) -> None:
        self._server.close()

    def _grade(self, row: Row) -> list[float]:
        def read(reply: Any) -> list[float]:
            echoed = reply["choices"][0]["logprobs"]["token_logprobs"]
            if len(echoed) != len(row.ids) + 1:
                raise ValueError(f"{len(echoed)} log-probs for a prompt of {len(row.ids)} tokens")
            logprobs = [float(echoed[position]) for position in row.positions]
            if not all(map(isfinite, logprobs)):
                raise ValueError("a log-prob is not finite")
            return logprobs

        request = {"model": self._model, "prompt": row.ids, "echo": True, "logprobs": 1}
        request |= {"max_tokens": 1, "temperature": 1.0}
        return self._server.send("/v1/completions", request, read, RETRIES)

    def _require_the_tokenizer(self, student: Policy) -> None:
        """A server shows no vocabulary, so it is given a text made of tokens from all over ours."""
        size, renderer = len(student.tokenizer), student.renderer
        sample = [*range(0, size, max(1, size // _PROBED_TOKENS)), *sorted(renderer.end_ids)]
        text = renderer.decode(sample)
        request = {"model": self._model, "prompt": text, "add_special_tokens": False}
        theirs = self._server.send("/tokenize", request, lambda reply: reply["tokens"], RETRIES)
        if theirs != renderer.encode(text):
            self.close()
            raise _another_tokenizer(self._model, "it splits a test text into other tokens")
