"""Having Docker or Podman build a task's real image, on whose files the sandbox then runs.

It follows the Engine API's specification, and is untested against a real engine.
"""

import io
import json
import os
import shutil
import stat
import tarfile
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import httpx

from mtrl.envs.sandbox.inside.files import Entry
from mtrl.envs.terminal.harbor import Unusable
from mtrl.errors import SetupError

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_NOBODY = 65534


def export(context: dict[str, Entry], root: Path, seconds: float) -> tuple[str, dict[str, str]]:
    """Put the image's files in `root`, and return its working folder and its variables."""
    scheme, _, path = (host := os.environ.get("DOCKER_HOST") or _DEFAULT_HOST).partition("://")
    if scheme != "unix":
        raise SetupError(f"DOCKER_HOST must be a socket such as {_DEFAULT_HOST}, not {scheme}")
    transport, tag = httpx.HTTPTransport(uds=path), f"mtrl-{root.stem}"
    try:
        with ExitStack() as stack:
            engine = stack.enter_context(httpx.Client(transport=transport, timeout=seconds))
            engine.base_url = httpx.URL("http://localhost")
            _build(engine, tag, context)
            config = engine.get(f"/images/{tag}/json").raise_for_status().json()["Config"]
            made = engine.post("/containers/create", json={"Image": tag, "Cmd": ["true"]})
            container = f"/containers/{made.raise_for_status().json()['Id']}"
            stack.callback(engine.delete, container, params={"v": 1})
            archive = stack.enter_context(TemporaryFile(dir=root.parent))
            with engine.stream("GET", f"{container}/export") as response:
                archive.writelines(response.raise_for_status().iter_bytes())
            archive.seek(0)
            _extract(archive, root)
    except httpx.ReadTimeout:
        raise Unusable(f"its build was silent for {seconds:g} s") from None
    except (httpx.HTTPError, tarfile.TarError, json.JSONDecodeError) as error:
        raise SetupError(
            f"images=docker needs Docker or Podman at {host}, or at DOCKER_HOST: {error}"
        ) from None
    pairs = (variable.partition("=") for variable in config.get("Env") or ())
    return config.get("WorkingDir") or "/", {name: value for name, _, value in pairs}


def _build(engine: httpx.Client, tag: str, context: dict[str, Entry]) -> None:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, entry in context.items():
            member = tarfile.TarInfo(path)
            member.mode, member.mtime = stat.S_IMODE(entry.mode), entry.mtime_ns // 10**9
            if stat.S_ISDIR(entry.mode):
                member.type = tarfile.DIRTYPE
            elif stat.S_ISLNK(entry.mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(entry.data)
            else:
                member.size = len(entry.data)
            archive.addfile(member, io.BytesIO(entry.data))
    response = engine.post(
        "/build",
        params={"t": tag, "forcerm": 1},
        headers={"Content-Type": "application/x-tar"},
        content=packed.getvalue(),
    )
    # A Dockerfile that cannot be parsed gets an error status, and a failing step a late event.
    events: list[Any] = [json.loads(line) for line in response.content.splitlines() if line.strip()]
    for event in events:
        if cause := (event if response.is_error else event.get("errorDetail", {})).get("message"):
            raise Unusable(f"its build fails: {cause[:200]}")
    response.raise_for_status()


def _extract(stream: IO[bytes], root: Path) -> None:
    """An image's links point anywhere, so it writes only into folders that it has made itself."""
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    folders, regular = {root}, set[Path]()
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            path, linked = (root / name.lstrip("/") for name in (member.name, member.linkname))
            if path.parent not in folders or path.name == ".." or os.path.lexists(path):
                continue
            if member.issym():
                path.symlink_to(member.linkname)
            elif member.islnk() and linked in regular:
                path.hardlink_to(linked)
            elif member.isdir():
                path.mkdir()
                path.chmod(member.mode & 0o1777 | 0o700)
                folders.add(path)
            elif member.isreg() and (content := archive.extractfile(member)):
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(member.mode & 0o777)
                os.utime(path, (member.mtime, member.mtime))
                regular.add(path)
    if os.geteuid() == 0:  # the sandbox's root is then nobody
        for path in (root, *(child for folder in folders for child in folder.iterdir())):
            os.lchown(path, _NOBODY, _NOBODY)
