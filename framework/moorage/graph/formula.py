"""A small language that says what an operator computes, one output element at a time.

Each operator is described once, as formulas. A backend that can compile a formula can run them
all, in any layout, and needs kernels of its own only for speed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

INDEX = np.dtype(np.int64)

Function: TypeAlias = Literal[
    # Arguments and result have one dtype. On integers `div` truncates, `rem` has the dividend's
    # sign (as C's fmod has on floats), and neither traps. `min` and `max` pass a NaN on.
    "add", "sub", "mul", "div", "rem", "min", "max", "neg", "abs",
    # Floats only. `round` goes to even; `pow` follows C.
    "pow", "sqrt", "exp", "log", "tanh", "erf", "floor", "ceil", "round",
    "sin", "cos", "tan", "asin", "acos", "atan",
    # Logical on bool, bitwise on integers. A shift by the width or more gives 0.
    "and", "or", "xor", "not", "shl", "shr",
    # The result is bool. Only `ne` holds for a NaN.
    "eq", "ne", "lt", "le",
    # where(condition, a, b) may evaluate both sides. cast(x) converts to the call's dtype; a
    # float is truncated towards zero, and any value but 0 is a true bool. A NaN, or a float that
    # is out of range, becomes some integer (never poison: clamping it must give a safe index).
    "where", "cast",
    # The same bits, as the call's dtype. No operator has it: see `Compiler.weight_dtypes`.
    "bitcast",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Const:
    """A number that belongs to the operator, so that code may hold it."""

    value: int | float | bool
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True)
class Size:
    """An integer that comes from shapes, so that reusable code takes it as an argument."""

    value: int
    dtype: np.dtype[Any] = INDEX


@dataclass(frozen=True, slots=True)
class Axis:
    """A loop variable, from 0 up to `extent`. Numbers are unique within a formula."""

    number: int
    extent: int
    dtype: np.dtype[Any] = INDEX


@dataclass(frozen=True, slots=True)
class Load:
    """One element of a tensor. The index is always in range, even on an unused side of `where`."""

    tensor: str
    index: tuple[Expr, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True)
class Call:
    """A function of values. float16 is only loaded, stored and cast; sums are in float32."""

    function: Function
    args: tuple[Expr, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True)
class Reduce:
    """`body` combined over `axes`, in any order; over nothing, the function's identity."""

    function: Literal["add", "mul", "min", "max"]
    axes: tuple[Axis, ...]
    body: Expr
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True)
class Checked:
    """An index that comes from data. Outside [0, bound) it counts as 0, and the run fails."""

    index: Expr
    bound: Expr
    dtype: np.dtype[Any] = INDEX


Expr: TypeAlias = Const | Size | Axis | Load | Call | Reduce | Checked


@dataclass(frozen=True, slots=True)
class Formula:
    """For every point of `axes`: `tensor[index] = value`."""

    tensor: str
    axes: tuple[Axis, ...]
    index: tuple[Expr, ...]
    value: Expr
    serial: bool = False
    """Points may meet in one element, as in a scatter, so they must run in row-major order.

    Only such a formula reads elements of `tensor` that its other points write.
    """
