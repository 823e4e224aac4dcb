"""The ways in which a product finds its left factor. A convolution's is never built in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import INT64, Pointer, Value
from moorage_cpu._kernels.geometry import Geometry
from moorage_cpu._kernels.tiles import MAX_DEPTH, Interleaved, Left, Strided, Sums
from moorage_cpu._kernels.work import points, unravel

MAX_BLOCK_ROWS = 112


class Strides(NamedTuple):
    """The strides of a left factor, as a kernel's arguments."""

    row_stride: int
    step_stride: int


class Matrix:
    """Rows whose elements are adjacent."""

    record: ClassVar[type[NamedTuple]] = Strides

    def __init__(self, k: Builder, a: Any, start: Pointer, rows: tuple[Value, Value]) -> None:
        self._a, self._start = a, start + rows[0] * a.row_stride

    def steps(self, first: Value, count: Value) -> Left:
        return Strided(self._start + first, self._a.row_stride, count)


class Transposed(Matrix):
    """Rows that are interleaved: each step finds their values side by side."""

    def steps(self, first: Value, count: Value) -> Left:
        stride = self._a.step_stride
        return Interleaved(self._start + first * stride, count, stride, ahead=count * stride)


class Windows:
    """A convolution's left factor.

    A row is a window of a channels-last image: tap after tap, each with all its channels.

    A tap that falls on padding reads from a row of zeros.
    """

    record: ClassVar[type[NamedTuple]] = Geometry

    def __init__(self, k: Builder, a: Any, start: Pointer, rows: tuple[Value, Value]) -> None:
        self.k, self.a, self.start = k, a, start
        self.channels = a.depth // (a.taps_y * a.taps_x)
        self.zeros = k.table(0, MAX_DEPTH)
        self.corners, self.tops, self.lefts = (k.stack(MAX_BLOCK_ROWS, INT64) for _ in range(3))
        with points(k, *rows, a.out_height, a.out_width) as (row, (image, y, x)):
            top, left = y * a.stride_y - a.top, x * a.stride_x - a.left
            self.corners[row] = image * a.image_pitch + top * a.row_pitch + left * a.pixel_pitch
            self.tops[row], self.lefts[row] = top, left

    def steps(self, first: Value, count: Value) -> Left:
        return _WindowPass(self, unravel(first, self.a.taps_x, self.channels), count)


@dataclass(frozen=True, slots=True)
class _WindowPass:
    """One pass of a tile over `Windows`."""

    windows: Windows
    first: Sequence[Value]
    """The tap's row and column, and the channel."""
    count: Value

    def feed(self, sums: Sums, rows: Sequence[Value]) -> None:
        k, a = self.windows.k, self.windows.a
        y, x, channel, remaining = (Variable(value) for value in (*self.first, self.count))
        with k.repeat() as leave_if:
            run = k.min(self.windows.channels - channel.value, remaining.value)
            down, right = y.value * a.dilation_y, x.value * a.dilation_x
            tap = self.windows.start + (down * a.row_pitch + right * a.pixel_pitch + channel.value)
            sums.add([self._row(tap, row, down, right) for row in rows], run, lambda step: step)
            remaining.value -= run
            leave_if(remaining.value.equals(0))
            wraps = (x.value + 1).equals(a.taps_x)
            y.value += k.select(wraps, 1, 0)
            x.value, channel.value = k.select(wraps, 0, x.value + 1), k.number(0)

    def _row(self, tap: Pointer, row: Value, down: Value, right: Value) -> Pointer:
        w = self.windows
        inside = (w.tops[row] + down).within(w.a.height) & (w.lefts[row] + right).within(w.a.width)
        return w.k.either(inside, tap + w.corners[row], w.zeros)


class Patches:
    """A convolution's left factor.

    A row is a window of an image in any layout, without padding.

    Each step looks its offset up, which suits images with too few channels for a loop over them.
    """

    record: ClassVar[type[NamedTuple]] = Geometry

    def __init__(self, k: Builder, a: Any, start: Pointer, rows: tuple[Value, Value]) -> None:
        self._k, self._a, self._start = k, a, start
        self._corners = k.stack(MAX_BLOCK_ROWS, INT64)
        down, right = a.stride_y * a.row_pitch, a.stride_x * a.pixel_pitch
        with points(k, *rows, a.out_height, a.out_width) as (row, (image, y, x)):
            self._corners[row] = image * a.image_pitch + y * down + x * right

    def steps(self, first: Value, count: Value) -> Left:
        k, a = self._k, self._a
        offsets, channels = k.stack(MAX_DEPTH, INT64), a.depth // (a.taps_y * a.taps_x)
        down, right = a.dilation_y * a.row_pitch, a.dilation_x * a.pixel_pitch
        with points(k, first, first + count, a.taps_x, channels) as (step, (y, x, channel)):
            offsets[step] = y * down + x * right + channel * a.channel_pitch
        return _PatchPass(self._start, self._corners, offsets, count)


@dataclass(frozen=True, slots=True)
class _PatchPass:
    """One pass of a tile over `Patches`."""

    start: Pointer
    corners: Pointer
    offsets: Pointer
    count: Value

    def feed(self, sums: Sums, rows: Sequence[Value]) -> None:
        starts = [self.start.k.opaque(self.start + self.corners[row]) for row in rows]
        sums.add(starts, self.count, lambda step: self.offsets[step])


Factor = Matrix | Windows | Patches
