"""The ways in which an integer product gets a block of its left factor's rows, ready to multiply.

Copies move whole vectors, and so run past their ends. Later copies cover that, or it meets weights
of zero.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from moorage.plugins.compiler import Launch, View
from moorage_cpu._jit import maths
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BYTE, INT32, Pointer, Value
from moorage_cpu._kernels.integer.levels import Dot
from moorage_cpu._kernels.work import Processor, Spread, arguments, ceil_div, launch, points, share

Source = Literal["in_place", "matrix", "windows"]
INTERLEAVED = "interleaved"
_PIXELS = 1024
"""How many make a unit of `Interleave`'s work."""


class Rows:
    """Where some rows lie once they are ready. `pitch` counts levels."""

    def __init__(self, k: Builder, a: Any, dot: Dot, scratch: Pointer, zero: Value) -> None:
        self._k, self._a, self._dot = k, a, dot
        self._input, self._count = k.buffer(0, BYTE), k.lanes * dot.terms
        self._padding = dot.operands(zero.splat(self._count))
        self.start, self.pitch = scratch.view(dot.dtype), a.depth

    def fetch(self, source: Source, group: Value, top: Value, bottom: Value) -> None:
        a = self._a
        if source == "in_place":
            self.start = self._input + top * a.depth
        elif source == "matrix":
            self._copy(top * a.depth, self.start, (bottom - top) * a.depth)
        else:
            self.pitch = a.row_levels
            with self._k.outlined():
                self._windows(group, top, bottom)

    def total(self, row: Value) -> Value:
        """The sum of a row's levels."""
        k, dot, depth = self._k, self._dot, self._a.depth
        total = Variable(k.number(0, INT32).splat(k.lanes))
        with k.nonempty_loop(0, depth, self._count) as at:
            left = k.min(depth - at, self._count).convert("trunc", dot.dtype)
            ones = (k.vector(range(self._count), dot.dtype) < left).convert("zext", dot.dtype)
            levels = (self.start + (row * self.pitch + at)).load(self._count)
            total.value = dot.add(total.value, levels, ones)
        return maths.across(total.value, operator.add)

    def _windows(self, group: Value, top: Value, bottom: Value) -> None:
        k, a = self._k, self._a
        adjacent = a.dilation_x.equals(1) & a.pixel_pitch.equals(a.channels)
        length, below = a.taps_x * a.channels, (a.taps_y - 1) * a.dilation_y
        safe = a.input_size - (below * a.row_pitch + length + self._count)
        with points(k, top, bottom, a.out_height, a.out_width) as (row, (image, y, x)):
            first, left = y * a.stride_y - a.top, x * a.stride_x - a.left
            corner = image * a.image_pitch + first * a.row_pitch + left * a.pixel_pitch
            corner, target = corner + group * a.channels, self.start + row * self.pitch
            inside = (
                ((first | left) >= 0) & (first + below < a.height) & (left + a.taps_x <= a.width)
            )
            for case in k.cases([adjacent & inside & (corner <= safe)]):
                if case == 0:
                    self._inner_window(corner, target, length)
                else:
                    self._any_window(corner, target, first, left)

    def _inner_window(self, corner: Value, target: Pointer, length: Value) -> None:
        """Away from the edges, each row of a window is one run of bytes."""
        k, a = self._k, self._a
        source, place = Variable(self._input + corner), Variable(target)
        with k.nonempty_loop(0, a.taps_y):
            with k.nonempty_loop(0, length, self._count) as at:
                place.value[at] = self._dot.operands((source.value + at).load(self._count))
            source.value += a.dilation_y * a.row_pitch
            place.value += length

    def _any_window(self, corner: Value, target: Pointer, top: Value, left: Value) -> None:
        k, a, place = self._k, self._a, Variable(target)
        with k.nonempty_loop(0, a.taps_y) as tap_y, k.nonempty_loop(0, a.taps_x) as tap_x:
            down, right = tap_y * a.dilation_y, tap_x * a.dilation_x
            for case in k.cases([(top + down).within(a.height) & (left + right).within(a.width)]):
                if case == 0:
                    offset = corner + down * a.row_pitch + right * a.pixel_pitch
                    self._copy(offset, place.value, a.channels)
                else:
                    with k.nonempty_loop(0, a.channels, self._count) as at:
                        place.value[at] = self._padding
            place.value += a.channels

    def _copy(self, offset: Value, target: Pointer, length: Value) -> None:
        k, source = self._k, self._input + offset
        for case in k.cases([offset + length + self._count <= self._a.input_size]):
            lanes = self._count if case == 0 else 1  # The input may end at a page's end.
            with k.nonempty_loop(0, length, lanes) as at:
                target[at] = self._dot.operands((source + at).load(lanes))


class _Planes(NamedTuple):
    """The arguments of `Interleave`."""

    pixels: int


@dataclass(frozen=True, slots=True)
class Interleave:
    """Makes a row-major image of a few channels channels-last."""

    channels: int

    def emit(self, k: Builder) -> None:
        a, count = arguments(k, Spread, _Planes), self.channels
        picks = [plane * k.lanes + lane for lane in range(k.lanes) for plane in range(count)]
        with share(k, a, (a.pixels + (_PIXELS - 1)) // _PIXELS) as (image, unit):
            source, target = (k.buffer(at, BYTE) + image * a.pixels * count for at in range(2))
            for pixel, mask in k.strips(unit * _PIXELS, k.min((unit + 1) * _PIXELS, a.pixels)):
                planes = [
                    (source + (pixel + at * a.pixels)).load(k.lanes, mask) for at in range(count)
                ]
                first, second, third, fourth = (planes * 2)[:4]
                both = list(range(2 * k.lanes))
                mixed = first.shuffle(second, both).shuffle(third.shuffle(fourth, both), picks)
                wide = None if mask is None else mask.shuffle(mask, [p % k.lanes for p in picks])
                (target + pixel * count).store(mixed, wide)


def interleave(image: View, processor: Processor) -> Launch:
    images, channels, height, width = image.shape
    pixels = height * width
    size = images * channels * pixels
    work, spread = processor.spread(images * ceil_div(pixels, _PIXELS), size // 8)
    buffers, scratch = (image.buffer, INTERLEAVED), {INTERLEAVED: size}
    return launch(Interleave(channels), work, buffers, spread, _Planes(pixels), temporaries=scratch)
