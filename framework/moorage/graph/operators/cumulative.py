"""Running totals along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moorage.graph.operators.builder import Builder, replaced
from moorage.graph.operators.definition import BuiltIn
from moorage.graph.operators.terms import (
    FLOAT64,
    Index,
    Term,
    exp,
    log1p,
    maximum,
    size,
    term,
    where,
    wide,
)

Step = Callable[[Term, Term, Term], tuple[Term, Term]]
"""From a total's high and low parts and the next element, two terms whose sum is the new total."""


class _Scan:
    """The formulas of one running total."""

    def __init__(self, op: Builder, axis: int, ufunc: np.ufunc) -> None:
        self.op, self.x, self.identity = op, op.input(0), ufunc.identity
        self.axis, self.reverse = op.axis(axis, self.x.rank), op.integer("reverse", 0)
        self.length, self.lag = self.x.shape[self.axis], int(bool(op.integer("exclusive", 0)))
        if not self.lag:  # The interpreter takes a serial formula one element at a time.
            flipped = (self.axis,) if self.reverse else ()
            dtype = FLOAT64 if self.x.dtype.kind == "f" else self.x.dtype
            op.shortcut = lambda array, *_: np.flip(
                ufunc.accumulate(np.flip(array, flipped), self.axis, dtype), flipped
            )

    def at(self, index: Index, offset: int) -> Index:
        step = index[self.axis] + offset
        return replaced(index, self.axis, size(self.length - 1) - step if self.reverse else step)

    def first(self, index: Index) -> Term:
        return term(self.identity, wide(self.x.dtype)) if self.lag else self.x[self.at(index, 0)]

    def extents(self, length: int) -> tuple[int, ...]:
        return replaced(self.x.shape, self.axis, max(length, 0))

    def plain(self, combine: Callable[[Term, Term], Term]) -> None:
        op, x, dtype = self.op, self.x, wide(self.x.dtype)
        totals = None if dtype == x.dtype else op.temporary("totals", dtype, x.shape)
        running = totals or op.output(x.dtype, x.shape)

        def following(index: Index) -> tuple[Index, Term]:
            element = x[self.at(index, 1 - self.lag)]
            return self.at(index, 1), combine(running[self.at(index, 0)], element)

        op.write(running, self.extents(1), lambda index: (self.at(index, 0), self.first(index)))
        op.write(running, self.extents(self.length - 1), following, serial=True)
        if totals:
            op.output(x.dtype, x.shape, totals.__getitem__)

    def carried(self, step: Step) -> None:
        """Kahan's summation: beside each total lies what rounding it has lost."""
        op, x, axis = self.op, self.x, self.axis
        pairs = op.temporary("totals", wide(x.dtype), self.extents(2 * self.length))

        def slot(place: Index, part: Term | int) -> Index:
            return replaced(place, axis, place[axis] * 2 + part)

        def first(point: Index) -> tuple[Index, Term]:
            index, part = point[:-1], point[-1]
            return slot(self.at(index, 0), part), where(part.eq(0), self.first(index), 0)

        def following(point: Index) -> tuple[Index, Term]:
            index, part = point[:-1], point[-1]
            high, low = (pairs[slot(self.at(index, 0), each)] for each in range(2))
            base, addend = step(high, low, x[self.at(index, 1 - self.lag)])
            total = base + addend
            lost = where(abs(total) < math.inf, addend - (total - base), 0)
            return slot(self.at(index, 1), part), where(part.eq(0), total, lost)

        op.write(pairs, (*self.extents(1), 2), first)
        op.write(pairs, (*self.extents(self.length - 1), 2), following, serial=True)
        op.output(x.dtype, x.shape, lambda index: pairs[slot(index, 0)])


def _sums(op: Builder) -> None:
    scan = _Scan(op, op.static_scalar(1), np.add)
    if scan.x.dtype.kind == "f":
        scan.carried(lambda high, low, element: (high, low + element))
    else:
        scan.plain(Term.__add__)


def _products(op: Builder) -> None:
    _Scan(op, op.static_scalar(1), np.multiply).plain(Term.__mul__)


def _log_sums(op: Builder) -> None:
    def step(high: Term, low: Term, element: Term) -> tuple[Term, Term]:
        peak = maximum(high, element)
        growth = log1p(exp(-abs(element - high - low))) + where(element > high, 0, low)
        return peak, where(abs(peak) < math.inf, growth, 0)

    _Scan(op, op.integer("axis", 0), np.logaddexp).carried(step)


TABLE = (
    BuiltIn("CumSum", "N X!", _sums),
    BuiltIn("CumProd", "N X!", _products),
    BuiltIn("LogCumSumExp", "F", _log_sums),
)
