"""Which tasks a model has been trained on: by its run, or by the record that travels with it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mtrl import registry
from mtrl.config.groups import EnvConfig
from mtrl.errors import UsageError, warn_once
from mtrl.files.records import is_hub_name
from mtrl.runs.checkpoints import run_of
from mtrl.runs.fingerprint import Fingerprint, keys_of
from mtrl.runs.folder import TRAINED_ON, RunFolder, read_record
from mtrl.types import Task


def trained_on(models: Sequence[object]) -> set[str]:
    """The keys of the questions that any of these models may have learned from."""
    keys: set[str] = set()
    for run in filter(None, map(run_of, models)):
        if stored := Fingerprint.read(run.path):
            keys.update(stored.trained_on)
        else:
            keys |= keys_of(_training_questions(run))
    for model in filter(None, models):
        if (path := Path(str(model)).expanduser() / TRAINED_ON).is_file():
            keys.update(read_record(path).get("questions", ()))
    return keys


def _training_questions(run: RunFolder) -> list[str]:
    """For a run with no record of them: those that its config gives today."""
    config = run.read_config()
    try:
        keys = {key: config[key] for key in EnvConfig.model_fields if key in config}
        options = EnvConfig.parse(keys, str(run.path)).env_options()
        with registry.make(config.get("env", ""), **options, split="train") as env:
            tasks = env.get_wrapper_attr("tasks")
    except UsageError as error:
        warn_once(f"Warning: it is not known which tasks {run.path} trained on: {error}")
        return []
    return [task.question for task in tasks]


def fetch_the_records(models: Sequence[object]) -> list[object]:
    """A model on the hub is known by the folder that its record of tasks is downloaded to."""
    from huggingface_hub import hf_hub_download  # slow to import

    def folder_of(model: object) -> object:
        with suppress(Exception):  # most have none, and loading a model says if it cannot be had
            if isinstance(model, str) and is_hub_name(model):
                return Path(hf_hub_download(model, TRAINED_ON)).parent
        return model

    return list(map(folder_of, models))


def among(tasks: Sequence[Task], keys: set[str]) -> set[int]:
    """The numbers of the tasks whose questions have one of these keys."""
    return {n for n, task in enumerate(tasks if keys else ()) if keys_of([task.question]) <= keys}
