"""3×3 convolutions with stride 1 by Winograd's minimal filtering (Lavin and Gray, 2016).

A *patch* of n×n outputs takes (n + 2)² multiplications for each pair of channels in place of 9n².
Its input is transformed, each *position* of the result goes through a matrix product of its own,
and those products are transformed back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Convolution, Epilogue, Launch
from moorage.plugins.sizes import known, maximum, minimum, where
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import Pointer, Value
from moorage_cpu._kernels.geometry import Geometry, output_pitch
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.tiles import LINE, Block, Strided, Tile
from moorage_cpu._kernels.work import (
    Processor,
    Spread,
    arguments,
    ceil_div,
    launch,
    only_if,
    part,
    points,
    unravel,
)

MAX_CHANNELS = 1024

# Interpolating here, and not at 1 and 2, costs nothing and makes the error several times smaller.
_A, _B = 0.625, 1.5
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, _A, -_A, _B, -_B)}
_SCRATCH_FLOATS = 512 * 1024
"""What all threads may use together, unless the images are larger still."""
_BLOCK_FLOATS = 128 * 1024
"""What one thread may use, so that it stays in the second-level cache beside the weights."""
_CHUNK = 64
"""How many channels are transformed at once."""
_INPUTS, _SUMS = "transformed", "sums"


@dataclass(frozen=True, slots=True)
class Filters:
    """Transformed weights: [panels, positions, channels, width]."""

    size: int
    """The side of a patch of outputs: 2 or 4."""
    filters: int
    channels: int
    tile: Tile

    @property
    def positions(self) -> int:
        return (self.size + 2) ** 2

    @property
    def shape(self) -> tuple[int, int, int, int]:
        width = self.tile.columns
        return ceil_div(self.filters, width), self.positions, self.channels, width

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        nodes = _POINTS[self.size]
        rows = [np.power(p, range(3)) / math.prod(p - q for q in nodes if q != p) for p in nodes]
        one_way = np.array([*rows, (0, 0, 1)])
        both_ways = np.kron(one_way, one_way).astype(np.float32)
        packed, width = np.zeros(self.shape, np.float32), self.tile.columns
        for panel, first in zip(packed, range(0, self.filters, width), strict=True):
            taps = (
                weights[first : first + width].transpose(2, 3, 1, 0).reshape(9, self.channels, -1)
            )
            # Not a matmul: that would start the threads and buffers of a BLAS.
            panel[..., : taps.shape[-1]] = np.einsum("pt,tcm->pcm", both_ways, taps.copy())
        return packed


class _Layout(NamedTuple):
    """The sizes that both kernels take as arguments."""

    channels: int
    filters: int
    out_pitch: int
    patches_y: int
    patches_x: int
    patch_pitch: int
    """Between the transformed inputs of two patches."""


class _Cut(NamedTuple):
    """How the work is shared out. An item is a block of patches by a bundle of panels."""

    patches: int
    blocks: int
    panels: int
    bundles: int
    block_size: int
    position_pitch: int
    """Between a block's sums for two positions."""
    pass_depth: int
    shared: int
    """1 if the input is already transformed. If 0, each item transforms its own block of it."""


@dataclass(frozen=True, slots=True)
class Transform:
    """Transforms all of the input. Buffers: the input, and the result."""

    size: int

    def emit(self, k: Builder) -> None:
        a = arguments(k, Geometry, _Layout, Spread)
        first, end = part(a.units, a.items, k.item)
        _transform_input(k, a, self.size, (first, end), k.buffer(1) + first * a.patch_pitch)


@dataclass(frozen=True, slots=True)
class Winograd:
    """The kernel that multiplies the transforms, and transforms the sums back.

    Buffers: the input, its transform, the weights, the sums, and the output's.
    """

    size: int
    tile: Tile
    ragged: bool
    """Whether the filters end within a vector."""
    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, positions = arguments(k, Geometry, _Layout, _Cut), (self.size + 2) ** 2
        bundle, number = unravel(k.item, a.blocks)
        first, end = part(a.patches, a.blocks, number)
        inputs = (
            k.buffer(1) + k.select(a.shared > 0, first, k.thread * a.block_size) * a.patch_pitch
        )
        with k.when(a.shared.equals(0)):
            _transform_input(k, a, self.size, (first, end), inputs)
        sums, width = k.buffer(3) + k.thread * positions * a.position_pitch, self.tile.columns
        block = Block(k, self.tile, end - first)
        with k.nonempty_loop(*part(a.panels, a.bundles, bundle)) as number:
            with (
                k.nonempty_loop(0, positions) as at,
                k.nonempty_loop(0, a.channels, a.pass_depth) as done,
            ):
                steps = k.min(a.channels - done, a.pass_depth)
                left = Strided(inputs + (at * a.channels + done), a.patch_pitch, steps)
                right = k.buffer(2) + ((number * positions + at) * a.channels + done) * width
                panel = block.panel(right, steps)
                for rows in block.tiles():
                    place = sums + (at * a.position_pitch + rows.first * width)
                    block.multiply(left, panel, rows, place, resume=done > 0)
            self._finish(k, a, (first, end), sums, number * width)

    def _finish(
        self, k: Builder, a: Any, patches: tuple[Value, Value], sums: Pointer, first: Value
    ) -> None:
        size, width, output = self.size, self.tile.columns, Output(k, self.epilogue, 4)
        results, columns = k.stack(size * size * width), k.min(a.filters - first, width)
        with points(k, *patches, a.patches_y, a.patches_x) as (patch, (image, y, x)):
            start, top, left = sums + patch * width, y * size, x * size
            corner = ((image * a.out_height + top) * a.out_width + left) * a.out_pitch + first
            _Square(k, _output_transform, size + 2, width).transform(
                columns,
                lambda i, j: start + (i * (size + 2) + j) * a.position_pitch,
                lambda i, j: results + (i * size + j) * width,
            )
            with (
                k.nonempty_loop(0, k.min(a.out_height - top, size)) as i,
                k.nonempty_loop(0, k.min(a.out_width - left, size)) as j,
                k.nonempty_loop(0, columns, k.lanes) as column,
            ):
                offset = corner + (i * a.out_width + j) * a.out_pitch + column
                output.prefetch(offset + size * a.out_pitch)
                result = (results + (i * size + j) * width + column).load(k.lanes)
                mask = k.first(columns - column) if self.ragged else None
                output.channels(first + column, mask)(result, offset)


def _transform_input(
    k: Builder, a: Any, size: int, patches: tuple[Value, Value], target: Pointer
) -> None:
    side, zeros = size + 2, k.table(0, _CHUNK)
    with (
        points(k, *patches, a.patches_y, a.patches_x) as (patch, (image, y, x)),
        k.nonempty_loop(0, a.channels, _CHUNK) as channel,
    ):
        top, left = y * size - a.top, x * size - a.left
        corner = k.buffer(0) + (((image * a.height + top) * a.width + left) * a.channels + channel)
        start = target + (patch * a.patch_pitch + channel)

        def source(i: Value, j: int) -> Pointer:
            inside = (top + i).within(a.height) & (left + j).within(a.width)
            return k.either(inside, corner + (a.width * i + j) * a.channels, zeros)

        _Square(k, _input_transform, side, _CHUNK, ahead=size * a.channels).transform(
            k.min(a.channels - channel, _CHUNK),
            source,
            lambda i, j: start + a.channels * (i * side + j),
        )


@dataclass(frozen=True, slots=True)
class _Square:
    """Transforms a square of pixels: each of its rows, and then each column."""

    k: Builder
    one_way: Callable[[Sequence[Value]], list[Value]]
    side: int
    max_channels: int
    ahead: Value | None = None
    """How far away the next square's pixels are, if they must come from memory."""

    def transform(
        self,
        channels: Value,
        source: Callable[[Value, int], Pointer],
        target: Callable[[int, Value], Pointer],
    ) -> None:
        k, side, pitch = self.k, self.side, self.max_channels
        halfway = k.stack(side * side * pitch)
        with k.outlined():
            with k.nonempty_loop(0, side) as i:
                row = [source(i, j) for j in range(side)]
                with k.nonempty_loop(0, channels, k.lanes) as channel:
                    values = self.one_way([(place + channel).load(k.lanes) for place in row])
                    for j, value in enumerate(values):
                        halfway[(i + j * side) * pitch + channel] = value
                    if self.ahead is not None:
                        for place in row[2:]:
                            (place + self.ahead + channel).prefetch(level=2)
            with k.nonempty_loop(0, len(values)) as number:
                column = [k.opaque(target(at, number)) for at in range(len(values))]
                with k.nonempty_loop(0, channels, k.lanes) as channel:
                    start = halfway + (number * side * pitch + channel)
                    values = [(start + at * pitch).load(k.lanes) for at in range(side)]
                    for place, value in zip(column, self.one_way(values), strict=True):
                        place[channel] = value


def _input_transform(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    fma = d[0].k.fma
    ends = [fma(d[i], (_A * _B) ** 2, fma(d[i + 2], -(_A**2 + _B**2), d[i + 4])) for i in (0, 1)]
    middle = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [ends[0], *middle, ends[1]]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    fma = m[0].k.fma
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        fma(odd_a, _A, odd_b * _B),
        fma(even_a, _A**2, even_b * _B**2),
        fma(odd_a, _A**3, fma(odd_b, _B**3, m[5])),
    ]


def winograd(task: Convolution, weights: Filters, processor: Processor) -> list[Launch]:
    g, tile = Geometry.of(task), weights.tile
    grid = ceil_div(g.out_height, weights.size), ceil_div(g.out_width, weights.size)
    # The spare lines keep rows a power of two apart from meeting in one set of the cache.
    pitch = weights.positions * weights.channels + LINE
    layout = _Layout(weights.channels, weights.filters, output_pitch(task), *grid, pitch)
    patches = task.output.shape[0] * math.prod(grid)
    cycles = weights.positions * tile.cycles(patches, weights.filters, weights.channels + 16)
    room = maximum(_SCRATCH_FLOATS, math.prod(task.input.shape) + math.prod(task.output.shape))
    cut, width = _cut(weights, patches, pitch, processor.width(cycles), room)
    work = processor.work(cut.blocks * cut.bundles, cycles)
    work = work._replace(width=minimum(work.width, width))

    held = where(cut.shared, minimum(patches, weights.filters), work.width * cut.block_size)
    scratch = {_INPUTS: 4 * pitch * held}
    first, spread = processor.spread(patches, patches * pitch // 4)
    kernel, buffers = Transform(weights.size), (task.input.buffer, _INPUTS)
    transform = launch(kernel, first, buffers, g, layout, spread, temporaries=scratch)
    launches = only_if(cut.shared, transform)
    sums = {_SUMS: 4 * work.width * weights.positions * cut.position_pitch}
    # Once the input is transformed, nothing reads it, so its memory is free for other uses.
    source = _INPUTS if known(cut.shared) else task.input.buffer
    last = launch(
        Winograd(weights.size, tile, weights.filters % tile.lanes > 0, task.epilogue),
        work,
        (source, _INPUTS, task.weights.buffer, _SUMS, *output_buffers(task)),
        *(g, layout, cut),
        temporaries=sums if launches else scratch | sums,
        in_place=task.epilogue.residuals,
    )
    return [*launches, last]


def _cut(weights: Filters, patches: int, pitch: int, width: int, room: int) -> tuple[_Cut, int]:
    """The cut, and for how many threads there is room.

    With few patches, threads share their transform, and each reads only some of the weights.
    With many, each thread takes blocks of patches from start to end.
    """
    tile, panels = weights.tile, weights.shape[0]
    sums = weights.positions * tile.columns
    shared = where((patches < weights.filters) & (panels > 1) & (2 * patches * pitch <= room), 1, 0)
    room = where(shared, room - patches * pitch, room)
    each = where(shared, sums, sums + pitch)
    most = maximum(minimum(_BLOCK_FLOATS, room // width) // each, 2 * tile.rows)
    fewest = ceil_div(patches, most)
    dealt = minimum(ceil_div(fewest, width) * width, ceil_div(patches, tile.rows))
    blocks = maximum(where(shared, fewest, dealt), 1)
    size = maximum(minimum(ceil_div(patches, blocks), most), 1)
    bundles = where(shared | (blocks < width), panels, 1)
    depth = tile.depth(weights.channels)
    cut = _Cut(patches, blocks, panels, bundles, size, size * tile.columns + LINE, depth, shared)
    return cut, maximum(1, room // (size * each))
