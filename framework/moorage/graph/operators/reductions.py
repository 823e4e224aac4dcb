"""Reductions, running totals and ranks along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Combiner, Operand, replaced
from moorage.graph.operators.definition import Operator
from moorage.graph.operators.slices import Slices
from moorage.graph.operators.terms import (
    BOOL,
    UINT8,
    DType,
    Index,
    Term,
    call,
    const,
    exp,
    log,
    real,
    size,
    sqrt,
    where,
    wide,
)

Reader = Callable[[Index], Term]
Reduction = Callable[[Slices, Operand], Reader]
"""Makes the function from a slice's key to its result."""


def _output(op: Builder, slices: Slices, dtype: DType, result: Reader) -> None:
    if op.integer("keepdims", 1):
        op.output(dtype, slices.kept, lambda index: result(slices.key(index)))
    else:
        op.output(dtype, slices.keys, result)


def _reducing(name: str, kind: str, reduction: Reduction) -> Operator:
    def define(op: Builder) -> None:
        x, named = op.input(0), op.static(1, "axes")
        everything = () if op.integer("noop_with_empty_axes", 0) else range(x.rank)
        slices = Slices(op, x.shape, {op.axis(axis, x.rank) for axis in named or everything})
        _output(op, slices, x.dtype, reduction(slices, x))

    return Operator(name, f"{kind} X!?", define)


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
    return lambda key: slices.mean(key, x.__getitem__)


def _log_sum_exp(slices: Slices, x: Operand) -> Reader:
    dtype = real(x.dtype)

    def finite_peak(key: Index) -> Term:
        peak = slices.reduce("max", key, lambda index: x[index].to(dtype))
        return where(abs(peak) < math.inf, peak, 0)

    def result(key: Index) -> Term:
        powers = slices.reduce("add", key, lambda index: exp(x[index].to(dtype) - peaks[key]))
        return log(powers) + peaks[key]

    peaks = slices.each("peak", dtype, finite_peak)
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


def _arg(name: str, function: Combiner) -> Operator:
    def define(op: Builder) -> None:
        x = op.input(0)
        slices = Slices(op, x.shape, [op.axis(op.integer("axis", 0), x.rank)])
        op.require(slices.extents != (0,) or 0 in slices.keys, "its axis is empty")
        last = bool(op.integer("select_last_index", 0))
        _output(op, slices, INDEX, position_of(slices, x, function, last))

    return Operator(name, "N", define)


def _running(name: str, function: Combiner, neutral: int) -> Operator:
    def define(op: Builder) -> None:
        x = op.input(0)
        axis = op.axis(op.static_scalar(1), x.rank)
        length, lag = x.shape[axis], int(bool(op.integer("exclusive", 0)))
        reverse = op.integer("reverse", 0)
        narrow = wide(x.dtype) != x.dtype
        totals = op.temporary("totals", wide(x.dtype), x.shape) if narrow else None
        running = totals or op.output(x.dtype, x.shape)

        def at(index: Index, offset: int) -> Index:
            step = index[axis] + offset
            return replaced(index, axis, size(length - 1) - step if reverse else step)

        def first(index: Index) -> tuple[Index, Term | int]:
            return at(index, 0), neutral if lag else x[at(index, 0)]

        def following(index: Index) -> tuple[Index, Term]:
            return at(index, 1), call(function, running[at(index, 0)], x[at(index, 1 - lag)])

        op.write(running, replaced(x.shape, axis, 1), first)
        op.write(running, replaced(x.shape, axis, max(length - 1, 0)), following, serial=True)
        if totals:
            op.output(x.dtype, x.shape, totals.__getitem__)

    return Operator(name, "N X!", define)


def _top_k(op: Builder) -> None:
    x = op.input(0)
    axis, largest = op.axis(op.integer("axis", -1), x.rank), op.integer("largest", 1)
    count = op.static_scalar(1) if op.optional(1) else op.integer("k")
    op.require(0 <= count <= x.shape[axis], "k is out of range")
    shape, slices = replaced(x.shape, axis, count), Slices(op, x.shape, [axis])

    def rank(index: Index) -> tuple[Index, Term]:
        """An element goes to the place of its rank; those past k all go to one spare place."""

        def ahead(other: Index) -> Term:
            own, rival = x[index], x[other]
            high, low = (rival, own) if largest else (own, rival)
            beats = (high > low) | (high.ne(high) & low.eq(low))
            ties = high.eq(low) | (high.ne(high) & low.ne(low))
            return (beats | (ties & (other[axis] < index[axis]))).to(INDEX)

        return index, slices.reduce("add", slices.key(index), ahead)

    def place(index: Index) -> tuple[Index, Term]:
        return replaced(index, axis, call("min", ranks[index], size(count))), index[axis]

    ranks = op.temporary("ranks", INDEX, x.shape)
    order = op.temporary("order", INDEX, replaced(x.shape, axis, count + 1), lambda index: 0)
    op.write(ranks, x.shape, rank)
    op.write(order, x.shape, place)
    op.output(x.dtype, shape, lambda index: x[replaced(index, axis, order[index])])
    op.output(INDEX, shape, order.__getitem__, position=1)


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
    _running("CumSum", "add", 0),
    _running("CumProd", "mul", 1),
    Operator("TopK", "N X!?", _top_k, outputs=2),
)
