"""Making sure that a Ctrl-C arrives."""

import sys
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer
from typing import Any

_SECONDS_TO_LEAVE_A_CALLBACK = 0.01


@contextmanager
def no_lost_interrupts() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that it raises within a finalizer. This sends it again."""
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            Timer(_SECONDS_TO_LEAVE_A_CALLBACK, interrupt_main).start()
        else:
            usual(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual
