"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from moorage.graph.operators.builder import Builder
from moorage.graph.operators.elementwise import elementwise
from moorage.graph.operators.terms import (
    Term,
    call,
    clamp,
    exp,
    log1p,
    maximum,
    minimum,
    real,
    sigmoid,
    tanh,
    where,
)
from moorage.graph.values import Node

_GELUS = {"approximate": ("none", "tanh")}


def softplus(x: Term) -> Term:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def elu(x: Term, alpha: float) -> Term:
    return where(x < 0, alpha * (exp(x) - 1), x)


def _clip(op: Builder, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    if x.dtype.kind != "f":
        x = maximum(x, low) if low else x
        return minimum(x, high) if high else x
    dtype = next(op.node.reads).dtype
    # A bound that is left out is the largest finite number, so infinities are always clipped.
    largest = float(np.finfo(x.dtype if dtype is None else dtype).max)
    return clamp(x, low or op.number("min", -largest), high or op.number("max", largest))


def _gelu(op: Builder, x: Term) -> Term:
    if op.text("approximate", "none") == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))


def _swish(op: Builder, x: Term) -> Term:
    return x * sigmoid(x * op.number("alpha", 1.0))


def _hard_sigmoid(op: Builder, x: Term) -> Term:
    return clamp(x * op.number("alpha", 0.2) + op.number("beta", 0.5), 0, 1)


def _selu(op: Builder, x: Term) -> Term:
    return op.number("gamma", 1.0507010221481323) * elu(x, op.number("alpha", 1.6732631921768188))


def _celu(op: Builder, x: Term) -> Term:
    alpha = op.number("alpha", 1.0)
    return maximum(x, 0) + minimum(alpha * (exp(x / alpha) - 1), 0)


def _shrink(op: Builder, x: Term) -> Term:
    value, bias, limit = x.to(real(x.dtype)), op.number("bias", 0.0), op.number("lambd", 0.5)
    exact = x.dtype.kind != "f" and bias % 1 == 0 and 0 <= bias <= np.iinfo(x.dtype).max
    x = x if exact else value  # A float holds too few of an int64's digits.
    return where(value < -limit, x + bias, where(value > limit, x - bias, 0))


def _old_prelu(node: Node) -> str | None:
    return "PRelu is not defined before opset 7" if node.opset < 7 else None


TABLE = (
    elementwise("Relu", "N", lambda op, x: maximum(x, 0)),
    elementwise("LeakyRelu", "F", lambda op, x: where(x < 0, x * op.number("alpha", 0.01), x)),
    elementwise("PRelu", "N N", lambda op, x, a: where(x < 0, x * a, x), refusal=_old_prelu),
    elementwise("ThresholdedRelu", "F", lambda op, x: where(x > op.number("alpha", 1.0), x, 0)),
    elementwise("Clip", "N N? N?", _clip),
    elementwise("Sigmoid", "F", lambda op, x: sigmoid(x)),
    elementwise("HardSigmoid", "F", _hard_sigmoid),
    elementwise("HardSwish", "F", lambda op, x: x * clamp(x * (1 / 6) + 0.5, 0, 1)),
    elementwise("Swish", "F", _swish),
    elementwise("SwiGLU", "F F", lambda op, gate, x: _swish(op, gate) * x),
    elementwise("Gelu", "F", _gelu, choices=_GELUS),
    elementwise("GeGLU", "F F", lambda op, gate, x: _gelu(op, gate) * x, choices=_GELUS),
    elementwise("Elu", "F", lambda op, x: elu(x, op.number("alpha", 1.0))),
    elementwise("Selu", "F", _selu),
    elementwise("Celu", "F", _celu),
    elementwise("Softplus", "F", lambda op, x: softplus(x)),
    elementwise("Softsign", "F", lambda op, x: x / (1 + abs(x))),
    elementwise("Mish", "F", lambda op, x: x * tanh(softplus(x))),
    elementwise("Shrink", "N", _shrink),
)
