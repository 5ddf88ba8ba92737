"""The `mtrl` command. Results go to stdout; progress and errors go to stderr."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from cyclopts import CycloptsError
from pydantic import ValidationError

from mtrl import launcher, plugins
from mtrl.cli import env_commands, model_commands, run_commands  # noqa: F401 (they add to app)
from mtrl.cli.display import printable, stdout_kept_for_json
from mtrl.cli.flags import app
from mtrl.errors import EnvFailure, UsageError
from mtrl.settings import describe

_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def main(arguments: Sequence[str] | None = None) -> None:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper) and stream.errors != "replace":
            stream.reconfigure(errors="replace")  # a terminal may lack characters that a task has
    log, notices = logging.getLogger("mtrl"), logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO if launcher.is_first_rank() else logging.ERROR)
    log.addHandler(notices)
    as_json = "--json" in (sys.argv if arguments is None else arguments)
    try:
        with stdout_kept_for_json() if as_json else nullcontext():
            plugins.register_working_folder()
            app(arguments, exit_on_error=False, print_error=False)
    except UsageError as error:
        _exit(2, f"error: {error}", error)
    except CycloptsError as error:
        cause = error.__cause__
        _exit(
            2, f"error: {describe(cause) if isinstance(cause, ValidationError) else error}", error
        )
    except (EnvFailure, OSError, FloatingPointError) as error:
        _exit(1, f"error: {error}", error)
    except KeyboardInterrupt as interrupt:
        _exit(130, "interrupted", interrupt)
    finally:
        log.removeHandler(notices)


def _exit(status: int, message: str, cause: BaseException) -> NoReturn:
    print(printable(message), *getattr(cause, "__notes__", ()), sep="\n", file=sys.stderr)
    sys.exit(status)
