"""The base of every config: strict keys, and errors that a user can act on."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WrapValidator,
    model_validator,
)

from mtrl.config.objects import Source, as_source
from mtrl.errors import SetupError, UsageError, unknown

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _function_or_its_path(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and re.fullmatch(r"\w[\w.]*:\w+", value))):
        raise ValueError(f"{value!r:.60} is neither a function nor a path like module:name")
    return value


PathText = Annotated[str, BeforeValidator(lambda v: fspath(v) if isinstance(v, PathLike) else v)]
"""A path, hub name or URL. A `Path` is taken as its text."""
if TYPE_CHECKING:
    DataSource = Source
    NameOrFunction = str | Callable[..., Any]
else:  # as flags, they are plain text
    _AS_IT_IS = PlainSerializer(lambda value: value)
    DataSource = Annotated[str, PlainValidator(as_source), _AS_IT_IS]
    """A path or a hub name; or from Python, a list of dicts, a `Dataset` or a `DataFrame`."""
    NameOrFunction = Annotated[
        str, WrapValidator(lambda v, text: v if callable(v) else text(v)), _AS_IT_IS
    ]
Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_function_or_its_path),
    PlainSerializer(lambda function: function),
]
"""In a file its import path, and from Python also the function or class itself."""
Weight = float | Annotated[dict[NonNegativeInt, float], Field(min_length=1)]
"""A number, or a schedule: weights by training step."""


def _split_at_commas(given: Any) -> Any:
    listed = [given] if isinstance(given, str | int) else given
    if not isinstance(listed, list | tuple) or not all(isinstance(n, str | int) for n in listed):
        return given
    return [name.strip() for names in listed for name in str(names).split(",") if name.strip()]


Commas = BeforeValidator(_split_at_commas)
"""For a list that a flag gives as one text."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(unknown("key", str(key), cls.model_fields))
        return values

    @classmethod
    def check_keys(cls, values: Mapping[str, Any], where: str) -> None:
        for key in values:
            if key not in cls.model_fields:
                raise UsageError(f"{where}: {unknown('key', key, cls.model_fields)}")

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(f"{where}: {describe(error)}") from None


def owner_of(settings: type[BaseModel], name: str) -> type:
    """The group that declares a setting."""
    return next(base for base in settings.__mro__ if name in inspect.get_annotations(base))


def by_group(settings: type[BaseModel]) -> dict[str, list[str]]:
    """The names of the settings, under the titles of their groups."""
    groups: dict[str, list[str]] = {}
    for name in settings.model_fields:
        title = (owner_of(settings, name).__doc__ or "").removesuffix(".")
        groups.setdefault(title, []).append(name)
    return groups


def with_keywords(settings: type[Settings]) -> Callable[[_Function], _Function]:
    """Notebooks and `help` read a function's signature, and not its type hints."""

    def decorate(function: _Function) -> _Function:
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *named, rest = signature.parameters.values()
        fields = settings.model_fields.items()
        defaults = {name: field.get_default(call_default_factory=True) for name, field in fields}
        defaults = {"rubric": None, "tokenizer": None} | defaults
        added = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *added, rest])
        return function

    return decorate


def describe(error: ValidationError) -> str:
    """One line that names each bad key."""
    problems = []
    for problem in error.errors(include_url=False):
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{key}: {message}" if key else message)
    return "; ".join(problems)


def import_callable(path: str | Callable[..., Any]) -> Callable[..., Any]:
    """Load `package.module:name`, unless it is the function already."""
    if callable(path):
        return path
    module, _, name = path.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise UsageError(f"cannot import {path!r}: write it as package.module:name")
    try:
        found: Callable[..., Any] = getattr(import_module(module), name)
    except Exception as error:  # a module is a program, and fails as it likes
        raise UsageError(f"cannot import {path!r}: {type(error).__name__}: {error}") from error
    return found


def make_importable(path: object, folder: Path) -> None:
    """A module that lies in the folder need not be installed."""
    top = str(path).partition(":")[0].partition(".")[0]
    beside = top.isidentifier() and any((folder / name).exists() for name in (top, f"{top}.py"))
    if beside and top not in sys.modules and find_spec(top) is None:
        sys.path.append(str(folder))


def import_beside(path: str | Callable[..., Any]) -> Callable[..., Any]:
    """Also from the working folder, which the `mtrl` command does not have on its path."""
    make_importable(path, Path.cwd())
    return import_callable(path)


def require_extra(extra: str, needed_by: str, package: str | None = None) -> None:
    """`package` is the one that the extra installs, if it is not named after it."""
    if find_spec(package or extra) is None:
        raise SetupError(
            f"{needed_by} needs the extra {extra!r}: pip install '.[{extra}]' in a clone"
        )
