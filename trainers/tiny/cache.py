"""Finding an environment's `tiny`, and making it the first time."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

import torch
from filelock import FileLock

from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_folder
from mtrl.files.cache import cache_folder
from mtrl.models.tensor_files import as_os_error
from mtrl.trainers.demonstrations import Demonstrations
from mtrl.trainers.tiny.network import Size
from mtrl.trainers.tiny.pretraining import ENOUGH_IMITATION, Pretraining

_log = logging.getLogger("mtrl")
_RECIPE = 1  # a run's checkpoints fit only the tokenizer and sizes that this recipe gives
_CHATS, _CHATS_IN_KEY = 1000, 64


def tiny_folder(demos: Demonstrations) -> Path:
    """A model's folder, named after the demonstrations that it is made from."""
    try:
        opening = demos.take(0, min(_CHATS_IN_KEY, demos.distinct))
    except UsageError as error:
        raise UsageError(
            f"tiny is made from demonstrations, with or without a warm-up: {error}"
        ) from None
    key = json.dumps([_RECIPE, asdict(Size()), demos.distinct, opening])
    folder = cache_folder() / "tiny" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError as error:
            raise UsageError(
                f"cannot keep tiny in {folder.parent}: {error}; set MTRL_CACHE"
            ) from None
        with lock:
            if not folder.is_dir():
                _make(demos, folder)
    return folder


def _make(demos: Demonstrations, folder: Path) -> None:
    _log.info("Making tiny for this environment. That happens once, and takes a minute or so.")
    started, threads = perf_counter(), torch.get_num_threads()
    torch.set_num_threads(1)  # rounding follows the thread count, and more would gain little
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            pretraining = Pretraining(demos.take(0, min(_CHATS, demos.distinct)), Size())
            skill = pretraining.learn_the_task()
            pretraining.lose_the_habit()
    finally:
        torch.set_num_threads(threads)
    with atomic_folder(folder) as draft, as_os_error():
        pretraining.model.save_pretrained(draft)
        pretraining.tokenizer.save_pretrained(draft)
    _log.info("Made tiny in %.0f s.", perf_counter() - started)
    if skill.imitation < ENOUGH_IMITATION:
        _log.warning(
            "At its best, tiny repeated only %.0f%% of the expert's episodes. "
            "This task may need a pretrained model.",
            100 * skill.imitation,
        )
