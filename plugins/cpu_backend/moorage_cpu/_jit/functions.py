"""The functions that nests and epilogues apply, for every dtype."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

import numpy as np

from moorage_cpu._jit import maths
from moorage_cpu._jit.builder import Variable
from moorage_cpu._jit.values import BOOL, FLOAT, INT32, INT64, DType, Value


def apply(function: str, arguments: Sequence[Value], dtype: DType) -> Value:
    if function == "cast":
        return cast(arguments[0], dtype)
    if function == "bitcast":
        return arguments[0].convert("bitcast", dtype)
    return _FUNCTIONS[function](*arguments)


def identity(function: str, dtype: DType) -> float:
    """What a fold gives over nothing."""
    if function in ("add", "mul"):
        return int(function == "mul")
    if dtype.kind == "f":
        return math.inf if function == "min" else -math.inf
    if dtype == BOOL:
        return function == "min"
    return np.iinfo(dtype).max if function == "min" else np.iinfo(dtype).min


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if np.float16 in (x.dtype, dtype) and FLOAT not in (x.dtype, dtype):
        return cast(cast(x, FLOAT), dtype)
    if dtype == BOOL:
        return ~x.equals(0)
    if x.dtype.kind != "f":
        return _from_integer(x, dtype)
    if dtype.kind == "f":
        return x.convert("fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc", dtype)
    # A narrow type wraps, as in C and NumPy. Freezing makes a value out of range harmless.
    wide = INT32 if dtype.itemsize < 4 or dtype == INT32 else INT64
    whole = x.convert("fptoui", dtype) if dtype == np.uint64 else x.convert("fptosi", wide)
    return cast(x.k.emit(f"freeze {whole}", whole.dtype, whole.lanes), dtype)


def _from_integer(x: Value, dtype: DType) -> Value:
    signed = x.dtype.kind == "i"
    if dtype.kind == "f":
        return x.convert("sitofp" if signed else "uitofp", dtype)
    if x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize:
        return x.convert("sext" if signed else "zext", dtype)
    return x.convert("trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast", dtype)


def minimum(a: Value, b: Value) -> Value:
    return _extreme(a.k.min, "minimum", a, b)


def maximum(a: Value, b: Value) -> Value:
    return _extreme(a.k.max, "maximum", a, b)


def _extreme(pick: Callable[[Value, Value], Value], name: str, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        return pick(a, b)
    if a.k.target.machine == "aarch64":
        return a.k.intrinsic(name, a, b)
    # `pick` passes on a NaN in its first argument only. LLVM drops the test of a literal.
    if not a.name.startswith("%"):
        a, b = b, a
    return a.k.select(b.equals(b), pick(a, b), b)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    k = a.k
    if a.dtype.kind == "i":
        quotient = k.select(b.equals(-1), -a, a.binary("sdiv", _safe_divisor(b)))
    else:
        quotient = a // _safe_divisor(b)
    return k.select(b.equals(0), 0, quotient)


def _remainder(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return _library("fmod", a, b)
    return a.binary("srem" if a.dtype.kind == "i" else "urem", _safe_divisor(b))


def _safe_divisor(b: Value) -> Value:
    """1 in place of the divisors on which a processor may trap."""
    traps = b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)
    return b.k.select(traps, 1, b)


def _absolute(x: Value) -> Value:
    return x.k.intrinsic("fabs", x) if x.dtype.kind == "f" else x.k.select(x < 0, -x, x)


def _shift(direction: Callable[[Value, Value], Value], x: Value, count: Value) -> Value:
    return x.k.select(count.within(8 * x.dtype.itemsize), direction(x, count), 0)


def _power(base: Value, exponent: Value) -> Value:
    for whole in (1, 2, 3, 4):
        if exponent.name == base.k.number(whole, base.dtype).name:
            return math.prod([base] * (whole - 1), start=base)
    return _library("pow", base, exponent)


def _library(name: str, *arguments: Value) -> Value:
    """A function of the C library, one lane at a time."""
    k = arguments[0].k
    values = k.alike(*arguments)
    result = values[0]
    if result.lanes == 1:
        return k.call(f"{name}f" if result.dtype == FLOAT else name, result, *values)
    for lane in range(result.lanes):
        result = result.with_lane(lane, _library(name, *(value.lane(lane) for value in values)))
    return result


def _elementary(name: str, x: Value) -> Value:
    own: Callable[[Value], Value] = getattr(maths, name)
    return own(x) if x.dtype == FLOAT else _library(name, x)


def _periodic(name: str, x: Value) -> Value:
    """Huge angles, infinities and NaN are left to the C library."""
    if x.dtype != FLOAT:
        return _library(name, x)
    k, result = x.k, Variable(_elementary(name, x))
    huge = ~(k.intrinsic("fabs", x) < maths.LARGEST_ANGLE)
    with k.when(maths.across(huge, operator.or_), rare=True):
        result.value = k.select(huge, _library(name, x), result.value)
    return result.value


def _intrinsic(name: str, x: Value) -> Value:
    return x.k.intrinsic(name, x)


_FUNCTIONS: Mapping[str, Callable[..., Value]] = MappingProxyType(
    {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": _divide,
        "rem": _remainder,
        "min": minimum,
        "max": maximum,
        "neg": operator.neg,
        "abs": _absolute,
        "pow": _power,
        "round": partial(_intrinsic, "rint"),
        **{name: partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil")},
        **{name: partial(_elementary, name) for name in ("exp", "log", "tanh", "erf")},
        **{name: partial(_periodic, name) for name in ("sin", "cos")},
        **{name: partial(_library, name) for name in ("tan", "asin", "acos", "atan")},
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "not": operator.invert,
        "shl": partial(_shift, operator.lshift),
        "shr": partial(_shift, operator.rshift),
        "eq": Value.equals,
        "ne": lambda a, b: ~a.equals(b),
        "lt": operator.lt,
        "le": operator.le,
        "where": lambda condition, a, b: condition.k.select(condition, a, b),
    }
)
