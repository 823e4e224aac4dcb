"""Long float32 sums that do not drift.

A running sum rounds every term to the last place of the total, so it is only good for a short run
of terms. After each run it is *carried*: a second, high part takes what it can hold of the sum,
and the next run starts from the remainder. That is Kahan's summation, with a run for each term.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import FLOAT, Pointer, Value

_RUN = 128
"""The terms between two carries. Their sum is off by less than 4e-6 of their magnitudes'."""
_PASSES = 32
"""The passes of a product between two carries."""


def _carried(high: Value, low: Value) -> tuple[Value, Value]:
    """The same sum, with as much of it as possible in the high part."""
    k, total = high.k, high + low
    return total, k.select(k.intrinsic("fabs", total) < math.inf, low - (total - high), 0)


class Totals:
    """Running results that take their terms in step. Those that are float32 sums are carried."""

    def __init__(self, start: Value, count: int = 1, *, sums: bool) -> None:
        self._k = start.k
        self._running = [Variable(start) for _ in range(count)]
        self._high = (
            [Variable(start) for _ in range(count)] if sums and start.dtype == FLOAT else []
        )
        self._left = Variable(self._k.number(_RUN))

    def update(self, step: Callable[[int, Value], Value]) -> None:
        """Give each total one more term. `step` makes its new value from its position and old."""
        for position, total in enumerate(self._running):
            total.value = step(position, total.value)
        if self._high:
            self._left.value -= 1
            with self._k.when(self._left.value.equals(0), rare=True):
                self._left.value = self._k.number(_RUN)
                for high, low in zip(self._high, self._running, strict=True):
                    high.value, low.value = _carried(high.value, low.value)

    def take(self, term: Value, combine: Callable[[Value, Value], Value]) -> None:
        self.update(lambda _, total: combine(total, term))

    def result(self, position: int = 0) -> Value:
        low = self._running[position].value
        return self._high[position].value + low if self._high else low


def carry_pass(
    k: Builder, sums: Pointer, highs: Pointer, count: Value, number: Value, last: Value
) -> None:
    """Follows each pass of a product, which has added to `count` sums in memory.

    `highs` is room for as many, which a shallow product never touches. After the `last` pass,
    `sums` are whole.
    """
    due = (number >= _PASSES - 1) & (last | ((number + 1) % _PASSES).equals(0))
    with k.when(due, rare=True), k.nonempty_loop(0, count, k.lanes) as at:
        earlier = k.select(number < _PASSES, 0, (highs + at).load(k.lanes))
        high, low = _carried(earlier, (sums + at).load(k.lanes))
        highs[at], sums[at] = high, k.select(last, high, low)
