"""The `mtrl` command. Results go to stdout; progress and errors go to stderr."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from cyclopts import CycloptsError, MissingArgumentError
from pydantic import ValidationError

from mtrl.cli import commands  # noqa: F401 (it adds them to app)
from mtrl.cli.display import stdout_kept_for_json
from mtrl.cli.flags import GroupedHelp, app, unknown_flag
from mtrl.config.base import describe
from mtrl.errors import EnvFailure, UsageError
from mtrl.registry import register_working_folder
from mtrl.runtime import launcher
from mtrl.text import printable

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
    arguments = sys.argv[1:] if arguments is None else arguments
    app["train"].help_formatter = GroupedHelp(show_all="--help-all" in arguments)
    arguments = ["--help" if word == "--help-all" else word for word in arguments]
    try:
        with stdout_kept_for_json() if "--json" in arguments else nullcontext():
            register_working_folder()
            app(arguments, exit_on_error=False, print_error=False)
    except UsageError as error:
        _exit(2, f"error: {error}", error)
    except CycloptsError as error:
        _exit(2, f"error: {_explained(error)}", error)
    except (EnvFailure, OSError, FloatingPointError) as error:
        _exit(1, f"error: {error}", error)
    except KeyboardInterrupt as interrupt:
        _exit(130, "interrupted", interrupt)
    finally:
        log.removeHandler(notices)


def _explained(error: CycloptsError) -> str:
    if isinstance(error.__cause__, ValidationError):
        return describe(error.__cause__)
    if isinstance(error, MissingArgumentError) and error.keyword and error.argument:
        field = error.argument.field_info
        if field.kind is field.VAR_KEYWORD:
            return f"{unknown_flag(error.keyword)} (A trainer's own flag needs a value.)"
    return str(error)


def _exit(status: int, message: str, cause: BaseException) -> NoReturn:
    print(printable(message), *getattr(cause, "__notes__", ()), sep="\n", file=sys.stderr)
    sys.exit(status)
