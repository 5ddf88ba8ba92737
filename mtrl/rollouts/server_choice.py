"""Which server a run samples on, if any, and which GPUs that server gets."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mtrl.config import SamplerKeys
from mtrl.errors import SetupError, UsageError
from mtrl.rollouts.inference import InferenceClient
from mtrl.rollouts.sglang import SGLang
from mtrl.rollouts.vllm import VLLM

_KINDS: dict[str, type[InferenceClient]] = {"vllm": VLLM, "sglang": SGLang}
_START_KEYS = ("server_program", "server_args", "server_gpus")


@dataclass(frozen=True)
class Gpus:
    """Those of the first rank's machine, as CUDA_VISIBLE_DEVICES names them."""

    training: Sequence[str] = ()
    spare: Sequence[str] = ()

    @classmethod
    def visible(cls, count: int, training: Sequence[int]) -> "Gpus":
        """From torch's count of them, and its numbers for those that a rank trains on."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in listed.split(",")] if listed else range(count)
        spare = [number for number in range(count) if number not in training]
        return cls([str(names[n]) for n in training], [str(names[n]) for n in spare])

    def for_server(self, wanted: int | None, heads: Sequence[int]) -> Sequence[str]:
        """Spare ones if there are any. Tensor parallelism must divide each count of `heads`."""
        if wanted:
            return self.spare[:wanted]
        usable = self.spare if self.spare and wanted is None else self.training
        count = 1
        while 2 * count <= len(usable) and all(number % (2 * count) == 0 for number in heads):
            count *= 2
        return usable[:count]


@dataclass(frozen=True)
class ServerChoice:
    kind: type[InferenceClient]
    url: str | None = None
    """The user's own server. Without one, mtrl starts `program`."""
    program: str = ""
    gpus: Gpus = Gpus()
    may_fall_back: bool = False


def choose_server(
    config: SamplerKeys, gpus: Gpus, obstacle: str | None, helps: bool
) -> ServerChoice | None:
    """None means the built-in sampler.

    `obstacle` says why the run cannot use a server, and `helps` whether `auto` should take one.
    """
    choice = _choice(config, gpus, obstacle, helps)
    if choice is None or choice.url:
        for key in _START_KEYS:
            if getattr(config, key) is not None:
                logging.getLogger("mtrl").warning(
                    "Note: %s has no effect, because this run starts no server.", key
                )
    elif (config.server_gpus or 0) > len(gpus.spare):
        raise UsageError(
            f"server_gpus: it is {config.server_gpus}, but the number of GPUs that no rank "
            f"trains on is {len(gpus.spare)}"
        )
    return choice


def _choice(
    config: SamplerKeys, gpus: Gpus, obstacle: str | None, helps: bool
) -> ServerChoice | None:
    name, url = config.running_server or (config.sampler, None)
    is_auto = name == "auto"
    if name == "local" or (is_auto and (obstacle or not helps or not gpus.training)):
        return None
    if obstacle:
        raise UsageError(f"{f'{name}_url' if url else f'sampler {name}'}: {obstacle}")
    kind = VLLM if is_auto else _KINDS[name]
    if url:
        return ServerChoice(kind, url)
    program = _find(config.server_program or kind.program) if os.name == "posix" else None
    if program:
        return ServerChoice(kind, None, program, gpus, may_fall_back=is_auto)
    if os.name != "posix" and not is_auto:
        raise SetupError(f"sampler {name}: mtrl cannot start a server on Windows; give {name}_url")
    if config.server_program:
        raise SetupError(f"server_program: {config.server_program} is not a program that can run")
    if not is_auto:
        raise SetupError(
            f"sampler {name}: the program {name} is not on the PATH; install {kind.title}, "
            "or name its program in server_program"
        )
    return None


def _find(program: str) -> str | None:
    """mtrl's own virtual environment counts, also when it is not activated."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    found = shutil.which(os.path.expanduser(program), path=os.pathsep.join(folders))  # noqa: PTH111
    return found and str(Path(found).absolute())
