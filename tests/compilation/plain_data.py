"""A value as JSON and back. It knows only data, so a closure, a lock or an address fails it."""

import dataclasses
import enum
import importlib
import json
from collections.abc import Mapping

import numpy as np

from moorage.symbolic import SymFloat, SymInt


def round_trip(value):
    table = []
    _Writer(table).number(value)
    return _read(json.loads(json.dumps(table)))


class _Writer:
    """Writes a row for each object, after those of its parts, so that shared ones stay shared."""

    def __init__(self, table):
        self.table, self.rows, self.alive = table, {}, []

    def number(self, value):
        if id(value) not in self.rows:
            kind, detail, parts = _taken_apart(value)
            row = [kind, detail, [self.number(part) for part in parts]]
            self.rows[id(value)] = len(self.table)
            self.table.append(row)
            self.alive.append(value)
        return self.rows[id(value)]


def _taken_apart(value):
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return "plain", value, ()
    if kind in (tuple, list, frozenset, range):
        parts = (value.start, value.stop, value.step) if kind is range else value
        return kind.__name__, None, parts
    if isinstance(value, Mapping):
        return "dict", None, [part for item in value.items() for part in item]
    if isinstance(value, np.dtype):
        return "dtype", value.str, ()
    if kind is np.ndarray:
        return "array", value.shape, [value.dtype, *value.ravel().tolist()]
    if isinstance(value, type):
        return "class", _name(value), ()
    if isinstance(value, enum.Enum):
        return "call", _name(kind), [value.value]
    if kind in (SymInt, SymFloat):
        return "call", _name(kind), [value.expr]
    if isinstance(value, tuple):
        return "call", _name(kind), value
    assert dataclasses.is_dataclass(value), f"{value!r} is not plain data"
    assert kind.__dataclass_params__.frozen, f"{kind} is not frozen"
    fields = {
        field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init
    }
    return "dataclass", _name(kind), [fields]


def _name(kind):
    return f"{kind.__module__}:{kind.__qualname__}"


def _read(table):
    made = []
    for kind, detail, numbers in table:
        made.append(_built(kind, detail, [made[number] for number in numbers]))
    return made[-1]


def _built(kind, detail, parts):
    match kind:
        case "plain":
            return detail
        case "tuple" | "list" | "frozenset":
            return {"tuple": tuple, "list": list, "frozenset": frozenset}[kind](parts)
        case "range":
            return range(*parts)
        case "dict":
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case "dtype":
            return np.dtype(detail)
        case "array":
            return np.fromiter(parts[1:], parts[0]).reshape(detail)
    module, name = detail.split(":")
    found = getattr(importlib.import_module(module), name)
    return found if kind == "class" else found(*parts) if kind == "call" else found(**parts[0])
