"""Products of a few rows by a run-time factor, as of a decoder's token by its cache.

Packing that factor would cost more than the product, so these kernels read it where it lies.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.plugins.compiler import Epilogue, Launch, MatMul
from moorage.plugins.sizes import known
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import Pointer, Value
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.sums import Totals
from moorage_cpu._kernels.tiles import LINE
from moorage_cpu._kernels.transpose import transposed
from moorage_cpu._kernels.work import Processor, Spread, arguments, ceil_div, launch, share

MAX_ROWS = 2
_VECTORS = 4
_AHEAD = 32
"""How many lines of the factor ahead a kernel asks for, as a cache comes from memory."""


class _Sizes(NamedTuple):
    """The arguments of both kernels."""

    rows: int
    depth: int
    columns: int
    strips: int
    """A unit of work is one row by one strip of the columns."""
    left_batch: int
    left_row: int
    left_step: int
    right_batch: int
    right_step: int
    right_column: int


@contextmanager
def _units(k: Builder, a: Any, width: int) -> Iterator[tuple[Pointer, Pointer, Value, Value]]:
    """Loop over an item's units: the row, the factor, the first column and the row's offset."""
    with share(k, a, a.strips, a.rows) as (batch, strip, row):
        left = k.buffer(0) + (batch * a.left_batch + row * a.left_row)
        offset = (batch * a.rows + row) * a.columns
        yield left, k.buffer(1) + batch * a.right_batch, strip * width, offset


@dataclass(frozen=True, slots=True)
class WeightedRows:
    """For a factor whose columns are adjacent: its rows, weighted and added up."""

    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, _Sizes), Output(k, self.epilogue, 2)
        with _units(k, a, _VECTORS * k.lanes) as (left, right, first, offset):
            columns = [first + at * k.lanes for at in range(_VECTORS)]
            masks = [k.first(a.columns - column) for column in columns]
            totals = Totals(k.filled(0), _VECTORS, sums=True)
            with k.nonempty_loop(0, a.depth) as step:
                weight, row = left[step * a.left_step].splat(k.lanes), right + step * a.right_step
                terms = [(row + at).load(k.lanes, m) for at, m in zip(columns, masks, strict=True)]
                for column in columns[:: LINE // k.lanes]:
                    (row + column + _AHEAD * a.right_step).prefetch(level=2)
                totals.update(lambda at, total: k.fma(weight, terms[at], total))
            for at, (column, mask) in enumerate(zip(columns, masks, strict=True)):
                output.channels(column, mask)(totals.result(at), offset + column)


@dataclass(frozen=True, slots=True)
class Dots:
    """For factors that both lie along the depth: a vector of sums for each of a few columns."""

    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, _Sizes), Output(k, self.epilogue, 2)
        with _units(k, a, k.lanes) as (left, right, first, offset):
            # Columns past the end repeat the last one.
            starts = [
                right + k.min(first + at, a.columns - 1) * a.right_column for at in range(k.lanes)
            ]
            totals = Totals(k.filled(0), k.lanes, sums=True)
            with k.nonempty_loop(0, a.depth, k.lanes) as step:
                mask = k.first(a.depth - step)
                row = (left + step).load(k.lanes, mask)
                terms = [(each + step).load(k.lanes, mask) for each in starts]
                for each in starts:
                    (each + step + _AHEAD * a.right_column).prefetch(level=2)
                totals.update(lambda at, total: k.fma(row, terms[at], total))
            sums = transposed([totals.result(at) for at in range(k.lanes)])
            while len(sums) > 1:
                sums = [low + high for low, high in zip(sums[::2], sums[1::2], strict=True)]
            output.channels(first, k.first(a.columns - first))(sums[0], offset + first)


def thin_product(task: MatMul, processor: Processor) -> Launch | None:
    """None if the factors lie in no way that these kernels read."""
    (batch, rows, depth), columns = task.input.shape, task.output.shape[2]
    kernel: WeightedRows | Dots
    if known(task.weights.strides[2] == 1):
        kernel, width = WeightedRows(task.epilogue), _VECTORS * processor.target.lanes
    elif known(task.weights.strides[1] == 1) and known(task.input.strides[2] == 1):
        kernel, width = Dots(task.epilogue), processor.target.lanes
    else:
        return None
    strips = ceil_div(columns, width)
    sizes = _Sizes(rows, depth, columns, strips, *task.input.strides, *task.weights.strides)
    work, spread = processor.spread(batch * rows * strips, batch * rows * depth * columns // 4)
    buffers = (task.input.buffer, task.weights.buffer, *output_buffers(task))
    return launch(kernel, work, buffers, spread, sizes, in_place=task.epilogue.residuals)
