"""Python imports this as it starts. An outage that the agent leaves uncaught then exits with 75.

The traceback's text could not tell, since it may quote what the policy wrote.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_HERE, _RULE = str(Path(__file__).parent), os.environ.pop("MTRL_OUTAGES", "")
_usual_hook = sys.excepthook


def _exit_on_an_outage(kind: Any, error: BaseException, traceback: Any) -> None:
    _usual_hook(kind, error, traceback)
    if runpy.run_path(_RULE)["is_outage"](error):
        sys.exit(os.EX_TEMPFAIL)


if _RULE:
    sys.excepthook = _exit_on_an_outage
    # The processes that it starts may be the policy's, and the system may have a file of this name.
    others = os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]
    os.environ.update({"PYTHONPATH": others} if others else {})
    sys.path.remove(_HERE)
    _this_module = sys.modules.pop("sitecustomize")
    with suppress(ImportError):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", _this_module)
