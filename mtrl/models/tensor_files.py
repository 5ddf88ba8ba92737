"""Named tensors on disk."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mtrl.errors import UsageError


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    with as_os_error():
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is damaged ({error}); remove that checkpoint's folder") from None


@contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors reports a full disk with an error class of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error
