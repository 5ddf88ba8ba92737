"""A model that the user has loaded. A run starts from a copy on disk, and leaves theirs alone.

Resuming, servers, ranks and the workers of a comparison then load it like any other model.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from peft import PeftModel, get_peft_model_state_dict
from transformers import PreTrainedModel

from mtrl.errors import UsageError
from mtrl.files.atomic import atomic_folder
from mtrl.files.cache import cache_folder
from mtrl.models.loading import as_os_error, load_model, load_tokenizer, save_tensors
from mtrl.runs.folder import TRAINED_ON
from mtrl.runs.trained_tasks import fetch_the_records


def saved_copy(model: Any, tokenizer: Any, home: Path | None = None) -> str:
    """A run's adapter needs its base model for good, so a run gives a `home` outside the cache."""
    home = (home or cache_folder() / "models").resolve()
    if isinstance(model, str | PathLike):
        model = load_model(fspath(model), "auto")
    if not isinstance(model, PreTrainedModel | PeftModel):
        raise UsageError(
            f"model must be a name, a folder, or a model of transformers or PEFT, not {model!r:.60}"
        )
    if tokenizer is None and not model.name_or_path:
        raise UsageError("this model was not loaded from anywhere, so give its tokenizer too")
    if tokenizer is None:
        tokenizer = load_tokenizer(model.name_or_path, model.name_or_path)
    if not hasattr(tokenizer := getattr(tokenizer, "tokenizer", tokenizer), "get_vocab"):
        raise UsageError(f"tokenizer must be one of transformers, not {tokenizer!r:.60}")
    if not isinstance(model, PeftModel):
        return _save_model(model, model.state_dict(), tokenizer, home)

    base, config = model.get_base_model(), deepcopy(model.active_peft_config)
    config.base_model_name_or_path = _save_model(base, _frozen_weights(model), tokenizer, home)
    weights = get_peft_model_state_dict(model, adapter_name=model.active_adapter)

    def write(folder: Path) -> None:
        config.save_pretrained(folder)
        save_tensors(weights, folder / "adapter_model.safetensors")

    settings = {k: sorted(v) if isinstance(v, set) else v for k, v in config.to_dict().items()}
    return _cached(weights, [settings], write, home)


def _frozen_weights(model: Any) -> dict[str, Any]:
    if any(getattr(module, "merged", False) for module in model.modules()):
        raise UsageError("the adapter is merged in place: give model.merge_and_unload() instead")
    theirs = (model.base_model.prefix, ".modules_to_save.")
    return {
        name.replace(".base_layer.", ".").replace(".original_module.", "."): weights
        for name, weights in model.get_base_model().state_dict().items()
        if not any(mark in name for mark in theirs)
    }


def _save_model(model: Any, weights: dict[str, Any], tokenizer: Any, home: Path) -> str:
    def write(folder: Path) -> None:
        model.save_pretrained(folder, state_dict=dict(weights))
        tokenizer.save_pretrained(folder)
        _copy_its_record(model.name_or_path, folder)

    # Saving writes the last two into the config, which would give the same model a new name.
    config = model.config.to_diff_dict() | {"architectures": None, "dtype": None}
    about = [sorted(config.items()), model.generation_config.eos_token_id, tokenizer.chat_template]
    about += [tokenizer.special_tokens_map, sorted(tokenizer.get_vocab().items())]
    return _cached(weights, about, write, home)


def _copy_its_record(source: str, folder: Path) -> None:
    for found in fetch_the_records([source] if source else []):
        if (record := Path(str(found)) / TRAINED_ON).is_file():
            shutil.copyfile(record, folder / TRAINED_ON)


def _cached(
    weights: Mapping[str, Any], about: Iterable[Any], write: Callable[[Path], None], home: Path
) -> str:
    digest = hashlib.sha256(ascii(list(about)).encode())
    for name, tensor in weights.items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    folder = home / digest.hexdigest()[:24]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            logging.getLogger("mtrl").warning("Note: a copy of the model is saved in %s.", folder)
            with atomic_folder(folder) as draft, as_os_error():
                write(draft)
    return str(folder)
