"""An evaluation's folder: its keys, its episodes' journals, and at the end its results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtrl.config import EvalConfig
from mtrl.errors import UsageError
from mtrl.files.atomic import write_atomically
from mtrl.runs.episodes import episode_record
from mtrl.runs.folder import (
    EPISODES,
    JOURNALS,
    RESULT,
    locked,
    require_empty,
    to_json,
    write_config,
)
from mtrl.runs.launch import MACHINE_KEYS, parse_keys, resumed, stored_keys
from mtrl.types import Episode

CONFIG = "eval.yaml"


def settle(
    env: str, keys: Mapping[str, Any], usual: Mapping[str, Any], out: Path | None, resume: bool
) -> EvalConfig:
    if out is None:
        if resume:
            raise UsageError("resume needs out: the folder of the evaluation to go on with")
        return EvalConfig.parse({**usual, **keys}, "eval")
    if not (out / CONFIG).is_file():
        require_empty(out)
        return parse_keys(EvalConfig, {**usual, **keys}, "eval")
    if not resume:
        raise UsageError(f"{out} already holds an evaluation; go on with --resume, or change --out")
    return resumed(
        EvalConfig, out / CONFIG, env, keys, MACHINE_KEYS | {"plot", "max_cost", "key_variable"}
    )


@contextmanager
def claimed(out: Path, env: str, config: EvalConfig) -> Iterator[None]:
    with locked(out):
        write_config(out / CONFIG, {"env": env, **stored_keys(config)})
        (out / JOURNALS).mkdir(exist_ok=True)
        yield


def write_results(
    out: Path, played: Mapping[str, Sequence[Episode]], result: Mapping[str, Any]
) -> None:
    records = (to_json(episode_record(e, name, None)) for name, own in played.items() for e in own)
    write_atomically(out / EPISODES, b"".join(records))
    write_atomically(out / RESULT, to_json(result, indent=2))
