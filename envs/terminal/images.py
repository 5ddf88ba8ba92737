"""The snapshot with which a task begins. It is built once, so that a resume gets the same files."""

import hashlib
import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from stat import S_IFREG

from filelock import FileLock

from mtrl.envs.sandbox.inside import files
from mtrl.envs.sandbox.inside.files import Entry, Snapshot
from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.local_shell import bare_system
from mtrl.envs.sandbox.shell import VERSION, Shell
from mtrl.envs.terminal import engine
from mtrl.envs.terminal.dockerfile import CONTEXT, commands_of
from mtrl.envs.terminal.harbor import HarborTask, Unusable, files_in, text_of, with_files
from mtrl.files.atomic import write_atomically
from mtrl.files.cache import cache_folder

MUCH_OUTPUT = 16 << 20
"""In bytes, for a task's own scripts, whose output no model reads."""


def cached(kind: str, *key: object) -> Path:
    (folder := cache_folder() / "terminal" / kind).mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(ascii((VERSION, key)).encode()).hexdigest()[:32]


def exporting(variables: Mapping[str, str], folder: str | None = None) -> str:
    """Lines that set the variables, and perhaps the working folder."""
    lines = [f"export {shlex.quote(f'{name}={value}')}\n" for name, value in variables.items()]
    if folder:
        lines.append("mkdir -p -- {0} && cd -- {0}\n".format(shlex.quote(folder)))
    return "".join(lines)


@lru_cache(maxsize=64)
def image_of(task: HarborTask, options: ShellOptions) -> Snapshot:
    """Tasks with the same environment share one."""
    context, environment = _context_of(task.folder / "environment"), task.config.environment
    if environment.docker_image and (options.images == "docker" or "Dockerfile" not in context):
        context = {"Dockerfile": Entry(S_IFREG, f"FROM {environment.docker_image}".encode())}
    contents = [(path, e.mode, hashlib.sha256(e.data).digest()) for path, e in context.items()]
    builder = options.network, options.images, options.sandbox
    settings = environment, builder, cache_folder().absolute()
    # The key holds reprs, so renaming one of their classes would build every image again.
    path = cached("images", contents, settings, sorted(bare_system().items())).absolute()
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            image = _built(task, options, context, path.with_suffix(".root"))
            write_atomically(path, zlib.compress(files.pack({"version": VERSION}, image), 1))
    return _stored(path)


@lru_cache(maxsize=16)
def _stored(path: Path) -> Snapshot:
    return files.apply({}, files.unpack(zlib.decompress(path.read_bytes()))[1])


def _context_of(folder: Path) -> dict[str, Entry]:
    """Without what its .dockerignore names."""
    ignore = folder / ".dockerignore"
    rules = [line.strip() for line in text_of(ignore).split("\n")] if ignore.exists() else []

    def is_kept(path: str) -> bool:
        matching = (rule for rule in reversed(rules) if _matches(path, rule))
        return path == "Dockerfile" or next(matching, "!").startswith("!")

    return {path: entry for path, entry in files_in(folder).items() if is_kept(path)}


def _matches(path: str, rule: str) -> bool:
    """Whether the rule names the path, or a folder above it."""
    rule = re.sub(r"(?<![^/])\*\*(?=[^*/])", "**/*", rule.removeprefix("!"))  # as in **.log
    pattern = PurePosixPath(rule.strip("/")).parts
    return bool(pattern) and _begins_with(path.split("/"), pattern)


def _begins_with(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Only `**` stands for several folders, or for none."""
    if not (names and pattern):
        return not pattern
    if pattern[0] == "**":
        return any(_begins_with(names[n:], pattern[1:]) for n in range(len(names)))
    return fnmatchcase(names[0], pattern[0]) and _begins_with(names[1:], pattern[1:])


def _built(
    task: HarborTask, options: ShellOptions, context: dict[str, Entry], root: Path
) -> Snapshot:
    environment, dockerfile = task.config.environment, task.folder / "environment/Dockerfile"
    seconds = environment.build_timeout_sec
    if options.images == "docker":
        workdir, variables = engine.export(context, root, seconds)
        start, commands = bare_system(root), [("its image", exporting(variables, workdir))]
    else:
        start = with_files(bare_system() | {CONTEXT: files.FOLDER}, CONTEXT, context)
        text = text_of(dockerfile) if dockerfile.exists() else f"FROM {environment.docker_image}"
        commands = [*commands_of(text), ("its end", f"rm -r {CONTEXT}")]
    last = exporting(environment.variables, environment.workdir) + "mkdir -p /logs/agent"
    with closing(Shell(options, [task.folder.parent, cache_folder()])) as shell:
        shell.restore(start)
        for line, command in (*commands, ("task.toml", last)):
            ran = shell.run(command, max_seconds=seconds, max_output_bytes=MUCH_OUTPUT)
            if ran.status:
                raise Unusable(f"its build fails at {line[:60]!r}: {ran.last_words}")
        return shell.snapshot
