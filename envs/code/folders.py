"""Tasks from a folder of the user's own."""

from collections.abc import Iterator
from pathlib import Path

from mtrl.errors import UsageError, cached_with_warnings
from mtrl.files.decoding import read_text
from mtrl.rewards.code.repository import MAX_FILE_CHARS, CodeTask, changed_paths, is_test_module

_REQUESTS = ("request.md", "request.txt")
_LITTER = {".git", ".ds_store", "thumbs.db", "__pycache__", ".pytest_cache", ".venv", "__macosx"}
_MAX_FILES, _MAX_CHARS = 2000, 8_000_000


def files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.lower() in _LITTER:
            continue
        if entry.is_symlink():
            raise UsageError(f"{entry}: is a link; a task holds only its own files")
        yield from files_under(entry) if entry.is_dir() else [entry]


@cached_with_warnings
def read(source: str, version: str) -> tuple[CodeTask, ...]:
    """One task's folder, or a folder of them."""
    root = Path(source).expanduser()
    inner = [entry for entry in sorted(root.iterdir()) if entry.is_dir()]
    inner = [entry for entry in inner if entry.name.lower() not in _LITTER]
    return tuple(map(_task, [root] if _request_in(root) or not inner else inner))


def _request_in(folder: Path) -> Path | None:
    return next((e for e in sorted(folder.iterdir()) if e.name.lower() in _REQUESTS), None)


def _task(folder: Path) -> CodeTask:
    request = _request_in(folder)
    if request is None or not (question := _text(request).strip()):
        raise UsageError(f"{folder}: needs a {_REQUESTS[0]} that says what to do")
    files, fixed, hidden = (_texts(folder / name) for name in ("repo", "solution", "hidden"))
    solution = {**files, **fixed}
    if not (changed := changed_paths(files, solution)):
        raise UsageError(f"{folder / 'solution'}: changes no file of the repo")
    if not any(map(is_test_module, hidden)):
        raise UsageError(f"{folder / 'hidden'}: holds no test_*.py")
    answers = tuple(solution[path] for path in changed)
    return CodeTask(folder.name, question, answers, (), "", files, solution, hidden, True)


def _texts(folder: Path) -> dict[str, str]:
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder; a task has repo/, solution/ and hidden/")
    texts: dict[str, str] = {}
    size = 0
    for path in files_under(folder):
        text = texts[path.relative_to(folder).as_posix()] = _text(path)
        if len(texts) > _MAX_FILES or (size := size + len(text)) > _MAX_CHARS:
            raise UsageError(
                f"{folder}: holds more than {_MAX_FILES:,} files or {_MAX_CHARS:,} characters"
            )
    return texts


def _text(path: Path) -> str:
    if "\0" in (text := read_text(path, MAX_FILE_CHARS)):
        raise UsageError(f"{path}: is not text, and a task holds only text files")
    return text
