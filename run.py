#!/usr/bin/env python3
"""Run mtrl from a checkout, installing it into `.venv` first if need be.

python3 run.py train mtrl/search-qa    any mtrl command
python3 run.py test                    the tests; further arguments go to pytest
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = Path(os.environ.get("MTRL_VENV") or ROOT / ".venv").resolve()
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
CPU_TORCH = "torch==2.13.0+cpu"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
SIGNS_OF_EXTRAS = {"trl-grpo", "trl-mt-grpo", "trl-sft", "tensorboard", "wandb", "e2b"}
SIGNS_OF_EXTRAS |= {"verifiers", "reasoning-gym", "textarena", "openenv", "mcp"}


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an old Python meets first)
        sys.exit("mtrl needs Python 3.11 or later.")
    testing = arguments[:1] == ["test"]
    wants_an_extra = any(sign in word for word in arguments for sign in SIGNS_OF_EXTRAS)
    extras = ["all"] * wants_an_extra + ["textworld"] * ("mtrl/textworld" in arguments)
    install("dev" if testing else ",".join(extras))
    if testing:
        os.chdir(ROOT)
    command = [PYTHON, "-m", *(["pytest", *arguments[1:]] if testing else ["mtrl", *arguments])]
    if os.name == "nt":  # where exec would return to the prompt at once
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)


def install(extra: str) -> None:
    wanted = (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)
    stamp = VENV / f"mtrl-{extra}-{hashlib.sha256(wanted).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV}; this happens once.", file=sys.stderr)
    make_venv()
    pip(["--editable", f"{ROOT}[{extra}]" if extra else str(ROOT)])
    stamp.touch()


def make_venv() -> None:
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    # On Linux, PyPI's torch brings several GB of CUDA libraries.
    if sys.platform == "linux" and not has_nvidia_gpu() and not has_torch():
        pip([CPU_TORCH], ["--index-url", CPU_INDEX, CPU_TORCH])


def has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


def has_torch() -> bool:
    return (
        subprocess.run([PYTHON, "-m", "pip", "show", "torch"], capture_output=True).returncode == 0
    )


def pip(*attempts: list[str]) -> None:
    """Install by the first attempt that works."""
    # Most modules are never imported, so leave compiling to Python if it keeps the result.
    compiling = "--compile" if sys.dont_write_bytecode else "--no-compile"
    for attempt in attempts:
        command = [PYTHON, "-m", "pip", "install", "--quiet", compiling, *attempt]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 0:
            return
    sys.exit(f"{done.stderr}\nThe installation failed: {' '.join(command)}")


if __name__ == "__main__":
    main(sys.argv[1:])
