"""Running a task's tests on a copy of the policy's files, in a sandbox that it never had."""

import json
import math
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from mtrl.envs.sandbox.inside import files
from mtrl.envs.sandbox.inside.files import Entry, Snapshot
from mtrl.envs.sandbox.local_shell import PATH, SYSTEM
from mtrl.envs.sandbox.shell import Shell, working_folder
from mtrl.envs.terminal.harbor import HarborTask, TaskStep, files_in, with_files
from mtrl.envs.terminal.images import MUCH_OUTPUT, exporting

_LOGS = "/logs/verifier"
_MAX_REWARD_BYTES = 100_000
_OF_THE_IMAGE = re.compile(
    r"/dev/(?!shm/)|/etc/(alternatives|ld\.so|nsswitch|perl|python)"
    r"|/(conftest\.py|\.?pytest\.\w+|pyproject\.toml|tox\.ini|setup\.cfg)$"  # pytest looks above
    rf"|({'|'.join(('/tests', '/solution', _LOGS, '/root/.local/lib', *SYSTEM))})(/|$)"
)
_MODULE = re.compile(r"/(\w+)((/__init__)?(\.[\w-]+)?\.(py|pyc|so))?")
_OF_THE_TESTS = {*sys.stdlib_module_names, "pytest", "_pytest", "pluggy", "sitecustomize"}


def verify(
    shell: Shell, task: HarborTask, step: TaskStep, image: Snapshot, work: Snapshot
) -> tuple[dict[str, float], str]:
    """The rewards, which include `reward`, and what the tests last said."""
    tests = files_in(task.folder / "tests") | files_in(step.folder / "tests")
    tests["test.sh"] = tests["test.sh"]._replace(mode=tests["test.sh"].mode | 0o111)
    snapshot = with_files(_made_safe(image, work, shell.is_remote), "/tests", tests)
    files.put(snapshot, _LOGS, files.FOLDER)
    shell.restore(snapshot)
    try:
        command = f"{exporting(step.verifier.variables)}/tests/test.sh"
        ran = shell.run(
            command, max_seconds=step.verifier.timeout_sec, max_output_bytes=MUCH_OUTPUT
        )
    finally:
        shell.clear()
    # The policy's files can make the tests hang or crash, so that is a failure and no outage.
    return {"reward": 0.0} | ({} if ran.error else _rewards_in(shell.snapshot)), ran.last_words


def _made_safe(image: Snapshot, work: Snapshot, is_remote: bool) -> Snapshot:
    """The policy's files, except for those that would change the programs of the tests."""
    workdir = working_folder(image).rstrip("/")
    root = os.fsdecode(image[files.IMAGE].data) if files.IMAGE in image else ""

    def was_there(path: str) -> bool:
        return path in image or (
            bool(root or path.startswith(SYSTEM)) and os.path.lexists(root + path)
        )

    def is_of_the_image(path: str, entry: Entry) -> bool:
        folder, _, name = path.rpartition("/")
        if folder == "/usr/local/bin" and not is_remote:  # or any name may hide a program there
            return any(was_there(f"{programs}/{name}") for programs in PATH.split(":"))
        module = path.startswith(f"{workdir}/") and _MODULE.fullmatch(path, len(workdir))
        if module and module[1] in _OF_THE_TESTS and (module[2] or stat.S_ISLNK(entry.mode)):
            return not was_there(path)
        return bool(_OF_THE_IMAGE.match(path))

    safe = {path: entry for path, entry in work.items() if not is_of_the_image(path, entry)}
    for path, entry in image.items():
        if is_of_the_image(path, entry):
            files.put(safe, path, entry)
    # A link in place of one of these would lead around the rules above.
    for path in map(str, (Path(workdir), *Path(workdir).parents, "/etc", "/root", "/root/.local")):
        if path in safe and not stat.S_ISDIR(safe[path].mode):
            safe[path] = image.get(path, files.FOLDER)
    return safe | {files.SHELL: image[files.SHELL]}


def _rewards_in(snapshot: Snapshot) -> dict[str, float]:
    """Where both files are there the lower counts, since code under test may have written one."""
    found = []
    for name in ("reward.txt", "reward.json"):
        if entry := snapshot.get(f"{_LOGS}/{name}"):
            with suppress(ValueError, TypeError, OverflowError, RecursionError):
                text = entry.data[:_MAX_REWARD_BYTES]
                given = json.loads(text) if name == "reward.json" else text
                named = given if isinstance(given, dict) else {"reward": given}
                rewards = {key: float(value) for key, value in named.items()}
                if all(map(math.isfinite, rewards.values())):
                    found.append({"reward": fmean(rewards.values())} | rewards)
    return min(found, key=lambda rewards: rewards["reward"], default={})
