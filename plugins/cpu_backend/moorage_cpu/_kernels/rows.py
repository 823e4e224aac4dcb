"""Softmax and normalisation, a row at a time while it is in the first-level cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from moorage.plugins.compiler import Epilogue, Launch, LayerNorm, Softmax
from moorage_cpu._jit import functions, maths
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import FLOAT, Pointer, Value
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.sums import Totals
from moorage_cpu._kernels.work import (
    Processor,
    Spread,
    arguments,
    ceil_div,
    float_bits,
    from_bits,
    launch,
    share,
)


class _Rows(NamedTuple):
    """The arguments of both kernels."""

    columns: int
    epsilon: int
    """As `float_bits` gives it."""


@dataclass(frozen=True, slots=True)
class _Row:
    """One row of the input, walked a vector at a time."""

    start: Pointer
    columns: Value

    def fold(
        self,
        combine: Callable[[Value, Value], Value],
        nothing: float,
        term: Callable[[Value], Value] = lambda x: x,
        keep: Pointer | None = None,
    ) -> Value:
        """The terms of the row's elements, combined, and also stored at `keep` if it is given."""
        k = self.start.k
        total = Totals(k.filled(nothing), sums=combine is operator.add)
        for column, mask in k.strips(0, self.columns):
            value = term((self.start + column).load(k.lanes, mask))
            if keep is not None:
                (keep + column).store(value, mask)
            total.take(value if mask is None else k.select(mask, value, nothing), combine)
        return maths.across(total.result(), combine)

    def finish(self, output: Output, offset: Value, result: Callable[[Value], Value]) -> None:
        k = self.start.k
        for column, mask in k.strips(0, self.columns):
            value = result((self.start + column).load(k.lanes, mask))
            output.channels(column, mask)(value, offset + column)


@dataclass(frozen=True, slots=True)
class Exponentials:
    """Softmax. The output holds the exponentials until their sum is known."""

    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, _Rows), Output(k, self.epilogue, 1)
        with share(k, a) as (number,):
            offset = number * a.columns
            row, kept = _Row(k.buffer(0) + offset, a.columns), k.buffer(1) + offset
            # A NaN may slip past this maximum, but then it spoils the sum.
            peak = row.fold(k.max, -math.inf)
            scale = 1.0 / row.fold(operator.add, 0, lambda x: maths.exp(x - peak), kept)
            _Row(kept, a.columns).finish(output, offset, lambda x: x * scale)


@dataclass(frozen=True, slots=True)
class Normalise:
    """The kernel of layer and RMS normalisation."""

    epilogue: Epilogue
    centred: bool

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, _Rows), Output(k, self.epilogue, 1)
        count = functions.cast(a.columns, FLOAT)
        with share(k, a) as (number,):
            row = _Row(k.buffer(0) + number * a.columns, a.columns)
            mean = row.fold(operator.add, 0) / count if self.centred else 0
            variance = row.fold(operator.add, 0, lambda x: (x - mean) * (x - mean)) / count
            scale = 1.0 / k.intrinsic("sqrt", variance + from_bits(a.epsilon))
            row.finish(output, number * a.columns, lambda x: (x - mean) * scale)


def softmax(task: Softmax, processor: Processor) -> list[Launch]:
    return [_by_rows(Exponentials(task.epilogue), task, processor, ())]


def layer_norm(task: LayerNorm, processor: Processor) -> list[Launch]:
    return [
        _by_rows(Normalise(task.epilogue, task.centred), task, processor, task.epilogue.residuals)
    ]


def _by_rows(
    kernel: Exponentials | Normalise,
    task: Softmax | LayerNorm,
    processor: Processor,
    residuals: tuple[str, ...],
) -> Launch:
    rows, columns = task.input.shape
    work, spread = processor.spread(
        rows, rows * (80 + 16 * ceil_div(columns, processor.target.lanes))
    )
    buffers, in_place = (task.input.buffer, *output_buffers(task)), (task.input.buffer, *residuals)
    record = _Rows(columns, float_bits(task.epsilon if isinstance(task, LayerNorm) else 0))
    return launch(kernel, work, buffers, spread, record, in_place=in_place)
