"""RoiAlign, with the channels in the lanes: they all share a sample's place and weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.plugins.compiler import Launch, NodeTask
from moorage.plugins.sizes import known
from moorage_cpu._jit import functions, gathers
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import FLOAT, INT32, INT64, Pointer, Value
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

_MAX_SAMPLES = 2.0**24
"""Along one side of a bin. No more are a pixel apart in float32."""


class _Regions(NamedTuple):
    """The arguments of `Align`."""

    images: int
    channels: int
    height: int
    width: int
    image_stride: int
    channel_stride: int
    row_stride: int
    pixel_stride: int
    rows: int
    """Of bins."""
    columns: int
    samples: int
    """Along each side of a bin, or 0 for one to each pixel."""
    scale: int
    """As `float_bits` gives it."""
    fault: int


class _Tap(NamedTuple):
    """One of the pixels that a sample blends, along one axis."""

    offset: Value
    weight: Value


class _Side:
    """A region along one axis of the image."""

    def __init__(self, a: Any, corners: Pointer, centred: bool, *sizes: Value) -> None:
        k, (bins, self._pixels, self._stride) = corners.k, sizes
        start, end = (corners[at] * from_bits(a.scale) - 0.5 * centred for at in (0, 2))
        span = end - start if centred else k.max(end - start, 1.0)
        self._k, self._start, self._step = k, start, span / _real(bins)
        each = _whole(k.intrinsic("ceil", self._step), _MAX_SAMPLES)
        self.samples = k.select(a.samples > 0, a.samples, each)
        self._adaptive = a.samples.equals(0)

    @contextmanager
    def taps(self, number: Value) -> Iterator[tuple[_Tap, _Tap]]:
        """Loop over those samples of a bin that are near the image, and yield their neighbours."""
        k, edge, count = self._k, _real(self._pixels), _real(self.samples)
        origin = self._start + _real(number) * self._step
        # A region may be far larger than the image. Its samples are at most a pixel apart.
        reach = [(end - origin) * count / self._step for end in (-2.0, edge + 2.0)]
        first, last = (k.min(_whole(each, _MAX_SAMPLES), self.samples) for each in reach)
        ends = k.select(self._adaptive, first, 0), k.select(self._adaptive, last, self.samples)
        with k.loop(*ends) as sample:
            point = origin + (_real(sample) + 0.5) * self._step / count
            with k.when((point >= -1.0) & (point <= edge)):
                point = k.min(k.max(point, 0.0), edge - 1.0)
                low = k.min(functions.cast(point, INT64), self._pixels - 1)
                high, past = k.min(low + 1, self._pixels - 1), point - _real(low)
                yield _Tap(low * self._stride, 1.0 - past), _Tap(high * self._stride, past)


def _real(count: Value) -> Value:
    return functions.cast(count, FLOAT)


def _whole(number: Value, most: float) -> Value:
    """From 0 to `most`, and 0 for a NaN."""
    return functions.cast(number.k.select(number > 0.0, number.k.min(number, most), 0.0), INT64)


@dataclass(frozen=True, slots=True)
class Align:
    """The kernel of RoiAlign.

    A unit of work is some channels of one region.

    Buffers: the images, the boxes, the image of each, the output and the status.
    """

    centred: bool
    largest: bool
    """Whether a bin has the largest of its weighted pixels, and not its samples' mean."""
    adjacent: bool
    """Whether the image's channels are."""
    vectors: int

    def emit(self, k: Builder) -> None:
        a, block = arguments(k, Spread, _Regions), self.vectors * k.lanes
        with share(k, a, (a.channels + (block - 1)) // block) as (region, part):
            owner, box = k.buffer(2, INT64)[region], k.buffer(1) + region * 4
            with k.when(~owner.within(a.images)):
                k.buffer(4, INT32).store(a.fault.convert("trunc", INT32))
            image = k.buffer(0) + k.select(owner.within(a.images), owner, 0) * a.image_stride
            channels = [part * block + at * k.lanes for at in range(self.vectors)]
            strips = [(image + c * a.channel_stride, k.first(a.channels - c)) for c in channels]
            down = _Side(a, box + 1, self.centred, a.rows, a.height, a.row_stride)
            across = _Side(a, box, self.centred, a.columns, a.width, a.pixel_stride)
            with k.loop(0, a.rows) as row, k.loop(0, a.columns) as column:
                results = self._bin(a, strips, (down, row), (across, column))
                pixel = k.buffer(3) + ((region * a.rows + row) * a.columns + column) * a.channels
                for channel, (_, mask), result in zip(channels, strips, results, strict=True):
                    (pixel + channel).store(result, mask)

    def _bin(
        self, a: Any, strips: list[tuple[Pointer, Value]], *sides: tuple[_Side, Value]
    ) -> list[Value]:
        (down, row), (across, column) = sides
        k, count = row.k, down.samples * across.samples
        totals = [Variable(k.filled(-math.inf if self.largest else 0)) for _ in strips]
        near = Variable(k.number(0))
        with down.taps(row) as ys, across.taps(column) as xs:
            near.value += 1
            for y, x in itertools.product(ys, xs):
                weight, stride = y.weight * x.weight, 1 if self.adjacent else a.channel_stride
                for (start, mask), total in zip(strips, totals, strict=True):
                    pixels = gathers.strided(start + (y.offset + x.offset), stride, mask)
                    if self.largest:
                        total.value = functions.maximum(total.value, pixels * weight)
                    else:
                        total.value = k.fma(pixels, weight, total.value)
        if not self.largest:
            return [total.value / _real(k.max(count, 1)) for total in totals]
        floor = k.select(near.value < k.max(count, 1), k.filled(0), -math.inf)  # what lies outside
        return [functions.maximum(total.value, floor) for total in totals]


def roi_align(task: NodeTask, processor: Processor) -> list[Launch] | None:
    (x, boxes, owners), (output,) = filter(None, task.inputs), task.outputs
    if x.dtype != FLOAT or owners.dtype != INT64:
        return None
    given, (regions, channels, rows, columns) = task.attributes, output.shape
    adjacent = known(x.strides[1] == 1)
    centred = given.get("coordinate_transformation_mode") == "half_pixel"
    kernel = Align(centred, given.get("mode") == "max", adjacent, 4 if adjacent else 1)
    units = regions * ceil_div(channels, kernel.vectors * processor.target.lanes)
    work, spread = processor.spread(units, units * rows * columns * 200)
    numbers = (
        given.get("sampling_ratio", 0),
        float_bits(given.get("spatial_scale", 1.0)),
        task.fault,
    )
    record = _Regions._make((*x.shape, *x.strides, rows, columns, *numbers))
    buffers = (x.buffer, boxes.buffer, owners.buffer, output.buffer, "status")
    return [launch(kernel, work, buffers, spread, record)]
