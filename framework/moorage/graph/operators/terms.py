"""Formulas written as Python arithmetic. A plain number takes the dtype of the term it meets."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from moorage.graph.formula import INDEX, Call, Checked, Const, Expr, Function, Size
from moorage.symbolic import SymInt

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = int | float | bool
Value: TypeAlias = "Term | Number"
Index: TypeAlias = "tuple[Term, ...]"

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True}


class Term:
    """An expression with operators. On integers `//` truncates, and `%` goes with it."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def to(self, dtype: DType) -> Term:
        expr, dtype = self.expr, np.dtype(dtype)
        if dtype == expr.dtype:
            return self
        if isinstance(expr, Call) and expr.function == "cast":
            source = expr.args[0]
            if source.dtype == dtype == FLOAT16 and expr.dtype == FLOAT32:
                return Term(source)
        return Term(Call("cast", (expr,), dtype))

    def eq(self, other: Value) -> Term:
        return call("eq", self, other)

    def ne(self, other: Value) -> Term:
        return call("ne", self, other)

    def __add__(self, other: Value) -> Term:
        return call("add", self, other)

    def __radd__(self, other: Number) -> Term:
        return call("add", other, self)

    def __sub__(self, other: Value) -> Term:
        return call("sub", self, other)

    def __rsub__(self, other: Number) -> Term:
        return call("sub", other, self)

    def __mul__(self, other: Value) -> Term:
        return call("mul", self, other)

    def __rmul__(self, other: Number) -> Term:
        return call("mul", other, self)

    def __truediv__(self, other: Value) -> Term:
        return call("div", self, other)

    def __rtruediv__(self, other: Number) -> Term:
        return call("div", other, self)

    def __floordiv__(self, other: Value) -> Term:
        return call("div", self, other)

    def __mod__(self, other: Value) -> Term:
        return call("rem", self, other)

    def __neg__(self) -> Term:
        return call("neg", self)

    def __abs__(self) -> Term:
        return call("abs", self)

    def __lt__(self, other: Value) -> Term:
        return call("lt", self, other)

    def __le__(self, other: Value) -> Term:
        return call("le", self, other)

    def __gt__(self, other: Value) -> Term:
        return call("lt", other, self)

    def __ge__(self, other: Value) -> Term:
        return call("le", other, self)

    def __and__(self, other: Value) -> Term:
        return call("and", self, other)

    def __or__(self, other: Value) -> Term:
        return call("or", self, other)

    def __invert__(self) -> Term:
        return call("not", self)


def wide(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are computed."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def real(dtype: DType) -> DType:
    """The float dtype in which functions such as `sqrt` take values of `dtype`."""
    return wide(dtype) if dtype.kind == "f" else FLOAT64


def lowest(dtype: DType) -> Number:
    return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min


def const(value: Number, dtype: DType = INDEX) -> Term:
    if isinstance(value, SymInt):
        return size(value, wide(dtype)).to(dtype)
    if dtype == FLOAT16:
        return const(value, FLOAT32).to(FLOAT16)
    if dtype.kind == "f":
        return Term(Const(float(value), dtype))
    return Term(Const(bool(value) if dtype == BOOL else int(value), dtype))


def size(value: int, dtype: DType = INDEX) -> Term:
    """A number that comes from shapes. It is never folded, so other shapes reuse the code."""
    return Term(Size(value)).to(dtype)


def term(value: Value, dtype: DType = INDEX) -> Term:
    return value if isinstance(value, Term) else const(value, dtype)


def call(function: Function, *values: Value) -> Term:
    args = _alike(values)
    simpler = _simplified(function, *args) if len(args) == 2 else None
    dtype = BOOL if function in _COMPARISONS else args[0].dtype
    return Term(simpler or Call(function, args, dtype))


def _alike(values: Sequence[Value]) -> tuple[Expr, ...]:
    dtypes = {value.dtype for value in values if isinstance(value, Term)} or {INDEX}
    (dtype,) = dtypes
    return tuple(term(value, dtype).expr for value in values)


def _simplified(function: Function, left: Expr, right: Expr) -> Expr | None:
    if function not in _NEUTRAL or (function == "and" and left.dtype != BOOL):
        return None
    if isinstance(right, Const) and right.value == _NEUTRAL[function]:
        return left
    commutes = function not in ("sub", "div")
    if commutes and isinstance(left, Const) and left.value == _NEUTRAL[function]:
        return right
    return None


def where(condition: Term, yes: Value, no: Value) -> Term:
    first, second = _alike((yes, no))
    if isinstance(condition.expr, Const):
        return Term(first if condition.expr.value else second)
    return Term(Call("where", (condition.expr, first, second), first.dtype))


def every(conditions: Iterable[Term]) -> Term:
    return functools.reduce(Term.__and__, conditions, const(True, BOOL))


def total(terms: Iterable[Term]) -> Term:
    """The sum of at least one term."""
    return functools.reduce(Term.__add__, terms)


def minimum(left: Value, right: Value) -> Term:
    return call("min", left, right)


def maximum(left: Value, right: Value) -> Term:
    return call("max", left, right)


def clamp(value: Term, low: Value, high: Value) -> Term:
    return minimum(maximum(value, low), high)


def exp(value: Term) -> Term:
    return call("exp", value)


def log(value: Term) -> Term:
    return call("log", value)


def sqrt(value: Term) -> Term:
    return call("sqrt", value)


def tanh(value: Term) -> Term:
    return call("tanh", value)


def floor(value: Term) -> Term:
    return call("floor", value)


def log1p(value: Term) -> Term:
    """log(1 + value), with the rounding of the sum divided out again."""
    grown = 1 + value
    return where(grown.eq(1) | value.eq(math.inf), value, log(grown) * (value / (grown - 1)))


def expm1(value: Term) -> Term:
    """exp(value) - 1, without the cancellation near 0."""
    half = tanh(value * 0.5)
    return where(abs(value) < 1, 2 * half / (1 - half), exp(value) - 1)


def saturated(value: Term, dtype: DType) -> Term:
    """A whole float as the nearest integer of `dtype`."""
    return clamp(value, np.iinfo(dtype).min, np.iinfo(dtype).max).to(dtype)


def sigmoid(value: Term) -> Term:
    return 1 / (1 + exp(-value))


def inside(position: Term, extent: int) -> Term:
    return (position >= 0) & (position < size(extent))


def nearest(position: Term, extent: int) -> Term:
    """The position in [0, extent) that is closest to `position`."""
    return clamp(position, 0, size(extent - 1))


def checked(position: Term, extent: int, *, wrap: bool = True) -> Term:
    """An index from data. With `wrap`, a negative one counts from the end."""
    position = position.to(INDEX)
    if wrap:
        position = where(position < 0, position + size(extent), position)
    return Term(Checked(position.expr, Size(extent)))


def ravel(index: Sequence[Term], shape: Sequence[int]) -> Term:
    """The row-major offset of `index`."""
    steps = (size(math.prod(shape[axis + 1 :])) for axis in range(len(shape) - 1))
    return total([*map(Term.__mul__, index, steps), index[-1]]) if index else const(0)


def unravel(offset: Term, shape: Sequence[int]) -> Index:
    """The index at a row-major offset."""
    index = []
    for extent in reversed(shape[1:]):
        index.append(offset % size(extent))
        offset = offset // size(extent)
    return (offset, *reversed(index)) if shape else ()
