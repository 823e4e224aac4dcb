"""Products by quantised weights in integers, for models that let the rows be rounded to 8 bits.

The rows are cut into the same blocks as the weights, and each block is rounded with a scale of its
own. Its products are then summed exactly, and only that sum is made a float.

A rounded block is its bytes, a float32 scale, and an int32 that takes off the weights' zero point.
Rows are dealt into *strips*, and a strip lies as [blocks, rows], in the order that a tile reads it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from moorage.plugins.compiler import Epilogue, Launch, MatMul, PanelLayout, Storage
from moorage_cpu._jit import dots
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import BYTE, FLOAT, INT32, Pointer, Value
from moorage_cpu._kernels.narrow import AHEAD_BYTES, LINE_BYTES, Form, Records, reading_cycles
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.product import TileStore
from moorage_cpu._kernels.tiles import Tile
from moorage_cpu._kernels.work import Processor, Spread, arguments, ceil_div, launch, share

VECTORS = 2
"""The width of a panel."""
_ROUNDED = "rounded"
_CHUNK = 16
"""How many values are rounded at once."""
_LARGEST_BLOCK = 256
_TRAILER = 8
_RUN_WORDS = 4
"""How many words are unrolled. The products of so many 4-bit words also fit an int16."""
_BAND_BYTES = 256 * 1024
"""A band of rounded rows stays in the second-level cache while all the panels pass."""
_TINY = 1e-30
"""A block with nothing larger counts as zeros, as its reciprocal might overflow."""


def applies(storage: Storage, target: Target) -> bool:
    sized = storage.block % _CHUNK == 0 and storage.block <= _LARGEST_BLOCK
    return storage.coarse and sized and (storage.bits == 4 or not dots.saturates(target))


def _strip_rows(target: Target) -> int:
    return 8 if target.family == "avx512" else 4


def _shift(form: Form, target: Target) -> int:
    """What is taken off every level, where the dot product reads only signed bytes."""
    return 128 if form.bits == 8 and dots.left_bytes(target) != BYTE else 0


class _Sizes(NamedTuple):
    """The arguments of this module's kernels."""

    rows: int
    depth: int
    blocks: int
    row_stride: int
    columns: int
    panels: int
    band_rows: int


@dataclass(frozen=True, slots=True)
class Round:
    """The kernel that rounds rows to 8 bits.

    Buffers: the rows, and room for them rounded. A unit of work is one row.
    """

    form: Form
    block: int
    ragged: bool
    """Whether a row's last block is short."""

    def emit(self, k: Builder) -> None:
        a, size = arguments(k, Spread, _Sizes), self.block + _TRAILER
        with share(k, a) as (row,):
            top = row & -_strip_rows(k.target)
            height = k.min(a.rows - top, _strip_rows(k.target))
            source = k.buffer(0) + row * a.row_stride
            target = k.buffer(1, BYTE) + (top * a.blocks + row - top) * size
            with k.nonempty_loop(0, a.blocks) as block:
                firsts = (block * self.block + at for at in range(0, self.block, _CHUNK))
                chunks = [self._chunk(source + first, a.depth - first) for first in firsts]
                self._round(chunks, target + block * height * size)

    def _chunk(self, start: Pointer, remaining: Value) -> Value:
        if not self.ragged:
            return start.load(_CHUNK)
        count = start.k.min(remaining, _CHUNK).convert("trunc", INT32)
        return start.load(_CHUNK, start.k.vector(range(_CHUNK), INT32) < count)

    def _round(self, chunks: Sequence[Value], target: Pointer) -> None:
        k = target.k
        # Compared as integers, a NaN is the largest of all, and so it reaches the scale.
        sizes = (chunk.convert("bitcast", INT32) & 0x7FFFFFFF for chunk in chunks)
        largest = _across("smax", functools.reduce(k.max, sizes)).convert("bitcast", FLOAT)
        factor = k.select(largest > _TINY, 127.0 / largest, 0)
        levels = [_nearest(chunk * factor) for chunk in chunks]
        # The low halves of a word's bytes hold its even steps, and the high halves its odd ones.
        order = sorted(range(_CHUNK), key=lambda at: (at // 8, at % 2 * (self.form.bits == 4)))
        for at, chunk in enumerate(levels):
            narrow = chunk.convert("trunc", BYTE)
            target[at * _CHUNK] = narrow.shuffle(narrow, order)
        zero = 1 if self.form.zeros else 2 ** (self.form.bits - 1) - _shift(self.form, k.target)
        trailer = target + self.block
        trailer.view(FLOAT)[0] = largest * (1 / 127)
        trailer.view(INT32)[1] = _across("add", functools.reduce(operator.add, levels)) * -zero


def _nearest(values: Value) -> Value:
    """Adding 1.5 × 2²³ leaves the nearest integer in a float's low bits."""
    return (values + 12582912.0).convert("bitcast", INT32) - 0x4B400000


def _across(function: str, vector: Value) -> Value:
    name = f"llvm.vector.reduce.{function}.{vector.suffix}"
    return vector.k.call(name, vector.k.number(0, vector.dtype), vector)


@dataclass(frozen=True, slots=True)
class BlockProduct:
    """The kernel that multiplies rounded rows by quantised weights.

    Buffers: the rounded rows, the weights, and the output's. A unit is a band by a panel.
    """

    form: Form
    block: int
    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, _Sizes, Records), Output(k, self.epilogue, 2)
        tile, size = Tile(_strip_rows(k.target), VECTORS, k.lanes), self.block + _TRAILER
        totals = k.stack(tile.rows * tile.columns)
        with share(k, a, a.panels) as (band, panel):
            weights, column = k.buffer(1, BYTE) + panel * a.panel_bytes, panel * tile.columns
            first = band * a.band_rows
            with k.nonempty_loop(first, k.min(first + a.band_rows, a.rows), tile.rows) as top:
                height = k.min(a.rows - top, tile.rows)
                strip = k.buffer(0, BYTE) + top * a.blocks * size
                for row, count in _tiles(height, tile.rows):
                    left = _Strip(strip + row * size, height * size, count)
                    with k.outlined():
                        self._multiply(a, left, weights, totals + row * tile.columns)
                ending = TileStore(
                    k, tile, output, totals, top * a.columns + column, a.columns, height
                )
                ending.store(column, a.columns - column)

    def _multiply(self, a: Any, left: _Strip, weights: Pointer, totals: Pointer) -> None:
        """The floats wait in memory, which leaves the registers to the integers."""
        k, form, size = weights.k, self.form, self.block + _TRAILER
        line = 4 * VECTORS * k.lanes
        record_bytes = form.words_offset + self.block // form.steps * line
        for at in range(left.height * VECTORS):
            totals[at * k.lanes] = k.filled(0)
        with k.nonempty_loop(0, a.blocks) as block:
            record = weights + block * record_bytes
            start = k.opaque(left.start + block * left.block_stride)
            rows = [start + row * size for row in range(left.height)]
            for at in range(0, record_bytes, LINE_BYTES):
                (record + (AHEAD_BYTES + at)).prefetch()
            sums = self._sums(rows, record)
            scales = [form.scale(record, vector) for vector in range(VECTORS)]
            for number, (row, row_sums) in enumerate(zip(rows, sums, strict=True)):
                own = (row + self.block).view(FLOAT).load()
                for vector, (total, scale) in enumerate(zip(row_sums, scales, strict=True)):
                    place = totals + (number * VECTORS + vector) * k.lanes
                    exact = total.value.convert("sitofp", FLOAT)
                    place.store(k.fma(exact, scale * own, place.load(k.lanes)))

    def _sums(self, rows: Sequence[Pointer], record: Pointer) -> list[list[Variable[Value]]]:
        """One block's products, for each row and each vector of columns."""
        k, form = record.k, self.form
        starts = [(row + self.block).view(INT32)[1].splat(k.lanes) for row in rows]
        zeros = [form.zero(record, at) - _shift(form, k.target) for at in range(VECTORS)]
        sums = [[Variable(each * z if form.zeros else each) for z in zeros] for each in starts]
        words = self.block // form.steps
        run = _RUN_WORDS if words % _RUN_WORDS == 0 else 2
        with k.nonempty_loop(0, words, run) as first:
            quads = self._quads((record + form.words_offset).view(INT32), first, run)
            lefts = [(row + first * form.steps).view(INT32) for row in rows]
            (_add_in_halves if dots.saturates(k.target) else _add)(sums, lefts, quads)
        return sums

    def _quads(self, words: Pointer, first: Value, count: int) -> Iterator[list[Value]]:
        """For each four steps of some words, the vectors that have their levels as bytes."""
        k = words.k
        start = words + first * (VECTORS * k.lanes)
        for word in range(count):
            line = [
                (start + (word * VECTORS + at) * k.lanes).load(k.lanes) for at in range(VECTORS)
            ]
            if self.form.bits == 8:
                yield [each ^ _shift(self.form, k.target) * 0x01010101 for each in line]
            else:
                yield from ([each >> half & 0x0F0F0F0F for each in line] for half in (0, 4))


class _Strip(NamedTuple):
    """The rows of one tile."""

    start: Pointer
    block_stride: Value
    height: int


def _tiles(height: Value, most: int) -> Iterator[tuple[Value, int]]:
    """Covers a strip with tiles whose heights are powers of two. Yields a first row and height."""
    for count in (most >> halvings for halvings in range(most.bit_length())):
        with height.k.when((height & count) > 0):
            yield height & -2 * count, count


_Sums = Sequence[Sequence[Variable[Value]]]


def _add(sums: _Sums, rows: Sequence[Pointer], quads: Iterator[list[Value]]) -> None:
    for quad, vectors in enumerate(quads):
        for row, totals in zip(rows, sums, strict=True):
            left = row[quad].splat(row.k.lanes)
            for total, levels in zip(totals, vectors, strict=True):
                total.value = dots.add_quads(total.value, levels, left)
            row.k.force_ready([total.value for total in totals])


def _add_in_halves(sums: _Sums, rows: Sequence[Pointer], quads: Iterator[list[Value]]) -> None:
    """Without a dot product, a whole run is first summed in int16."""
    halves: dict[Variable[Value], Value] = {}
    for quad, vectors in enumerate(quads):
        for row, totals in zip(rows, sums, strict=True):
            left = row[quad].splat(row.k.lanes)
            for total, levels in zip(totals, vectors, strict=True):
                pairs = dots.byte_pairs(levels, left)
                halves[total] = halves[total] + pairs if quad else pairs
            row.k.force_ready([halves[total] for total in totals])
    for total, half in halves.items():
        total.value = dots.add_halves(total.value, half)


def matmul(task: MatMul, layout: PanelLayout, processor: Processor) -> list[Launch]:
    (_, rows, depth), form, block = task.input.shape, Form.of(layout), layout.storage.block
    row_bytes, strip = layout.blocks * (block + _TRAILER), _strip_rows(processor.target)
    band = max(_BAND_BYTES // row_bytes // strip, 1) * strip
    stride = task.input.strides[1]
    sizes = _Sizes(rows, depth, layout.blocks, stride, layout.columns, layout.panels, band)

    work, spread = processor.spread(rows, rows * depth)
    buffers, room = (task.input.buffer, _ROUNDED), {_ROUNDED: rows * row_bytes}
    kernel = Round(form, block, ragged=depth % block > 0)
    rounding = launch(kernel, work, buffers, spread, sizes, temporaries=room)

    cycles = reading_cycles(layout) + rows * layout.panels * VECTORS * depth // 6
    work, spread = processor.spread(ceil_div(rows, band) * layout.panels, cycles)
    product = launch(
        BlockProduct(form, block, task.epilogue),
        work,
        (_ROUNDED, task.weights.buffer, *output_buffers(task)),
        *(spread, sizes, Records.of(layout)),
        in_place=task.epilogue.residuals,
    )
    return [replace(rounding, dtype="int8"), replace(product, dtype=layout.storage.dtype)]
