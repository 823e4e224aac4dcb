"""The integer kernel of convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from moorage.plugins.compiler import Convolution, Epilogue, Launch, MatMul
from moorage.plugins.sizes import known, maximum, minimum, where
from moorage_cpu._jit import dots
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BYTE, INT32, Pointer, Value
from moorage_cpu._kernels import tiles
from moorage_cpu._kernels.geometry import Geometry, output_pitch
from moorage_cpu._kernels.integer.levels import Dot, zero_buffer
from moorage_cpu._kernels.integer.packing import BytePanels
from moorage_cpu._kernels.integer.rows import INTERLEAVED, Rows, Source, interleave
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.tiles import Block, Tile
from moorage_cpu._kernels.work import (
    Processor,
    arguments,
    ceil_div,
    launch,
    part,
    round_up,
    unravel,
)

_LINE = 64
"""The bytes of a cache line, and of the longest vector."""
_MAX_ROWS = 256
_BLOCK_BYTES = 256 * 1024
"""A block's rows take about this much at most, so that they stay in the second-level cache."""
_SCRATCH = "rows"


class _Problem(NamedTuple):
    """The sizes of an integer product. For each group, [rows, depth] by [depth, columns]."""

    rows: int
    depth: int
    columns: int
    out_pitch: int
    channels: int
    """Those of one group of the input."""
    input_size: int
    has_zero: int
    steps: int
    panel_bytes: int
    row_levels: int
    """How far apart a convolution's rows lie in scratch."""


class _Cut(NamedTuple):
    """How the work is shared out. An item is a block of rows by a bundle of panels."""

    blocks: int
    panels: int
    bundles: int
    scratch_bytes: int
    """Each thread's."""


@dataclass(frozen=True, slots=True)
class IntegerProduct:
    """The kernel that multiplies 8-bit levels.

    Buffers: the input, its zero point, the packed weights, scratch, and the output's.
    """

    source: Source
    dot: Dot
    tile: Tile
    offsets: bool
    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a = arguments(k, _Problem, _Cut, *[Geometry] * (self.source == "windows"))
        group, block, bundle = unravel(k.item, a.blocks, a.bundles)
        (top, bottom), width = part(a.rows, a.blocks, block), self.tile.columns
        byte, zero = self.dot.zero(k, 1, a.has_zero)
        rows = Rows(k, a, self.dot, k.buffer(3, BYTE) + k.thread * a.scratch_bytes, byte)
        rows.fetch(self.source, group, top, bottom)
        totals = k.stack(_MAX_ROWS, INT32)
        if self.offsets:
            with k.nonempty_loop(0, bottom - top) as row:
                totals[row] = rows.total(row)
        output, tiled = Output(k, self.epilogue, 4), Block(k, self.tile, bottom - top)
        first, sums = k.stack(width, INT32), k.stack(self.tile.rows * width, INT32)
        with k.nonempty_loop(*part(a.panels, a.bundles, bundle)) as number:
            panel = (k.buffer(2, BYTE) + (group * a.panels + number) * a.panel_bytes).view(INT32)
            first.store(panel.load(width) * -zero)
            column = number * width
            channel = group * a.columns + column
            for case in k.cases([column + width <= a.columns]):
                masks = [
                    None if case == 0 else k.first(a.columns - column - at)
                    for at in range(0, width, k.lanes)
                ]
                stores = [output.channels(channel + at * k.lanes, m) for at, m in enumerate(masks)]
                for tile in tiled.tiles():
                    self._multiply(k, a, rows, tile, bottom - top, panel, first, sums)
                    corner = (top + tile.first) * a.out_pitch + channel
                    self._store(k, a, tile, (sums, totals, panel + width), stores, corner)

    def _multiply(
        self,
        k: Builder,
        a: Any,
        rows: Rows,
        tile: tiles.Rows,
        block_rows: Value,
        panel: Pointer,
        first: Pointer,
        sums: Pointer,
    ) -> None:
        """One tile, which fetches its share of the next panel meanwhile."""
        width, heights = self.tile.columns, self.tile.heights
        weights = (panel + width * (1 + self.offsets)).view(dots.INT8)
        stride = k.min(k.number(width * self.dot.terms * self.tile.rows) // block_rows + 1, _LINE)
        ahead = weights + (a.panel_bytes + tile.number * a.steps * stride)
        for case in k.cases([tile.count > lower for lower in heights[1:]]):
            with k.outlined():
                # A tile without code for its height repeats its last row.
                numbers = [tile.first + k.min(tile.count - 1, at) for at in range(heights[case])]
                starts = [k.opaque(rows.start + row * rows.pitch).view(INT32) for row in numbers]
                self._sum(k, starts, weights, a.steps, (ahead, stride), first, sums)

    def _sum(
        self,
        k: Builder,
        starts: Sequence[Pointer],
        weights: Pointer,
        steps: Value,
        fetch: tuple[Pointer, Value],
        first: Pointer,
        sums: Pointer,
    ) -> None:
        count, vectors = k.lanes * self.dot.terms, range(self.tile.vectors)
        totals = [
            [Variable((first + at * k.lanes).load(k.lanes)) for at in vectors] for _ in starts
        ]
        right, ahead = Variable(weights), Variable(fetch[0])
        with k.nonempty_loop(0, steps) as step:
            ahead.value.prefetch(level=2)
            ahead.value += fetch[1]
            factors = [(right.value + at * count).load(count) for at in vectors]
            if self.dot.terms == 2:
                factors = [factor.convert("sext", dots.INT16) for factor in factors]
            right.value += count * len(vectors)
            for start, row in zip(starts, totals, strict=True):
                levels = dots.as_type((start + step).view(BYTE).load(4), INT32).splat(k.lanes)
                for factor, total in zip(factors, row, strict=True):
                    total.value = self.dot.add(total.value, levels, factor)
                k.force_ready([total.value for total in row])
        for at, total in enumerate(total for row in totals for total in row):
            sums[at * k.lanes] = total.value

    def _store(
        self,
        k: Builder,
        a: Any,
        tile: tiles.Rows,
        given: tuple[Pointer, Pointer, Pointer],
        stores: Sequence[Callable[[Value, Value], None]],
        corner: Value,
    ) -> None:
        sums, totals, offsets = given
        with k.nonempty_loop(0, tile.count) as row:
            for at, store in zip(range(0, self.tile.columns, k.lanes), stores, strict=True):
                result = (sums + (row * self.tile.columns + at)).load(k.lanes)
                if self.offsets:
                    result += (offsets + at).load(k.lanes) * totals[tile.first + row]
                store(result, corner + row * a.out_pitch + at)


def matmul(task: MatMul, panels: BytePanels, processor: Processor) -> list[Launch]:
    _, rows, depth = task.input.shape
    return [_launch(task, panels, rows, panels.columns, depth, None, processor)]


def convolution(task: Convolution, panels: BytePanels, processor: Processor) -> list[Launch]:
    images, channels, height, width = task.input.shape
    launches, row = [], width * channels
    if channels > 1 and not known(task.input.strides[1] == 1):
        launches.append(interleave(task.input, processor))
        task = replace(task, input=replace(task.input, buffer=INTERLEAVED))
    g = Geometry.of(task)._replace(image_pitch=height * row, row_pitch=row, pixel_pitch=channels)
    rows, windows = images * g.out_height * g.out_width, None if g.pointwise else g
    windows = g if task.groups > 1 else windows
    pitch, own = output_pitch(task), channels // task.groups
    return [*launches, _launch(task, panels, rows, pitch, own, windows, processor)]


def _launch(
    task: Convolution | MatMul,
    panels: BytePanels,
    rows: int,
    out_pitch: int,
    channels: int,
    windows: Geometry | None,
    processor: Processor,
) -> Launch:
    dot, tile, depth = (
        Dot.of(panels.terms, task.input.dtype, processor.target),
        panels.tile,
        panels.depth,
    )
    plain = dot == Dot(4, flips=False) and depth % 4 == 0 and not panels.offsets
    source: Source = "windows" if windows else "in_place" if plain else "matrix"
    row_levels = round_up(depth, _LINE) if windows else depth
    size = math.prod(task.input.shape)
    problem = _Problem(
        *(rows, depth, panels.columns, out_pitch, channels, size, int(task.zero is not None)),
        *(panels.steps, panels.shape[2], row_levels),
    )
    cycles = panels.groups * tile.cycles(rows, panels.columns, panels.steps)
    row_bytes = 0 if source == "in_place" else row_levels * dot.dtype.itemsize
    cut = _cut(problem, panels, row_bytes, cycles, processor)
    work = processor.work(panels.groups * cut.blocks * cut.bundles, cycles)
    return launch(
        IntegerProduct(source, dot, tile, panels.offsets, task.epilogue),
        work,
        (
            task.input.buffer,
            zero_buffer(task),
            task.weights.buffer,
            _SCRATCH,
            *output_buffers(task),
        ),
        *(problem, cut, windows or ()),
        temporaries={_SCRATCH: processor.threads * cut.scratch_bytes},
        in_place=task.epilogue.residuals,
    )


def _cut(
    problem: _Problem, panels: BytePanels, row_bytes: int, cycles: int, processor: Processor
) -> _Cut:
    rows, tile, count = problem.rows, panels.tile, panels.shape[1]
    most = min(
        max(_BLOCK_BYTES // (problem.row_levels * 4 // panels.terms), 4 * tile.rows), _MAX_ROWS
    )
    fewest, threads = ceil_div(rows, most), processor.width(cycles)
    wanted = ceil_div(minimum(processor.pieces(cycles), 4 * threads), panels.groups)
    # The larger factor is dealt among the threads and read once. Each bundle gets its rows again.
    by_panel = (problem.columns > rows) & (count >= threads)
    by_rows = minimum(round_up(maximum(fewest, wanted), threads), ceil_div(rows, tile.rows))
    blocks = where(by_panel, fewest, maximum(by_rows, fewest))
    bundles = minimum(count, round_up(ceil_div(wanted, blocks), where(by_panel, threads, 1)))
    scratch = round_up(ceil_div(rows, blocks) * row_bytes, _LINE) + _LINE
    return _Cut(blocks, count, bundles, scratch)
