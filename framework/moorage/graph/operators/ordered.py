"""Running totals along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moorage.graph.operators.builder import Builder, replaced
from moorage.graph.operators.definition import Operator
from moorage.graph.operators.terms import (
    Index,
    Term,
    exp,
    log1p,
    maximum,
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
