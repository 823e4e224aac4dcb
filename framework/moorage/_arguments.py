"""Checks of a caller's plain arguments."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from moorage.errors import InputError

_Value = TypeVar("_Value")
MAX_CONCURRENCY = 1024


def mapping_of(argument: str, given: Mapping[str, _Value] | None) -> Mapping[str, _Value]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"`{argument}` is a dict, not {given!r:.60}.")
    return given or {}


def items_of(given: object) -> list[Any] | None:
    """What a list or its like holds. None for one thing alone, such as a string or a number."""
    single = isinstance(given, str | bytes) or getattr(given, "ndim", None) == 0
    return list(given) if isinstance(given, Iterable) and not single else None


def checked_flag(argument: str, given: object) -> bool:
    if not isinstance(given, int | np.bool_ | None):
        raise InputError(f"`{argument}` is True or False, not {given!r:.60}.")
    return bool(given)


def checked_concurrency(given: Any) -> int | None:
    try:
        if given is None or 1 <= operator.index(given) <= MAX_CONCURRENCY:
            return given and operator.index(given)
    except TypeError:
        pass
    raise InputError(f"`concurrency` is from 1 to {MAX_CONCURRENCY}, not {given!r}.")


def checked_copy(copy: object) -> bool | None:
    if not isinstance(copy, bool | None):
        raise InputError(f"`copy` is False (never), None (if need be) or True, not {copy!r:.60}.")
    return copy


def checked_path(path: object) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A path is a string or a Path, not {path!r:.60}.")
    return path
