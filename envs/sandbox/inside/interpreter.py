"""Running code as a notebook would: names last, and a final expression is printed."""

import ast
import sys
from contextlib import suppress

FILENAME = "<code>"
_MAX_ERROR_CHARS = 1000


def execute(code: str, names: dict[str, object]) -> str:
    """The error in a line, or "" if there was none."""
    try:
        tree = ast.parse(code, FILENAME)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, FILENAME, "exec"), names)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), FILENAME, "eval"), names)
            if value is not None:
                print(repr(value))
    except SystemExit as stop:
        return "" if stop.code in (None, 0) else _describe(stop)
    except BaseException as error:
        return _describe(error)
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
    return ""


def _describe(error: BaseException) -> str:
    where, frame = "", error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_filename == FILENAME:
            where = f" (line {frame.tb_lineno})"
        frame = frame.tb_next
    reason = str(error) or ("the memory limit was reached" if type(error) is MemoryError else "")
    return f"{type(error).__name__}: {reason[:_MAX_ERROR_CHARS]}".removesuffix(": ") + where
