"""Operators that depend on the order along an axis: running totals, and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand, replaced
from moorage.graph.operators.definition import Operator, operator
from moorage.graph.operators.terms import (
    Index,
    Term,
    call,
    exp,
    log1p,
    maximum,
    nearest,
    size,
    where,
    wide,
)


def _accumulate(
    op: Builder, axis: int, combine: Callable[[Term, Term], Term], ufunc: np.ufunc
) -> None:
    x, reverse = op.input(0), op.integer("reverse", 0)
    axis = op.axis(axis, x.rank)
    length, lag = x.shape[axis], int(bool(op.integer("exclusive", 0)))
    totals = None if wide(x.dtype) == x.dtype else op.temporary("totals", wide(x.dtype), x.shape)
    running = totals or op.output(x.dtype, x.shape)

    def at(index: Index, offset: int) -> Index:
        step = index[axis] + offset
        return replaced(index, axis, size(length - 1) - step if reverse else step)

    def first(index: Index) -> tuple[Index, Term | int]:
        return at(index, 0), ufunc.identity if lag else x[at(index, 0)]

    def following(index: Index) -> tuple[Index, Term]:
        return at(index, 1), combine(running[at(index, 0)], x[at(index, 1 - lag)])

    op.write(running, replaced(x.shape, axis, 1), first)
    op.write(running, replaced(x.shape, axis, max(length - 1, 0)), following, serial=True)
    if totals:
        op.output(x.dtype, x.shape, totals.__getitem__)
    if not lag:  # The interpreter takes a serial formula one element at a time.
        turned = (axis,) if reverse else ()
        op.shortcut = lambda array, *_: np.flip(
            ufunc.accumulate(np.flip(array, turned), axis, wide(x.dtype)), turned
        )


def _log_add_exp(a: Term, b: Term) -> Term:
    peak = maximum(a, b)
    return where(abs(peak) < math.inf, peak + log1p(exp(-abs(a - b))), peak)


def _ahead(x: Operand, axis: int, largest: int, index: Index, own: Term, rival: Term) -> Term:
    """Whether position `own` sorts before `rival`. A NaN is largest; past the end is last."""
    length = x.shape[axis]
    values = [x[replaced(index, axis, nearest(place, length))] for place in (own, rival)]
    high, low = values if largest else values[::-1]
    beats = (high > low) | (high.ne(high) & low.eq(low))
    ties = high.eq(low) | (high.ne(high) & low.ne(low)) | (maximum(own, rival) >= size(length))
    return (ties & (own < rival)) | (~ties & beats)


@operator("TopK", "N X!?", outputs=2)
def top_k(op: Builder) -> None:
    """Sorts positions with a bitonic network, whose rounds all have one formula."""
    x = op.input(0)
    axis, largest = op.axis(op.integer("axis", -1), x.rank), op.integer("largest", 1)
    count = op.static_scalar(1) if op.optional(1) else op.integer("k")
    op.require(0 <= count <= x.shape[axis], "k is out of range")
    levels = max(x.shape[axis] - 1, 0).bit_length()
    padded = replaced(x.shape, axis, 1 << levels)
    orders = (
        op.temporary("even", INDEX, padded, lambda index: index[axis]),
        op.temporary("odd", INDEX, padded),
    )

    def exchange(source: Operand, target: Operand, run: int, distance: int) -> None:
        def assign(index: Index) -> tuple[Index, Term]:
            place = index[axis]
            own = source[index]
            rival = source[replaced(index, axis, call("xor", place, size(distance)))]
            takes_first = (place & size(distance)).eq(0).eq((place & size(run)).eq(0))
            stays = _ahead(x, axis, largest, index, own, rival).eq(takes_first)
            return index, where(stays, own, rival)

        op.write(target, padded, assign)

    rounds = [(2 << level, 1 << gap) for level in range(levels) for gap in range(level, -1, -1)]
    for number, (run, distance) in enumerate(rounds):
        exchange(orders[number % 2], orders[1 - number % 2], run, distance)
    order, shape = orders[len(rounds) % 2], replaced(x.shape, axis, count)
    op.output(x.dtype, shape, lambda i: x[replaced(i, axis, nearest(order[i], x.shape[axis]))])
    op.output(INDEX, shape, order.__getitem__, position=1)


TABLE = (
    Operator(
        "CumSum", "N X!", lambda op: _accumulate(op, op.static_scalar(1), Term.__add__, np.add)
    ),
    Operator(
        "CumProd",
        "N X!",
        lambda op: _accumulate(op, op.static_scalar(1), Term.__mul__, np.multiply),
    ),
    Operator(
        "LogCumSumExp",
        "F",
        lambda op: _accumulate(op, op.integer("axis", 0), _log_add_exp, np.logaddexp),
    ),
)
