"""Plain data as a table of rows that JSON can hold, and back.

A row is a string, a number, a truth or null, or else a list: a kind, a detail, and the numbers of
the rows of its parts. Parts come first, so reading needs no recursion, and the last row is the
value itself. An object that is reached twice has one row, and is one object again once read.

A *record* is a frozen dataclass, a `NamedTuple` or a member of an `Enum`. It is stored by the name
of its class, so a table means something only to the code that wrote it.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from moorage.errors import UnsupportedError
from moorage.symbolic import SymFloat, SymInt

Table: TypeAlias = list[Any]
_Parts: TypeAlias = tuple[str, Any, Sequence[Any]]

_ATOMS = (type(None), bool, int, str)
_COLLECTIONS: Mapping[str, type] = {each.__name__: each for each in (tuple, list, set, frozenset)}


class NotPlainError(TypeError):
    """A value holds something that is not data, such as a closure or a lock."""


def encode(value: object, keep: Callable[[bytes], int]) -> Table:
    """`keep` puts bytes elsewhere, and returns their number."""
    table: Table = []
    rows: dict[object, int] = {}
    seen: dict[object, tuple[object, _Parts]] = {}  # it keeps objects alive, and so their ids apart
    stack = [(value, False)]
    while stack:  # a memory plan is deeper than Python's own stack may be
        item, opened = stack.pop()
        if (key := _key(item)) in rows:
            continue
        if type(item) in _ATOMS:
            row = item
        elif opened:
            kind, detail, parts = seen[key][1]
            row = [kind, detail, *(rows[_key(part)] for part in parts)]
        elif key in seen:
            raise NotPlainError(f"a {type(item).__name__} that holds itself")
        else:
            seen[key] = item, _taken_apart(item, keep)
            stack += [(item, True), *((part, False) for part in reversed(seen[key][1][2]))]
            continue
        rows[key] = len(table)
        table.append(row)
    return table


def decode(table: Table, fetch: Callable[[int], bytes]) -> Any:
    """The value that `encode` was given. `fetch` returns the bytes that it kept."""
    made: list[Any] = []
    for row in table:
        if type(row) is list:
            kind, detail, *numbers = row
            parts = [made[number] for number in numbers]
            row = fetch(detail) if kind == "bytes" else _built(kind, detail, parts)
        made.append(row)
    return made[-1]


def _key(value: object) -> object:
    return (type(value), value) if type(value) in (*_ATOMS, bytes) else id(value)


def _taken_apart(value: Any, keep: Callable[[bytes], int]) -> _Parts:
    kind: Any = type(value)
    if kind is float:
        return "float", value.hex(), ()  # JSON has no infinity
    if kind is bytes:
        return "bytes", keep(value), ()
    if kind in _COLLECTIONS.values():
        return kind.__name__, None, list(value)
    if kind in (range, slice):
        return kind.__name__, None, (value.start, value.stop, value.step)
    if kind in (SymInt, SymFloat):
        return "record", None, (kind, value.expr)
    if isinstance(value, type):
        return "class", _name(value), ()
    if isinstance(value, np.dtype | np.ndarray | np.generic):
        return _numpy_parts(value)
    if isinstance(value, enum.Enum):
        return "record", None, (kind, value.value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "record", None, (kind, *value)
    if dataclasses.is_dataclass(value) and kind.__dataclass_params__.frozen:
        return "fields", None, (kind, *(getattr(value, name) for name in _arguments(kind)))
    if isinstance(value, Mapping):
        return "dict", None, [part for item in value.items() for part in item]
    raise NotPlainError(f"{value!r:.80}")


def _numpy_parts(value: Any) -> _Parts:
    if isinstance(value, np.dtype):
        if value.type.__module__ != "numpy":  # bfloat16 and its kin
            return "dtype", None, (value.type,)
        if value.names is None:
            return "dtype", None, (value.str,)
        raise NotPlainError(f"the structured type {value}")
    if isinstance(value, np.generic):
        return "scalar", None, (np.asarray(value),)
    if value.dtype.hasobject:
        return "objects", value.shape, list(value.flat)
    return "array", value.shape, (value.dtype, value.tobytes())


def _built(kind: str, detail: Any, parts: list[Any]) -> Any:
    match kind:
        case "fields":
            return parts[0](**dict(zip(_arguments(parts[0]), parts[1:], strict=True)))
        case "record":
            return parts[0](*parts[1:])
        case "dict":
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case "float":
            return float.fromhex(detail)
        case "range":
            return range(*parts)
        case "slice":
            return slice(*parts)
        case "class":
            return _class(detail)
        case "dtype":
            return np.dtype(parts[0])
        case "scalar":
            return parts[0][()]
        case "array":
            return np.frombuffer(parts[1], parts[0]).reshape(detail)
        case "objects":
            return np.fromiter(parts, object, len(parts)).reshape(detail)
    return _COLLECTIONS[kind](parts)


@functools.lru_cache(maxsize=256)
def _arguments(kind: Any) -> Iterable[str]:
    """The fields that a dataclass is made from. It works the others out again."""
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _name(kind: type) -> str:
    if "<locals>" in kind.__qualname__ or kind.__module__ == "__main__":
        raise NotPlainError(f"the class {kind.__qualname__}, which another program cannot import")
    return f"{kind.__module__}:{kind.__qualname__}"


def _class(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        found: Any = importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"it needs the package {error.name}") from None
    for part in path.split("."):
        found = getattr(found, part)
    return found
