"""Deciding where a run goes and what its config is, before any model loads."""

import shutil
from collections.abc import Callable, Container, Mapping
from importlib.util import find_spec
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from mtrl import registry
from mtrl.config.commands import TINY, ModelConfig, TrainConfig, merge_keys, with_defaults
from mtrl.config.groups import SamplerKeys
from mtrl.config.objects import require_objects, storable
from mtrl.errors import UsageError, warn_once
from mtrl.files.cache import is_the_same_copy
from mtrl.files.records import is_url
from mtrl.redaction import is_the_same, redacted
from mtrl.runs.folder import CONFIG, JOURNALS, RunFolder, read_config
from mtrl.runs.migrations import resumed_config
from mtrl.runtime.launcher import Ranks, rank_count

_PATH_KEYS = ("model", "data", "test_data", "corpus", "demos", "teacher")
_LEFT_TO_MTRL = [("tool_format", "auto"), ("sft_learning_rate", None)]
_LEFT_TO_MTRL += [("imitation", None), ("task_sampler", None)]
"""They were settled when the run began."""
_URL_KEYS = ("corpus", "vllm_url", "sglang_url", "base_url", "against_url", "teacher")
_MAY_HOLD_OBJECTS = {"data", "test_data", "options", "task_sampler"}
_Keys = TypeVar("_Keys", bound=ModelConfig)
MACHINE_KEYS = {
    "log_to",
    "device",
    "prefix_tree",
    "parallel_episodes",
    "kv_cache_gb",
    "micro_batch_tokens",
    "checkpoint_seconds",
    "gradient_checkpointing",
    "fsdp",
    "env_workers",
    "ray_address",
    *SamplerKeys.model_fields,
}
"""They change how a result is computed, not what is trained, and so may differ on resuming."""


def resolve_config(
    env: str,
    keys: Mapping[str, Any],
    out: Path | None,
    resume: bool,
    config_class: Callable[[str], type[TrainConfig]],
) -> tuple[RunFolder, TrainConfig]:
    """Resuming keeps the saved config, and refuses settings that would make it another run.

    `config_class` takes the name of a trainer, which may have settings of its own.
    """
    given = with_defaults(registry.require(env).train, keys)
    trainer = absolute_trainer(
        str(given.get("trainer", TrainConfig.model_fields["trainer"].default))
    )
    run = RunFolder(out.expanduser() if out else default_folder(env, trainer, resume))
    if not (resume and run.is_run):
        config = parse_keys(config_class(trainer), given, "train")
        if rank_count() == 1:  # ranks must fail together, in agree_on_resuming
            run.require_unused()
        note_a_new_start(run.path, resume)
        return run, config

    kind = config_class(str(run.read_config().get("trainer", trainer)))
    return run, resumed(
        kind, run.path / CONFIG, env, keys, MACHINE_KEYS | {"steps", "token_budget"}
    )


def agree_on_resuming(
    folder: Path, resumes: bool, ranks: Ranks, require_unused: Callable[[], None]
) -> None:
    """Each machine may have a folder of its own, with the journals of some earlier run."""
    if len(set(ranks.gather(resumes))) > 1:
        raise UsageError(f"{folder}: the ranks must all see this folder to resume")
    if not resumes and rank_count() > 1:
        ranks.once(require_unused)
        shutil.rmtree(folder / JOURNALS, ignore_errors=True)  # the first rank sees none
        ranks.gather(None)


def note_a_new_start(folder: Path, resume: bool) -> None:
    """A job script gives --resume from its first start, but so may a person who mistyped."""
    if resume:
        warn_once(f"Note: there is nothing to resume in {folder}, so it starts from the beginning.")


def resumed(
    kind: type[_Keys], path: Path, env: str, keys: Mapping[str, Any], may_change: Container[str]
) -> _Keys:
    """The config saved at `path`, with those of `keys` that leave it the same experiment."""
    saved = resumed_config(read_config(path), path, kind.model_fields)
    if (saved_env := saved.pop("env", None)) != env:
        raise UsageError(f"cannot resume {path.parent}: it is of {saved_env}, not {env}")
    before = stored_keys(kind.parse(saved, str(path)))
    keys = {name: value for name, value in keys.items() if (name, value) not in _LEFT_TO_MTRL}
    config = parse_keys(kind, merge_keys(saved, keys), "resume")
    for key, value in stored_keys(config).items():
        moved_server = key in _URL_KEYS and is_url(value) and is_url(before.get(key))
        same_copy = key == "model" and is_the_same_copy(before[key], value)
        if not (is_the_same(before[key], value) or key in may_change or moved_server or same_copy):
            raise UsageError(
                f"cannot resume {path.parent}: its {key} is {before[key]}, not {value}"
            )
    require_objects(dict(config))
    return config


def stored_keys(config: ModelConfig) -> dict[str, Any]:
    """Every key, so that a later change of default cannot alter the run; but no secret."""
    keys = config.model_dump(mode="json", exclude=_MAY_HOLD_OBJECTS)
    keys = {name: keys[name] if name in keys else storable(value) for name, value in config}
    for key in _URL_KEYS:
        if is_url(keys.get(key)):
            url = urlsplit(keys[key])
            keys[key] = url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
    return {name: redacted(value) for name, value in keys.items()}


def parse_keys(kind: type[_Keys], keys: Mapping[str, Any], where: str) -> _Keys:
    """Local paths become absolute, so that a run resumes from any working folder."""
    config = kind.parse(keys, where)
    paths: dict[str, Any] = {
        key: _absolute(value)
        for key in _PATH_KEYS
        if (value := getattr(config, key, None)) and isinstance(value, str)
    }
    if getattr(config, "teacher", None) == TINY:
        del paths["teacher"]
    if config.model == TINY or getattr(config, "base_url", None):
        del paths["model"]
    paths["models"] = {role: m if m == TINY else _absolute(m) for role, m in config.models.items()}
    if isinstance(config, TrainConfig):
        paths["trainer"] = absolute_trainer(config.trainer)
    return config.model_copy(update=paths)


def absolute_trainer(trainer: str) -> str:
    """A module in the working folder counts as a file: the command's path lacks that folder."""
    source, _, name = trainer.rpartition(":")
    local = Path(f"{source.replace('.', '/')}.py")
    top = source.partition(".")[0]
    if top.isidentifier() and local.is_file() and find_spec(top) is None:
        source = str(local)
    return f"{_absolute(source)}:{name}" if source.endswith(".py") else trainer


def _absolute(text: str) -> str:
    path = Path(text).expanduser()
    return str(path.resolve()) if path.exists() else text


def default_folder(env: str, title: str, resume: bool) -> Path:
    """The first free `runs/ENV-TITLE-N`; when resuming, the last one taken."""
    names = "+".join(name.rpartition("/")[2] for name in registry.members_of(env) or [env])
    stem = f"{names}-{title.rpartition(':')[2]}"
    free = next(n for n in count(1) if not Path("runs", f"{stem}-{n}").exists())
    return Path("runs", f"{stem}-{max(free - 1, 1) if resume else free}")


def base_models_beside(out: str | PathLike[str] | None) -> Path:
    """Where the runs in one folder keep the models that they were given as objects."""
    return (Path(out).expanduser().resolve().parent if out else Path("runs")) / "base-models"
