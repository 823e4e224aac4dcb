"""Windows that keep channels apart: pools and depthwise convolutions, on channels-last images."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from moorage.plugins.compiler import Convolution, Epilogue, Launch, Pool
from moorage.plugins.sizes import known, maximum, minimum
from moorage_cpu._jit import functions
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import FLOAT, DType, Pointer, Value
from moorage_cpu._kernels.geometry import Geometry, output_pitch
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.panels import PACKED, Panels, Source
from moorage_cpu._kernels.sums import Totals
from moorage_cpu._kernels.work import (
    Processor,
    Spread,
    arguments,
    ceil_div,
    launch,
    only_if,
    round_up,
    share,
)

_VECTORS = 4
"""How many vectors of channels a `Sweep` takes at once, to hide the latency of its sums."""
_RUN = 7
"""How many pixels of a row a `Depthwise` takes at once. With 7 taps, 16 registers still do."""


class _Channels(NamedTuple):
    """How a pixel's channels are shared out, as a kernel's arguments."""

    channels: int
    out_pitch: int
    weights_pitch: int = 0
    slices: int = 1
    """The channels of a pixel are cut into this many units."""
    slice_length: int = 0
    bottom: int = 0
    right: int = 0


@dataclass(frozen=True, slots=True)
class Sweep:
    """Any window, a pixel at a time. Buffers: the input, the weights if any, and the output's."""

    function: Literal["max", "mean", "padded_mean", "weighted"]
    epilogue: Epilogue
    dtype: DType = FLOAT
    """The input's."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, Geometry, _Channels)
        output = Output(k, self.epilogue, 2 if self.function == "weighted" else 1)
        with share(k, a, a.out_height, a.out_width, a.slices) as (image, y, x, number):
            top, left = y * a.stride_y - a.top, x * a.stride_x - a.left
            pixel = _Pixel(
                corner=k.buffer(0, self.dtype) + (image * a.image_pitch + top * a.row_pitch),
                top=top,
                left=left,
                rows=_taps_inside(top, a.height, a.taps_y, a.dilation_y),
                columns=_taps_inside(left, a.width, a.taps_x, a.dilation_x),
                offset=((image * a.out_height + y) * a.out_width + x) * a.out_pitch,
            )
            start = number * a.slice_length
            stop = k.min(start + a.slice_length, a.channels)
            whole = stop - (stop - start) % (_VECTORS * k.lanes)
            with k.loop(start, whole, _VECTORS * k.lanes) as first:
                channels = [first + at * k.lanes for at in range(_VECTORS)]
                self._window(k, a, pixel, output, channels, None)
            for channel, mask in k.strips(whole, stop):
                self._window(k, a, pixel, output, [channel], mask)

    def _window(
        self,
        k: Builder,
        a: Any,
        pixel: _Pixel,
        output: Output,
        channels: Sequence[Value],
        mask: Value | None,
    ) -> None:
        sums = self.function != "max"
        totals = Totals(k.filled(0 if sums else -math.inf), len(channels), sums=sums)
        with k.loop(*pixel.rows) as y, k.loop(*pixel.columns) as x:
            down, right = y * a.dilation_y, pixel.left + x * a.dilation_x
            tap = pixel.corner + (down * a.row_pitch + right * a.channels)

            def step(at: int, total: Value) -> Value:
                value = functions.cast((tap + channels[at]).load(k.lanes, mask), FLOAT)
                if self.function == "weighted":
                    weights = k.buffer(1) + ((y * a.taps_x + x) * a.weights_pitch + channels[at])
                    return k.fma(value, weights.load(k.lanes), total)
                if sums:
                    return total + value
                return (functions.maximum if self.dtype == FLOAT else k.max)(total, value)

            totals.update(step)
        for at, channel in enumerate(channels):
            total = totals.result(at)
            result = total / self._count(a, pixel) if "mean" in self.function else total
            output.channels(channel, mask)(result, pixel.offset + channel)

    def _count(self, a: Any, pixel: _Pixel) -> Value:
        rows, columns = pixel.rows, pixel.columns
        if self.function == "padded_mean":
            height, width = a.top + a.height + a.bottom, a.left + a.width + a.right
            rows = _taps_inside(pixel.top + a.top, height, a.taps_y, a.dilation_y)
            columns = _taps_inside(pixel.left + a.left, width, a.taps_x, a.dilation_x)
        return functions.cast((rows[1] - rows[0]) * (columns[1] - columns[0]), FLOAT)


@dataclass(frozen=True, slots=True)
class _Pixel:
    """One output pixel, and the part of its window that lies in the image."""

    corner: Pointer
    top: Value
    left: Value
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    offset: Value


def _taps_inside(start: Value, size: Value, taps: Value, dilation: Value) -> tuple[Value, Value]:
    """The range of a window's taps that fall in [0, size), if its first is at `start`."""
    k = start.k
    first, end = Variable(k.max(-start, 0)), Variable(k.max(size - start, 0))
    with k.when(dilation > 1):
        for bound in (first, end):
            bound.value = (bound.value + dilation - 1) // dilation
    return k.min(first.value, taps), k.min(end.value, taps)


@dataclass(frozen=True, slots=True)
class Depthwise:
    """A narrow window over a run of pixels, whose neighbours share each value that is loaded.

    A row has at least one whole run, and its padding is at most half a window on either side.
    """

    taps: int
    stride: int
    epilogue: Epilogue
    halved: bool = False
    """Whether half a vector holds all the channels."""

    def emit(self, k: Builder) -> None:
        k.lanes //= 1 + self.halved
        a = arguments(k, Spread, Geometry, _Channels)
        output, zeros = Output(k, self.epilogue, 2), k.table(0, k.lanes)
        with share(k, a, a.out_height) as (image, y), k.nonempty_loop(0, a.out_width, _RUN) as step:
            x = k.min(step, a.out_width - _RUN)  # The last run may do some pixels again.
            top, left = y * a.stride_y - a.top, x * self.stride - a.left
            rows = _taps_inside(top, a.height, a.taps_y, a.dilation_y)
            corner = k.buffer(0) + (image * a.image_pitch + top * a.row_pitch + left * a.channels)
            offset = ((image * a.out_height + y) * a.out_width + x) * a.out_pitch
            for channel, mask in k.strips(0, a.channels):
                totals = [Variable(k.filled(0)) for _ in range(_RUN)]
                with k.loop(*rows) as tap:
                    start = corner + (tap * a.dilation_y * a.row_pitch + channel)
                    weights = k.buffer(1) + (tap * self.taps * a.weights_pitch + channel)
                    places = self._places(a, start, left, zeros)
                    self._row(k, a, places, weights, totals, mask)
                store = output.channels(channel, mask)
                for pixel, total in enumerate(totals):
                    store(total.value, offset + channel + pixel * a.out_pitch)
                    output.prefetch(offset + channel + (pixel + 2 * _RUN) * a.out_pitch)

    def _places(self, a: Any, start: Pointer, left: Value, zeros: Pointer) -> list[Pointer]:
        span, edge = (_RUN - 1) * self.stride + self.taps, self.taps // 2
        places = []
        for column in range(span):
            place = start + column * a.channels
            if not edge <= column < span - edge:
                place = start.k.either((left + column).within(a.width), place, zeros)
            places.append(place)
        return places

    def _row(
        self,
        k: Builder,
        a: Any,
        places: Sequence[Pointer],
        weights: Pointer,
        totals: Sequence[Variable[Value]],
        mask: Value | None,
    ) -> None:
        factors = [(weights + tap * a.weights_pitch).load(k.lanes) for tap in range(self.taps)]
        for column, place in enumerate(places):
            value = place.load(k.lanes, mask)
            for pixel, total in enumerate(totals):
                if 0 <= (tap := column - pixel * self.stride) < self.taps:
                    total.value = k.fma(value, factors[tap], total.value)


def depthwise_panels(channels: int, taps: int, target: Target) -> Panels:
    return Panels(1, channels, taps, round_up(channels, target.lanes))


def depthwise(task: Convolution, processor: Processor) -> list[Launch]:
    g = _dense(task)
    channels, taps = task.input.shape[1], g.taps_y * g.taps_x
    panels = depthwise_panels(channels, taps, processor.target)
    launches, weights = [], task.weights.buffer
    if task.packing is None:
        launches.append(panels.launch(weights, Source.of(task), processor))
        weights = PACKED
    record = _Channels(channels, output_pitch(task), panels.width)
    buffers = (task.input.buffer, weights, *output_buffers(task))
    runs = _suits_runs(g, task.window.after[1])
    sweep = _sweep(Sweep("weighted", task.epilogue), task, record, buffers, processor)
    work, spread = processor.spread(task.input.shape[0] * g.out_height, _cycles(task, processor))
    halved = processor.target.lanes > 4 and known(2 * channels <= processor.target.lanes)
    kernel = Depthwise(int(g.taps_x), g.stride_x, task.epilogue, halved)
    in_runs = launch(kernel, work, buffers, spread, g, record)
    return [*launches, *only_if(runs == 0, sweep), *only_if(runs, in_runs)]


def pool(task: Pool, processor: Processor) -> list[Launch]:
    bottom, right = map(operator.sub, task.window.after, task.window.overhang)
    record = _Channels(task.input.shape[1], output_pitch(task), bottom=bottom, right=right)
    buffers = (task.input.buffer, *output_buffers(task))
    kernel = Sweep(task.function, task.epilogue, task.input.dtype)
    return [replace(_sweep(kernel, task, record, buffers, processor), dtype=kernel.dtype.name)]


def _suits_runs(g: Geometry, right: int) -> bool:
    padding = maximum(g.left, minimum(right, g.reach_x - g.left - g.width))
    narrow = g.taps_x <= 7 and g.stride_x <= 2 and g.dilation_x == 1
    short = g.taps_y <= 32  # `Depthwise` does not carry its sums.
    return narrow and short and (g.out_width >= _RUN) & (padding <= g.taps_x // 2)


def _sweep(
    kernel: Sweep,
    task: Convolution | Pool,
    record: _Channels,
    buffers: Sequence[str],
    processor: Processor,
) -> Launch:
    g, cycles = _dense(task), _cycles(task, processor)
    pixels = task.input.shape[0] * g.out_height * g.out_width
    wanted = ceil_div(processor.pieces(cycles), pixels)
    length = round_up(ceil_div(record.channels, wanted), _VECTORS * processor.target.lanes)
    record = record._replace(slices=ceil_div(record.channels, length), slice_length=length)
    work, spread = processor.spread(pixels * record.slices, cycles)
    return launch(kernel, work, buffers, spread, g, record)


def _dense(task: Convolution | Pool) -> Geometry:
    _, channels, height, width = task.input.shape
    row = width * channels
    return Geometry.of(task)._replace(image_pitch=height * row, row_pitch=row)


def _cycles(task: Convolution | Pool, processor: Processor) -> int:
    images, channels, height, width = task.output.shape
    vectors = images * height * width * ceil_div(channels, processor.target.lanes)
    return vectors * (math.prod(task.window.kernel) + 4)
