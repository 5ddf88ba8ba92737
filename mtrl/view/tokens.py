"""An episode token by token: what was only read, and what was trained."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mtrl.config.commands import TINY
from mtrl.files.cache import cache_folder
from mtrl.runs.checkpoints import run_of
from mtrl.runs.folder import CONFIG, MODEL
from mtrl.types import Turn
from mtrl.view.folders import Folder
from mtrl.view.records import Side
from mtrl.view.transcript import in_order, why_untrained

_FILE = "tokenizer.json"
_MOST_ANCESTORS = 8
_NO_TOKENIZER = "The model's tokenizer.json is not on this machine, so these are token ids."
_NO_TOKENS = "No tokens are stored, as a chat API gives none."


def tokens_of(sides: Sequence[Side], folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    tokenizers = {side.last.role: _tokenizer_of(side, folder, config) for side in sides}
    turns = []
    for count, (side, logged) in enumerate(in_order(sides)):
        turn, tokenizer = logged.turn, tokenizers[side.last.role]
        imitated = side.last.phase == "train" and not side.last.failure and turn.expert_ids
        if turn.ids:
            turns.append(
                {
                    "number": 1 + (logged.number if len(sides) == 1 else count),
                    "role": side.last.role,
                    "new_context": turn.new_context,
                    "prompt": _decoded(tokenizer, turn.prompt_ids),
                    "prompt_tokens": len(turn.prompt_ids),
                    "untrained": why_untrained(side, logged, bool(config.get("kl_coef"))),
                    "tokens": _spoken(tokenizer, turn, not side.is_the_experts(logged)),
                    "expert": _pieces(tokenizer, imitated) if imitated else [],
                }
            )
    note = _NO_TOKENS if not turns else _NO_TOKENIZER * (None in tokenizers.values())
    return {"note": note, "turns": turns}


def _spoken(tokenizer: Tokenizer | None, turn: Turn, was_sampled: bool) -> list[list[Any]]:
    """Each token's text, log-prob and advantage. One that was not sampled has only its text."""
    tokens: list[list[Any]] = [[piece] for piece in _pieces(tokenizer, turn.spoken)]
    if not was_sampled:
        return tokens
    same = [turn.advantage] * len(turn.ids)
    advantages: Sequence[float | None] = turn.token_advantages or same
    for position, *numbers in zip(turn.positions(0), turn.logprobs, advantages, strict=False):
        tokens[position] += [None if number is None else round(number, 3) for number in numbers]
    return tokens


def _pieces(tokenizer: Tokenizer | None, ids: list[int]) -> list[str]:
    """A character that is spelled over several tokens goes to the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in ids]
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, token) or "" for token in ids]
    except Exception:  # a later token has changed text that it had given already
        return [_decoded(tokenizer, [token]) for token in ids]
    pieces[-1] += _decoded(tokenizer, ids)[sum(map(len, pieces)) :]  # bytes of no whole character
    return pieces


def _decoded(tokenizer: Tokenizer | None, ids: list[int]) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return str(tokenizer.decode(ids, skip_special_tokens=False))


def _tokenizer_of(side: Side, folder: Path, config: Mapping[str, Any]) -> Tokenizer | None:
    role = side.last.role
    is_the_rival = side.last.phase.startswith("against")  # in a sweep, its budget follows
    model = config.get("against") if is_the_rival else _model_of(config, role)
    sampled = [logged.turn for logged in side.turns if len(logged.turn.ids) > 1][:3]
    for name in chain([str(folder / MODEL)], _lineage(str(model), role)):
        for path in _files_of(name, role):
            tokenizer = _load(path, path.stat().st_mtime_ns)
            if tokenizer and (name != TINY or _spells(tokenizer, sampled)):
                return tokenizer
    return None


def _model_of(config: Mapping[str, Any], role: str) -> Any:
    return (config.get("models") or {}).get(role, config.get("model"))


def _lineage(model: str, role: str) -> Iterator[str]:
    """A checkpoint has no tokenizer, but the model that its run started from has."""
    for _ in range(_MOST_ANCESTORS):
        yield model
        if not (run := run_of(model)):
            return
        yield str(run.path / MODEL)
        model = str(_model_of(Folder(run.path, CONFIG).config, role))


def _files_of(model: str, role: str) -> list[Path]:
    """Nothing is downloaded. Each environment has a tiny of its own, under a hashed name."""
    if model == TINY:
        return sorted(cache_folder().glob(f"{TINY}/*/{_FILE}"))
    if (folder := Path(model)).is_dir():
        return [path for path in (folder / role / _FILE, folder / _FILE) if path.is_file()]
    try:
        cached = try_to_load_from_cache(model, _FILE)
    except ValueError:  # it is no hub name
        return []
    return [Path(cached)] if isinstance(cached, str) else []


def _spells(tokenizer: Tokenizer, turns: Sequence[Turn]) -> bool:
    texts = [(_decoded(tokenizer, turn.spoken), turn.text) for turn in turns]
    return bool(texts) and all(text and decoded.startswith(text) for decoded, text in texts)


@lru_cache(maxsize=32)
def _load(path: Path, changed: int) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(path))
    except Exception:  # the library raises no narrower kind
        return None
