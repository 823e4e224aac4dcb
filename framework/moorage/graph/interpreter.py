"""Formulas run on NumPy: slowly, for folding constants and for checking backends."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moorage.errors import InputError
from moorage.graph.formula import Axis, Call, Checked, Const, Expr, Formula, Load, Reduce, Size
from moorage.graph.values import Array

_BATCH = 1 << 21
"""How many points are evaluated at once, which bounds the memory in use."""


def _divide(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right


def _erf(values: Array) -> Any:
    return np.frompyfunc(math.erf, 1, 1)(values)


def _shift_right(values: Array, bits: Array) -> Any:
    return np.where(bits < 8 * values.itemsize, values >> bits, 0)


FUNCTIONS: Mapping[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod,
    "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs,
    "pow": np.power, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": _erf,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": _shift_right,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "where": np.where, "cast": np.asarray,
}  # fmt: skip


def interpret(formulas: Iterable[Formula], arrays: Mapping[str, Array]) -> None:
    """Run formulas in order. `arrays` has every tensor that they read or write."""
    with np.errstate(all="ignore"):
        for formula in formulas:
            batch = 1 if formula.serial else max(1, _BATCH // _work(formula.value, {}))
            for points in _Points(arrays).along(formula.axes, batch):
                points.store(formula)


def scalar_call(call: Call, args: Sequence[float]) -> Any:
    """A function of plain numbers, each taken in the dtype of its place in the call."""
    with np.errstate(all="ignore"):
        arrays = [np.array(value, arg.dtype) for value, arg in zip(args, call.args, strict=True)]
        return np.asarray(FUNCTIONS[call.function](*arrays)).astype(call.dtype).item()


def _work(expr: Expr, known: dict[int, int]) -> int:
    """How many points the largest reduction in `expr` visits."""
    if id(expr) not in known:
        match expr:
            case Reduce():
                work = math.prod(axis.extent for axis in expr.axes) * _work(expr.body, known)
            case Call():
                work = max(_work(arg, known) for arg in expr.args)
            case _:
                work = 1
        known[id(expr)] = max(work, 1)
    return known[id(expr)]


@dataclass(frozen=True, slots=True)
class _Points:
    """A block of values of the loop variables, each along its own dimension of `shape`."""

    arrays: Mapping[str, Array]
    variables: Mapping[int, Array] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    known: dict[int, Array] = field(default_factory=dict)

    def along(self, axes: tuple[Axis, ...], batch: int) -> Iterator[_Points]:
        """Blocks of at most `batch` points that cover `axes` in row-major order."""
        if not axes:
            yield self
            return
        axis, rest = axes[0], axes[1:]
        step = max(1, batch // max(1, math.prod(inner.extent for inner in rest)))
        for start in range(0, axis.extent, step):
            values = np.arange(start, min(start + step, axis.extent))
            # New dimensions go in front, so that the enclosing loops' arrays still broadcast.
            column = values.reshape(-1, *(1,) * len(self.shape))
            variables = {**self.variables, axis.number: column}
            block = _Points(self.arrays, variables, (len(values), *self.shape))
            yield from block.along(rest, batch)

    def store(self, formula: Formula) -> None:
        target = self.arrays[formula.tensor]
        value = np.broadcast_to(self.value(formula.value), self.shape)
        index = tuple(np.broadcast_to(part, self.shape) for part in self._place(formula, target))
        target[index] = value if index else value.flat[-1]

    def value(self, expr: Expr) -> Array:
        if id(expr) not in self.known:
            self.known[id(expr)] = np.asarray(self._compute(expr)).astype(expr.dtype, copy=False)
        return self.known[id(expr)]

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case Const() | Size():
                return np.array(expr.value, expr.dtype)
            case Axis():
                return self.variables[expr.number]
            case Load():
                source = self.arrays[expr.tensor]
                return source[self._place(expr, source)]
            case Call():
                function: Callable[..., Any] = FUNCTIONS[expr.function]
                return function(*map(self.value, expr.args))
            case Reduce():
                return self._reduce(expr)
            case Checked():
                return self._check(expr)

    def _place(self, access: Load | Formula, array: Array) -> tuple[Array, ...]:
        index = tuple(map(self.value, access.index))
        # NumPy would count a negative index from the end, and hide a formula's mistake.
        if len(index) != array.ndim or any(part.min() < 0 for part in index):
            raise IndexError(f"A formula reaches outside tensor {access.tensor!r}.")
        return index

    def _reduce(self, expr: Reduce) -> Any:
        function = FUNCTIONS[expr.function]
        result = identity(expr)
        leading = tuple(range(len(expr.axes)))
        # Along leading axes NumPy keeps a running sum, which would drift in float32.
        dtype = np.float64 if expr.function == "add" and expr.dtype.kind == "f" else expr.dtype
        for block in self.along(expr.axes, max(1, _BATCH // math.prod(self.shape))):
            values = np.broadcast_to(block.value(expr.body), block.shape)
            result = function(result, function.reduce(values, leading, dtype=dtype))
        return result

    def _check(self, expr: Checked) -> Array:
        index, bound = self.value(expr.index), self.value(expr.bound)
        if ((index < 0) | (index >= bound)).any():
            raise InputError(f"An index is out of range for an axis of size {bound.max()}.")
        return index


def identity(expr: Reduce) -> Array:
    """What a reduction over nothing gives."""
    if expr.dtype.kind == "f":
        low, high = -math.inf, math.inf
    else:
        low, high = np.iinfo(expr.dtype).min, np.iinfo(expr.dtype).max
    return np.array({"add": 0, "mul": 1, "min": high, "max": low}[expr.function], expr.dtype)
