"""QuantizeLinear and DequantizeLinear as links of a chain.

An 8-bit tensor holds *levels*: whole numbers that stand for `(level - zero) * scale`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moorage.graph.formula import Call, Const, Expr
from moorage.graph.operators.quantisation import quantised
from moorage.graph.operators.terms import FLOAT32, INT32, DType, Term, call, clamp, const
from moorage.graph.values import Node, Tensor

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


class Quantiser(NamedTuple):
    """A node between float32 and 8 bits, in either direction, with one scale for all elements."""

    node: Node
    source: Tensor
    scale: Tensor
    zero: Tensor | None

    @classmethod
    def of(cls, node: Node | None) -> Quantiser | None:
        if node is None or node.domain or node.op not in ("QuantizeLinear", "DequantizeLinear"):
            return None
        (source, scale, *_), zero, result = node.reads, node.input(2), next(node.writes)
        real, levels = (source, result) if node.op == "QuantizeLinear" else (result, source)
        lone = all(is_per_tensor(tensor, source) for tensor in (scale, zero) if tensor)
        typed = real.dtype == scale.dtype == FLOAT32 and levels.dtype in BYTES
        precise = node.attributes.get("precision", 0) in (0, 1)
        return cls(node, source, scale, zero) if lone and typed and precise else None


def is_per_tensor(parameter: Tensor, source: Tensor) -> bool:
    """Whether a scale or zero point has one element, which can be broadcast to `source`."""
    shape = parameter.shape
    return shape == () or (shape == (1,) and (parameter.constant or bool(source.shape)))


@dataclass(frozen=True, slots=True)
class _Levels(Call):
    """A cast to 8 bits that remembers its value as a float, so that dequantising can undo it."""

    steps: Expr
    zero: int


def dequantised(levels: Term, scale: Term, zero: Term) -> Term:
    if isinstance(levels.expr, _Levels) and isinstance(zero.expr, Const):
        return (Term(levels.expr.steps) + (levels.expr.zero - zero.expr.value)) * scale
    return (levels.to(INT32) - zero.to(INT32)).to(FLOAT32) * scale


def requantised(value: Term, scale: Term, zero: Term, dtype: DType) -> Term:
    """Quantises the result of integer arithmetic, in the fewest operations for each element.

    As in ONNX's own quantised operators, the scales are divided by each other first. An activation
    that only clips becomes part of the saturation.
    """
    number, offset = scale.expr, zero.expr
    if not (
        isinstance(number, Const) and isinstance(offset, Const) and 0 < number.value < math.inf
    ):
        return quantised(value / scale, zero, dtype)
    limits = np.iinfo(dtype)
    ratio = value.expr if number.value == 1 else _divided(value.expr, number.value, {}).expr
    steps = call("round", _clamped(ratio, limits.min - offset.value, limits.max - offset.value))
    whole = steps.to(INT32) + offset.value
    return Term(_Levels("cast", (whole.expr,), dtype, steps.expr, int(offset.value)))


def _divided(value: Expr, scale: float, done: dict[int, Term]) -> Term:
    """`value / scale`, with the division moved onto the factors that the value already has."""
    if id(value) in done:
        return done[id(value)]
    match value:
        case Const():
            with np.errstate(all="ignore"):
                result = const(float(np.float32(value.value) / np.float32(scale)), FLOAT32)
        case Call(function="add" | "sub" | "min" | "max"):
            result = call(value.function, *(_divided(arg, scale, done) for arg in value.args))
        case Call(function="mul", args=(left, Const() | Call(function="min" | "max") as right)):
            result = Term(left) * _divided(right, scale, done)
        case Call(function="mul", args=(left, right)):
            result = Term(left) * (Term(right) / scale)
        case _:
            result = Term(value) / scale
    return done.setdefault(id(value), result)


def _clamped(value: Expr, low: float, high: float) -> Term:
    match value:
        case Call(function="min", args=(inner, Const(value=bound))) if not math.isnan(bound):
            return _clamped(inner, low, min(max(bound, low), high))
        case Call(function="max", args=(inner, Const(value=bound))) if not math.isnan(bound):
            return _clamped(inner, min(max(bound, low), high), high)
    return clamp(Term(value), low, high)
