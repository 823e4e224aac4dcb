"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moorage.graph.formula import INDEX, Function
from moorage.graph.interpreter import FUNCTIONS
from moorage.graph.operators.builder import Builder
from moorage.graph.operators.definition import DTYPES, BuiltIn, operator
from moorage.graph.operators.elementwise import elementwise
from moorage.graph.operators.terms import (
    BOOL,
    FLOAT64,
    DType,
    Term,
    call,
    const,
    exp,
    expm1,
    floor,
    log,
    log1p,
    real,
    sqrt,
    where,
)
from moorage.graph.values import Node

_LARGE = 1e9
"""Past this, 1 is lost beside a number's square, even in float64."""


def _applying(function: Function) -> Callable[..., Term]:
    return lambda op, *args: call(function, *args)


def _plain(name: str, signature: str, function: Function, numpy: Any = None) -> BuiltIn:
    # Before opset 7, `broadcast` asked for rules that are not NumPy's.
    return elementwise(name, signature, _applying(function), numpy, choices={"broadcast": (0,)})


def _test(name: str, signature: str, function: Callable[..., Term], numpy: Any = None) -> BuiltIn:
    choices = {"broadcast": (0,)}
    return elementwise(name, signature, function, numpy, lambda op, _: BOOL, choices=choices)


def _fold(function: Function, args: Sequence[Term]) -> Term:
    """In halves, so that a thousand inputs do not nest a thousand deep."""
    if len(args) == 1:
        return args[0]
    half = (len(args) + 1) // 2
    return call(function, _fold(function, args[:half]), _fold(function, args[half:]))


def _folding(name: str, function: Function, numpy: Any) -> BuiltIn:
    return elementwise(
        name,
        "N*",
        lambda op, *args: _fold(function, args),
        lambda *arrays: functools.reduce(numpy, arrays),
    )


def _mod(op: Builder, x: Term, y: Term) -> Term:
    rest = x % y
    if op.integer("fmod", 0) or x.dtype.kind == "u":
        return rest
    floored = where(rest.ne(0) & (rest < 0).ne(y < 0), rest + y, rest)
    if x.dtype.kind != "f":
        return floored
    return where(rest.eq(0), where(y < 0, const(-0.0, x.dtype), 0), floored)


def _pow(op: Builder, x: Term, y: Term) -> Term:
    exponent = op.node.inputs[1]
    if exponent and exponent.constant and exponent.shape in ((), (1,)):
        power = exponent.value().item()
        if power in (1, 2, 3):
            return functools.reduce(Term.__mul__, [x] * int(power))
        if power == 0.5 and x.dtype.kind == "f":
            return where(x.eq(-math.inf), math.inf, sqrt(x))
    if y.dtype.kind != "f":
        return _real_power(x, y) if x.dtype.kind == "f" else _whole_power(x, y)
    if x.dtype.kind == "f":
        return call("pow", x, y.to(x.dtype))
    result = call("pow", x.to(FLOAT64), y.to(FLOAT64))
    # A device's `pow` may land just under a whole number, which the cast would then truncate.
    whole = call("round", result)
    rounded = where(abs(result - whole) <= abs(whole) * 1e-14, whole, result).to(x.dtype)
    exact = y.eq(floor(y)) & (abs(y) < 64)
    return where(exact, _whole_power(x, y.to(INDEX)), rounded)


def _real_power(x: Term, y: Term) -> Term:
    """A float to an integer's power. As a float, a large exponent would always be even."""
    result = call("pow", x, y.to(x.dtype))
    return where((x < 0) & (y & 1).ne(0), -abs(result), result)


def _whole_power(x: Term, y: Term) -> Term:
    """By squaring, as a float holds too few digits. A result past the dtype wraps."""
    # Past 63, only the powers of 0, 1 and -1 fit, and all that counts is whether y is odd.
    bits = where((y < 0) | (y > 63), (y & 1) + 62, y)
    result, square = const(1, x.dtype), x
    for place in range(6):
        result, square = where((bits & 1 << place).ne(0), result * square, result), square * square
    return where((y < 0) & abs(x).ne(1), 0, result)


def _sign(op: Builder, x: Term) -> Term:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


def _sinh(op: Builder, x: Term) -> Term:
    return call("tanh", x) * _cosh(op, x)


def _cosh(op: Builder, x: Term) -> Term:
    root = exp(abs(x) * 0.5)  # The square of this overflows only where the result does.
    return 0.5 * root * root + 0.5 / (root * root)


def _asinh(op: Builder, x: Term) -> Term:
    y = abs(x)
    result = where(y > _LARGE, log(y) + math.log(2), log1p(y + y * y / (1 + sqrt(1 + y * y))))
    return where(x < 0, -result, result)


def _acosh(op: Builder, x: Term) -> Term:
    result = where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt((x - 1) * (x + 1))))
    return where(x < 1, math.nan, result)


def _atanh(op: Builder, x: Term) -> Term:
    return 0.5 * (log1p(x) - log1p(-x))


def _is_inf(op: Builder, x: Term) -> Term:
    result = const(False, BOOL)
    for name, infinity in (("detect_positive", math.inf), ("detect_negative", -math.inf)):
        if op.integer(name, 1):
            result = result | x.eq(infinity)
    return result


def _shift(op: Builder, x: Term, bits: Term) -> Term:
    left = op.text("direction") == "LEFT"
    if x.dtype.kind == "u":
        return call("shl" if left else "shr", x, bits)
    # As unsigned, a negative count is past the width, and a shift fills with zeros.
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    if left:
        return call("shl", x.to(unsigned), bits.to(unsigned))
    moved = call("shr", where(x < 0, ~x, x).to(unsigned), bits.to(unsigned))
    return where(x < 0, ~moved, moved)


def _target(op: Builder, dtypes: list[DType]) -> DType:
    return DTYPES[op.integer("to")]


def _no_target(node: Node) -> str | None:
    return None if "to" in node.attributes else "Cast needs the attribute 'to'"


@operator("CastLike", "T T2")
def cast_like(op: Builder) -> None:
    x = op.input(0)
    op.output(op.input(1).dtype, x.shape, lambda index: x[index])


TABLE = (
    _plain("Add", "N N", "add", np.add),
    _plain("Sub", "N N", "sub", np.subtract),
    _plain("Mul", "N N", "mul", np.multiply),
    _plain("Div", "N N", "div", FUNCTIONS["div"]),
    _plain("Neg", "N", "neg", np.negative),
    _plain("Abs", "N", "abs", np.abs),
    _plain("Sqrt", "F", "sqrt", np.sqrt),
    _plain("Exp", "F", "exp"),
    _plain("Log", "F", "log"),
    _plain("Floor", "F", "floor", np.floor),
    _plain("Ceil", "F", "ceil", np.ceil),
    _plain("Round", "F", "round"),
    _plain("Sin", "F", "sin"),
    _plain("Cos", "F", "cos"),
    _plain("Tan", "F", "tan"),
    _plain("Asin", "F", "asin"),
    _plain("Acos", "F", "acos"),
    _plain("Atan", "F", "atan"),
    _plain("Tanh", "F", "tanh"),
    _plain("And", "B B", "and", np.logical_and),
    _plain("Or", "B B", "or", np.logical_or),
    _plain("Xor", "B B", "xor"),
    _plain("Not", "B", "not", np.logical_not),
    _plain("BitwiseAnd", "I I", "and"),
    _plain("BitwiseOr", "I I", "or"),
    _plain("BitwiseXor", "I I", "xor"),
    _plain("BitwiseNot", "I", "not"),
    _folding("Sum", "add", np.add),
    _folding("Min", "min", np.minimum),
    _folding("Max", "max", np.maximum),
    _test("Equal", "T T", _applying("eq"), np.equal),
    _test("Less", "N N", _applying("lt"), np.less),
    _test("LessOrEqual", "N N", _applying("le"), np.less_equal),
    _test("Greater", "N N", lambda op, x, y: x > y, np.greater),
    _test("GreaterOrEqual", "N N", lambda op, x, y: x >= y, np.greater_equal),
    _test("IsNaN", "F", lambda op, x: x.ne(x)),
    _test("IsInf", "F", _is_inf),
    elementwise("Mean", "F*", lambda op, *args: _fold("add", args) / len(args)),
    elementwise("Mod", "N N", _mod),
    elementwise("Pow", "N N2", _pow, choices={"broadcast": (0,)}),
    elementwise("Reciprocal", "F", lambda op, x: 1 / x, np.reciprocal),
    elementwise("Erf", "N", lambda op, x: call("erf", x.to(real(x.dtype)))),
    elementwise("Log1p", "F", lambda op, x: log1p(x)),
    elementwise("Expm1", "F", lambda op, x: expm1(x)),
    elementwise("Sign", "N", _sign),
    elementwise("Sinh", "F", _sinh),
    elementwise("Cosh", "F", _cosh),
    elementwise("Asinh", "F", _asinh),
    elementwise("Acosh", "F", _acosh),
    elementwise("Atanh", "F", _atanh),
    elementwise("BitShift", "I I", _shift, choices={"direction": ("LEFT", "RIGHT")}),
    elementwise("Where", "B T T", lambda op, *args: where(*args), np.where, lambda op, d: d[1]),
    elementwise(
        "Cast",
        "T",
        lambda op, x: x,
        lambda x: x,
        _target,
        choices={"to": DTYPES},
        refusal=_no_target,
    ),
)
