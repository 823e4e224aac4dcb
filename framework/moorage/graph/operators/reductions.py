"""Reductions over some of the axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Combiner, Operand, Reader
from moorage.graph.operators.definition import BuiltIn
from moorage.graph.operators.slices import Slices
from moorage.graph.operators.terms import (
    BOOL,
    UINT8,
    DType,
    Index,
    Term,
    const,
    exp,
    log,
    log1p,
    real,
    size,
    sqrt,
    where,
    wide,
)

Reduction = Callable[[Slices, Operand], Reader]
"""Makes the function from a slice's key to its result."""


def _output(op: Builder, slices: Slices, dtype: DType, result: Reader) -> None:
    if op.integer("keepdims", 1):
        op.output(dtype, slices.kept, lambda index: result(slices.key(index)))
    else:
        op.output(dtype, slices.keys, result)


def _reducing(name: str, kind: str, reduction: Reduction) -> BuiltIn:
    def define(op: Builder) -> None:
        x, named = op.input(0), op.static(1, "axes")
        everything = () if op.integer("noop_with_empty_axes", 0) else range(x.rank)
        slices = Slices(op, x.shape, {op.axis(axis, x.rank) for axis in named or everything})
        _output(op, slices, x.dtype, reduction(slices, x))

    return BuiltIn(name, f"{kind} X!?", define)


def _simple(
    function: Combiner,
    before: Callable[[Term], Term] = lambda value: value,
    after: Callable[[Term], Term] | None = None,
) -> Reduction:
    def result(slices: Slices, x: Operand, key: Index) -> Term:
        dtype = UINT8 if x.dtype == BOOL else real(x.dtype) if after else wide(x.dtype)
        value = slices.reduce(function, key, lambda index: before(x[index].to(dtype)))
        return after(value) if after else value

    return lambda slices, x: lambda key: result(slices, x, key)


def _mean(slices: Slices, x: Operand) -> Reader:
    if x.dtype.kind == "f":
        return lambda key: slices.mean(key, x.__getitem__)
    return lambda key: _whole_mean(slices, key, x)


def _whole_mean(slices: Slices, key: Index, x: Operand) -> Term:
    """The mean of integers, truncated. It fits their dtype, though their sum may not."""
    if x.dtype.itemsize < 8:
        return slices.mean(key, lambda index: x[index].to(INDEX))
    count = size(max(math.prod(slices.extents), 1), x.dtype)
    rests = slices.reduce("add", key, lambda index: x[index] % count)
    whole = slices.reduce("add", key, lambda index: x[index] // count) + rests // count
    if x.dtype.kind == "u":
        return whole
    # The mean is `whole + rest / count`. Truncating moves it if those two differ in sign.
    rest = rests % count
    return whole - ((whole > 0) & (rest < 0)).to(INDEX) + ((whole < 0) & (rest > 0)).to(INDEX)


def log_of_powers(slices: Slices, key: Index, shifted: Reader) -> Term:
    """log(sum(exp(shifted))), where the peak of `shifted` is 0.

    The peak's 1 is kept out of the sum, where it would swallow small terms.
    """

    def smaller(index: Index) -> Term:
        value = shifted(index)
        return where(value.eq(0), 0, exp(value))

    rest = slices.reduce("add", key, smaller)
    peaks = slices.reduce("add", key, lambda index: shifted(index).eq(0).to(rest.dtype))
    return log1p(rest + (peaks - 1))


def _log_sum_exp(slices: Slices, x: Operand) -> Reader:
    dtype = real(x.dtype)

    def result(key: Index) -> Term:
        peak = peaks[key]
        logarithm = log_of_powers(slices, key, lambda index: x[index].to(dtype) - peak)
        return where(abs(peak) < math.inf, peak + logarithm, peak)

    peaks = slices.each("peak", dtype, lambda k: slices.reduce("max", k, lambda i: x[i].to(dtype)))
    return result


def position_of(slices: Slices, x: Operand, function: Combiner, last: bool = False) -> Reader:
    """Where each slice has its extreme. A NaN wins, as in NumPy."""
    length = math.prod(slices.extents)
    best = slices.each("best", wide(x.dtype), lambda k: slices.reduce(function, k, x.__getitem__))

    def result(key: Index) -> Term:
        def position(index: Index) -> Term:
            value = x[index]
            hit = value.eq(best[key]) | value.ne(value)
            return where(hit, slices.offset(index), const(0) if last else size(length - 1))

        return slices.reduce("max" if last else "min", key, position)

    return result


def _arg(name: str, function: Combiner) -> BuiltIn:
    def define(op: Builder) -> None:
        x = op.input(0)
        slices = Slices(op, x.shape, [op.axis(op.integer("axis", 0), x.rank)])
        op.require(slices.extents != (0,) or 0 in slices.keys, "its axis is empty")
        last = bool(op.integer("select_last_index", 0))
        _output(op, slices, INDEX, position_of(slices, x, function, last))

    return BuiltIn(name, "N", define)


TABLE = (
    _reducing("ReduceSum", "N", _simple("add")),
    _reducing("ReduceProd", "N", _simple("mul")),
    _reducing("ReduceMax", "T", _simple("max")),
    _reducing("ReduceMin", "T", _simple("min")),
    _reducing("ReduceL1", "N", _simple("add", abs)),
    _reducing("ReduceL2", "N", _simple("add", lambda x: x * x, sqrt)),
    _reducing("ReduceSumSquare", "N", _simple("add", lambda x: x * x)),
    _reducing("ReduceLogSum", "N", _simple("add", after=log)),
    _reducing("ReduceMean", "N", _mean),
    _reducing("ReduceLogSumExp", "N", _log_sum_exp),
    _arg("ArgMax", "max"),
    _arg("ArgMin", "min"),
)
