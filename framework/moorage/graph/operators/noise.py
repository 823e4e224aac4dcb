"""The random operators, as functions of a key. `compilation.randomness` gives them theirs.

Element `i` is made from output `i` of the generator SplitMix64 (Steele, Lea and Flood, 2014), which
any thread can compute without the others. The key is the generator's seed.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Shape
from moorage.graph.operators.definition import DTYPES, BuiltIn, operator
from moorage.graph.operators.terms import (
    FLOAT32,
    DType,
    Index,
    Term,
    call,
    log,
    ravel,
    size,
    sqrt,
    where,
    wide,
)
from moorage.graph.values import PRIVATE_DOMAIN

_UINT64, _UINT32 = np.dtype(np.uint64), np.dtype(np.uint32)
_FLOATS = {code: dtype for code, dtype in DTYPES.items() if dtype.kind == "f"}
_INDICES = {code: dtype for code, dtype in DTYPES.items() if dtype.name in ("int32", "int64")}


def _bits(op: Builder, index: Index, shape: Shape) -> Term:
    """64 random bits for one element."""

    def stirred(value: Term, shift: int) -> Term:
        return call("xor", value, call("shr", value, shift))

    count = (ravel(index, shape) + 1).to(_UINT64)
    state = op.input(0).item().to(_UINT64) + count * 0x9E3779B97F4A7C15
    state = stirred(state, 30) * 0xBF58476D1CE4E5B9
    return stirred(stirred(state, 27) * 0x94D049BB133111EB, 31)


def _fraction(bits: Term, dtype: DType) -> Term:
    """A number in [0, 1) from the top bits, as many as `dtype` holds exactly."""
    kept = min(np.finfo(dtype).nmant + 1, 8 * bits.dtype.itemsize)
    top = call("shr", bits, 8 * bits.dtype.itemsize - kept)
    return (top.to(_UINT32) if kept <= 32 else top).to(wide(dtype)) * 2.0**-kept


def _uniform(op: Builder, bits: Term, dtype: DType) -> Term:
    low, high = op.number("low", 0.0), op.number("high", 1.0)
    return _fraction(bits, dtype) * (high - low) + low


def _normal(op: Builder, bits: Term, dtype: DType) -> Term:
    """Box and Muller's transform, of the two halves of the bits."""
    first, second = (
        _fraction(half.to(_UINT32), wide(dtype)) for half in (call("shr", bits, 32), bits)
    )
    standard = sqrt(-2 * log(1 - first)) * call("cos", second * (2 * math.pi))
    return standard * op.number("scale", 1.0) + op.number("mean", 0.0)


def _drawing(name: str, draw: Callable[[Builder, Term, DType], Term]) -> BuiltIn:
    def define(op: Builder) -> None:
        like = op.optional(1)
        shape = like.shape if like else op.ints("shape")
        dtype = _FLOATS.get(op.integer("dtype", 0), like.dtype if like else FLOAT32)
        op.require(dtype.kind == "f", "its result must be of a float type")
        op.output(dtype, shape, lambda index: draw(op, _bits(op, index, shape), dtype))

    return BuiltIn(name, "X T?", define, domain=PRIVATE_DOMAIN, choices={"dtype": _FLOATS})


TABLE = (
    _drawing("RandomNormal", _normal),
    _drawing("RandomNormalLike", _normal),
    _drawing("RandomUniform", _uniform),
    _drawing("RandomUniformLike", _uniform),
)


@operator("Bernoulli", "X F", domain=PRIVATE_DOMAIN, choices={"dtype": DTYPES})
def bernoulli(op: Builder) -> None:
    chances = op.input(1)

    def element(index: Index) -> Term:
        return _fraction(_bits(op, index, chances.shape), wide(chances.dtype)) < chances[index]

    op.output(DTYPES.get(op.integer("dtype", 0), chances.dtype), chances.shape, element)


@operator("Multinomial", "X F", domain=PRIVATE_DOMAIN, choices={"dtype": _INDICES})
def multinomial(op: Builder) -> None:
    """Each sample is the class that wins once Gumbel noise is added to the logits."""
    logits = op.input(1, rank=2)
    (rows, classes), dtype = logits.shape, wide(logits.dtype)
    shape = rows, op.integer("sample_size", 1), classes
    op.require(classes > 0, "it has no classes")

    def score(index: Index) -> Term:
        chance = _fraction(_bits(op, index, shape), dtype) + 2.0**-60  # never 0
        return logits[index[0], index[2]] - log(-log(chance))

    scores = op.temporary("scores", dtype, shape, score)
    best = op.temporary(
        "best", dtype, shape[:2], lambda i: op.reduce("max", (classes,), lambda c: scores[i + c])
    )

    def winner(index: Index) -> Term:
        def candidate(at: Index) -> Term:
            return where(scores[index + at].eq(best[index]), at[0], size(classes - 1))

        return op.reduce("min", (classes,), candidate)

    op.output(_INDICES[op.integer("dtype", 6)], shape[:2], winner)


@operator("Entropy", "", domain=PRIVATE_DOMAIN)
def entropy(op: Builder) -> None:
    """A key that no backend computes: the runtime draws it afresh in each run."""
    op.output(INDEX, (), lambda _: 0)
