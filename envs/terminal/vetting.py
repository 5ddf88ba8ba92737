"""Which tasks can be scored here: those that their solution solves, and doing nothing does not."""

import json
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from mtrl.envs.sandbox.interface import ShellOptions
from mtrl.envs.sandbox.local_shell import SYSTEM
from mtrl.envs.terminal.harbor import HarborTask, Unusable, read_task, task_folders
from mtrl.envs.terminal.images import cached
from mtrl.envs.terminal.trial import HarborTrial
from mtrl.errors import SetupError, UsageError, cached_with_warnings, log_once, warn_once
from mtrl.files.atomic import write_atomically
from mtrl.text import printable


@cached_with_warnings
def sound_tasks(root: Path, options: ShellOptions, version: str) -> tuple[HarborTask, ...]:
    """The others are named in a warning. `version` changes when any file does."""
    if not (folders := task_folders(root)):
        raise UsageError(f"{root}: holds no Harbor task, which is a folder with a task.toml")
    if options.images == "host":
        owner = "E2B's" if options.sandbox == "e2b" else "this machine's"
        log_once(f"Note: {owner} programs stand in for the base image of each terminal task.")
    tasks, causes = [], {}
    with closing(HarborTrial(options, root)) as trial:
        for folder in tqdm(folders, "Trying the solutions", leave=False, delay=2, disable=None):
            name = root.name if folder == root else str(folder.relative_to(root))
            try:
                task = read_task(folder, name)
                if cause := _remembered_fault(trial, task, options):
                    raise Unusable(cause)
                tasks.append(task)
            except SetupError:
                raise
            except (UsageError, OSError) as error:
                causes[name] = printable(str(error))
    listed = "".join(f"\n  {name}: {cause}" for name, cause in causes.items())
    if not tasks:
        raise UsageError(f"{root}: no task can be used here:{listed}")
    if causes:
        warn_once(f"Warning: {len(causes):,} of {len(folders):,} tasks are left out:{listed}")
    return tuple(tasks)


def _remembered_fault(trial: HarborTrial, task: HarborTask, options: ShellOptions) -> str:
    """Installing a program changes the time of its folder, and the task is then tried again."""
    host = [Path(folder).stat().st_mtime_ns for folder in SYSTEM if Path(folder).exists()]
    if not (path := cached("verdicts", task.version, options, host)).exists():
        write_atomically(path, json.dumps(_fault_of(trial, task)).encode())
    return str(json.loads(path.read_bytes()))


def _fault_of(trial: HarborTrial, task: HarborTask) -> str:
    trial.begin(task)
    while not trial.is_over:
        trial.hand_in()
    if trial.is_solved:
        return "doing nothing solves it"
    trial.begin(task)
    while not trial.is_over and (solution := trial.solution()) is not None:
        weight, ran = trial.step.weight, trial.shell.run(solution)
        trial.hand_in()
        if (trial.rewards[-1] < 1 and weight) or (trial.is_over and not trial.is_solved):
            words = (ran.status and ran.last_words) or trial.verifiers_words
            return f"its solution earns {trial.rewards[-1]:g}" + f": {words}" * bool(words)
    return ""
