"""The integer kernel of depthwise convolutions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.plugins.compiler import Convolution, Epilogue, Launch
from moorage.plugins.sizes import maximum, minimum
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BYTE, INT32, Pointer, Value
from moorage_cpu._kernels.geometry import Geometry, output_pitch
from moorage_cpu._kernels.integer.levels import Dot, zero_buffer
from moorage_cpu._kernels.integer.packing import ByteFilters
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.work import Processor, Spread, arguments, ceil_div, launch, part, share

MAX_TAPS = 128
"""A window is unrolled."""
_UNIT_PIXELS = 56
"""A unit has about this many, over which to spread the loading of a vector's weights."""
_MAX_COLUMNS = 128


class _Channels(NamedTuple):
    """The arguments of `IntegerDepthwise`."""

    channels: int
    out_pitch: int
    has_zero: int
    down: int
    """An image's rows are cut into this many parts, and its columns into `across`."""
    across: int


@dataclass(frozen=True, slots=True)
class IntegerDepthwise:
    """Slides a window of registers along each row, for one vector of channels at a time.

    Buffers: the input, its zero point, the packed weights, and the output's.
    """

    taps_y: int
    taps_x: int
    fresh: int
    """How many of a window's columns its neighbour does not share."""
    dot: Dot
    narrow: bool
    """Whether the channels do not fill a vector."""
    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, Geometry, _Channels), Output(k, self.epilogue, 3)
        byte, zero = self.dot.zero(k, 1, a.has_zero)
        padding = k.stack(k.lanes, BYTE)
        padding.store(byte.splat(k.lanes))
        mask = k.first(a.channels) if self.narrow else None
        words = 1 + ceil_div(self.taps_y, self.dot.terms) * self.taps_x
        with (
            share(k, a, a.down, a.across) as (image, band, strip),
            k.nonempty_loop(0, a.channels, k.lanes) as step,
        ):
            channel = k.max(k.min(step, a.channels - k.lanes), 0)
            packed = k.buffer(2, INT32) + step * words
            total, *weights = ((packed + at * k.lanes).load(k.lanes) for at in range(words))
            store, first = output.channels(channel, mask), total * -zero
            start = k.buffer(0, BYTE) + (image * a.image_pitch + channel)
            columns = part(a.out_width, a.across, strip)
            with k.nonempty_loop(*part(a.out_height, a.down, band)) as y:
                lines = _Lines(k, a, self, start, padding, y, mask)
                corner = (image * a.out_height + y) * a.out_width * a.out_pitch + channel
                self._row(k, a, lines, (first, weights), columns, store, corner)

    def _row(
        self,
        k: Builder,
        a: Any,
        lines: _Lines,
        factors: tuple[Value, Sequence[Value]],
        columns: tuple[Value, Value],
        store: Callable[[Value, Value], None],
        corner: Value,
    ) -> None:
        (first, weights), kept = factors, self.taps_x - self.fresh
        left = columns[0] * a.stride_x - a.left
        held = [[*map(Variable, lines.column(left + tap))] for tap in range(kept)]
        with k.nonempty_loop(*columns) as x:
            left = x * a.stride_x - a.left
            window = [[each.value for each in column] for column in held]
            for tap in range(kept, self.taps_x):
                window.append(lines.column(left + (tap if kept else tap * a.dilation_x)))
            total = first
            by_band = (word for band in zip(*window, strict=True) for word in band)
            for levels, factor in zip(by_band, weights, strict=True):
                total = self.dot.add(total, levels, factor)
            store(total, corner + x * a.out_pitch)
            for column, values in zip(held, window[self.fresh :], strict=True):
                for each, value in zip(column, values, strict=True):
                    each.value = value


class _Lines:
    """The input's rows under one row of windows. One in the padding is a lone pixel, repeated."""

    def __init__(
        self,
        k: Builder,
        a: Any,
        kernel: IntegerDepthwise,
        start: Pointer,
        padding: Pointer,
        y: Value,
        mask: Value | None,
    ) -> None:
        self._k, self._a, self._dot, self._mask = k, a, kernel.dot, mask
        self._lines = []
        for tap in range(kernel.taps_y):
            row = y * a.stride_y - a.top + tap * a.dilation_y
            inside = row.within(a.height)
            first = k.either(inside, start + row * a.row_pitch, padding)
            self._lines.append((first, k.select(inside, -1, 0)))
        self._outside = self._words([padding.load(k.lanes)] * kernel.taps_y)

    def column(self, x: Value) -> list[Value]:
        """A word of levels for each band."""
        k, words = self._k, [*map(Variable, self._outside)]
        with k.when(x.within(self._a.width)):
            offset = x * self._a.channels
            levels = [
                (at + (offset & moves)).load(k.lanes, self._mask) for at, moves in self._lines
            ]
            for word, value in zip(words, self._words(levels), strict=True):
                word.value = value
        return [word.value for word in words]

    def _words(self, levels: Sequence[Value]) -> list[Value]:
        terms, words = self._dot.terms, []
        shifts = range(0, 32, 32 // terms)
        for first in range(0, len(levels), terms):
            band = zip(levels[first : first + terms], shifts, strict=False)
            word = functools.reduce(operator.or_, (v.convert("zext", INT32) << n for v, n in band))
            words.append(word ^ sum(0x80 << n for n in shifts) if self._dot.flips else word)
        return words


def depthwise(task: Convolution, filters: ByteFilters, processor: Processor) -> list[Launch]:
    (images, channels, height, width), lanes = task.input.shape, processor.target.lanes
    g = Geometry.of(task)._replace(
        image_pitch=height * width * channels, row_pitch=width * channels
    )
    fresh = min(g.stride_x, filters.taps_x) if g.dilation_x == 1 else filters.taps_x
    dot = Dot.of(filters.terms, task.input.dtype, processor.target)
    narrow = filters.channels < lanes
    kernel = IntegerDepthwise(filters.taps_y, filters.taps_x, fresh, dot, narrow, task.epilogue)
    cycles = images * g.out_height * g.out_width * math.prod(filters.shape[:2]) * 2
    rows = ceil_div(_UNIT_PIXELS, g.out_width)
    down = minimum(maximum(g.out_height // rows, processor.width(cycles)), g.out_height)
    across = ceil_div(g.out_width, _MAX_COLUMNS)
    record = _Channels(channels, output_pitch(task), int(task.zero is not None), down, across)
    work, spread = processor.spread(images * down * across, cycles)
    buffers = (task.input.buffer, zero_buffer(task), task.weights.buffer, *output_buffers(task))
    return [launch(kernel, work, buffers, spread, g, record)]
