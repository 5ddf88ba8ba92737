"""The snapshot with which a task begins. It is built once, so that a resume gets the same files."""

import hashlib
import shlex
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath

from filelock import FileLock

from mtrl.envs.sandbox.inside import files
from mtrl.envs.sandbox.inside.files import Entry, Snapshot
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.local_shell import bare_system
from mtrl.envs.sandbox.shell import VERSION, Shell
from mtrl.envs.terminal.dockerfile import CONTEXT, commands_of
from mtrl.envs.terminal.harbor import HarborTask, Unusable, files_in, text_of, with_files
from mtrl.files.atomic import write_atomically
from mtrl.files.cache import cache_folder

MUCH_OUTPUT = 16 << 20
"""In bytes, for a task's own scripts, whose output no model reads."""


def cached(kind: str, *key: object) -> Path:
    (folder := cache_folder() / "terminal" / kind).mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(ascii((VERSION, key)).encode()).hexdigest()[:32]


def exporting(variables: Mapping[str, str]) -> str:
    return "".join(f"export {shlex.quote(f'{k}={v}')}\n" for k, v in variables.items())


@lru_cache(maxsize=64)
def image_of(task: HarborTask, options: ShellOptions) -> Snapshot:
    """Tasks with the same environment share one."""
    context, commands = _context_of(task.folder / "environment"), list(_commands_of(task))
    contents = [(path, e.mode, hashlib.sha256(e.data).digest()) for path, e in context.items()]
    path = cached("images", commands, contents, options.network, sorted(bare_system().items()))
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            image = _built(task, options, context, commands)
            write_atomically(path, zlib.compress(files.pack({"version": VERSION}, image), 1))
    return _stored(path)


@lru_cache(maxsize=16)
def _stored(path: Path) -> Snapshot:
    return files.apply({}, files.unpack(zlib.decompress(path.read_bytes()))[1])


def _commands_of(task: HarborTask) -> Iterator[tuple[str, str]]:
    if (dockerfile := task.folder / "environment/Dockerfile").exists():
        yield from commands_of(text_of(dockerfile))
    environment = task.config.environment
    if folder := shlex.quote(environment.workdir) if environment.workdir else None:
        yield "workdir", f"mkdir -p -- {folder} && cd -- {folder}"
    yield "env", f"{exporting(environment.variables)}mkdir -p /logs/agent; rm -r {CONTEXT}"


def _context_of(folder: Path) -> dict[str, Entry]:
    """Without what its .dockerignore names."""
    ignore = folder / ".dockerignore"
    rules = [line.strip() for line in text_of(ignore).split("\n")] if ignore.exists() else []

    def is_kept(path: PurePosixPath) -> bool:
        matching = (
            r for r in reversed(rules) if any(_matches(p, r) for p in (path, *path.parents))
        )
        return next(matching, "!").startswith("!")

    return {path: entry for path, entry in files_in(folder).items() if is_kept(PurePosixPath(path))}


def _matches(path: PurePosixPath, rule: str) -> bool:
    pattern = PurePosixPath(rule.removeprefix("!").strip("/"))
    if "**" in rule:
        return fnmatchcase(f"/{path}", f"/{pattern}".replace("/**/", "*/"))
    return 0 < len(pattern.parts) == len(path.parts) and fnmatchcase(str(path), str(pattern))


def _built(
    task: HarborTask,
    options: ShellOptions,
    context: dict[str, Entry],
    commands: list[tuple[str, str]],
) -> Snapshot:
    seconds = task.config.environment.build_timeout_sec
    with closing(Shell(options, [task.folder.parent, cache_folder()])) as shell:
        shell.restore(with_files(bare_system() | {CONTEXT: files.FOLDER}, CONTEXT, context))
        for line, command in commands:
            ran = shell.run(command, max_seconds=seconds, max_output_bytes=MUCH_OUTPUT)
            if ran.status:
                raise Unusable(f"its build fails at {line[:60]!r}: {ran.last_words}")
        return shell.snapshot
