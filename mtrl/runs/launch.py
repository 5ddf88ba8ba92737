"""Settling where a run goes and what its config is, before any model loads."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mtrl import registry
from mtrl.config import TrainConfig, merge_keys
from mtrl.errors import UsageError
from mtrl.files.records import is_url
from mtrl.runs.folder import CONFIG, RunFolder

_PATH_KEYS = ("model", "data", "corpus", "demos")
_MAY_CHANGE_ON_RESUME = {
    "steps",
    "device",
    "prefix_tree",
    "parallel_episodes",
    "micro_batch_tokens",
    "checkpoint_seconds",
}


def settle(
    env: str, keys: Mapping[str, Any], out: Path | None, resume: bool
) -> tuple[RunFolder, TrainConfig]:
    """Resuming keeps the saved config, and refuses keys that would make it another run."""
    config = _parse(merge_keys(registry.require(env).train, keys))
    run = RunFolder(out.expanduser() if out else _default_folder(env, config.trainer, resume))
    if not (resume and run.is_run):
        run.require_unused()
        return run, config

    saved = run.read_config()
    if (saved_env := saved.pop("env", None)) != env:
        raise UsageError(f"cannot resume {run.path}: it trains {saved_env}, not {env}")
    before = stored_keys(TrainConfig.parse(saved, str(run.path / CONFIG)))
    config = _parse(merge_keys(saved, keys))
    for key, value in stored_keys(config).items():
        moved_server = key == "corpus" and is_url(value) and is_url(before[key])
        if value != before[key] and key not in _MAY_CHANGE_ON_RESUME and not moved_server:
            raise UsageError(f"cannot resume {run.path}: its {key} is {before[key]}, not {value}")
    return run, config


def stored_keys(config: TrainConfig) -> dict[str, Any]:
    """Every key, so that a later change of default cannot alter the run; but no URL's secrets."""
    keys = config.model_dump(mode="json")
    if is_url(keys["corpus"]):
        url = urlsplit(keys["corpus"])
        keys["corpus"] = url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
    return keys


def _parse(keys: Mapping[str, Any]) -> TrainConfig:
    """Local paths become absolute, so that a run resumes from any working folder."""
    config = TrainConfig.parse(keys, "train")
    paths = {key: Path(v).expanduser() for key in _PATH_KEYS if (v := getattr(config, key))}
    return config.model_copy(update={k: str(p.resolve()) for k, p in paths.items() if p.exists()})


def _default_folder(env: str, trainer: str, resume: bool) -> Path:
    """The first free `runs/ENV-TRAINER-N`; when resuming, the last one taken."""
    stem = f"{env.rpartition('/')[2]}-{trainer}"
    free = next(n for n in count(1) if not Path("runs", f"{stem}-{n}").exists())
    return Path("runs", f"{stem}-{max(free - 1, 1) if resume else free}")
