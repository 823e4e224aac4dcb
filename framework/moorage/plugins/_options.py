"""Options that a backend declares, and the check of what a user gives for them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moorage.errors import InputError, unknown


@dataclass(frozen=True, slots=True, kw_only=True)
class Option:
    """One setting of a backend. A path is accepted for a `str`."""

    type: type[int | float | str | bool]
    default: int | float | str | bool | None
    help: str
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    per_load: bool = False
    """Whether each `load` may set it; what the runtime was given is then the default."""
    per_build: bool = False
    """Whether `compile` may set it, to a value or a list of them, for `Backend.machines`."""


def defaults(declared: Mapping[str, Option]) -> dict[str, Any]:
    return {name: option.default for name, option in declared.items()}


def checked(
    backend: str, declared: Mapping[str, Option], given: Mapping[str, Any], *, at_load: bool
) -> dict[str, Any]:
    """The given options, once each is known to exist and to have a value that fits."""
    if not isinstance(given, Mapping):
        raise InputError(f"The options of backend {backend!r} must be a dict, not {given!r}.")
    values = {}
    for name, value in given.items():
        if name not in declared:
            raise unknown(f"{backend!r} option", name, declared)
        if at_load and not declared[name].per_load:
            raise InputError(
                f"Option {name!r} of backend {backend!r} holds for a whole runtime. "
                "Pass it to Runtime(options=...)."
            )
        values[name] = _value(f"{backend}.{name}", declared[name], value)
    return values


def _value(name: str, option: Option, value: Any) -> Any:
    if value is None and option.default is None:
        return None
    if option.type is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if option.type is float and type(value) is int:
        value = float(value)
    if type(value) is not option.type:
        raise InputError(f"Option {name} takes a {option.type.__name__}, not {value!r}.")
    if option.choices and value not in option.choices:
        raise unknown(f"value of option {name}:", value, option.choices)
    if option.minimum is not None and value < option.minimum:  # type: ignore[operator]
        raise InputError(f"Option {name} must be at least {option.minimum}, not {value}.")
    return value
