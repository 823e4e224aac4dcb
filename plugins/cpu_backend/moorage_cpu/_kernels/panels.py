"""Packs a right factor into panels: at load if it is constant, else into scratch in each run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Convolution, Launch
from moorage.plugins.sizes import known
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import INT64, Pointer, Value
from moorage_cpu._kernels.transpose import load_columns
from moorage_cpu._kernels.work import Processor, Spread, arguments, ceil_div, launch, share

PACKED = "packed"
"""The temporary that holds a run-time factor's panels."""


@dataclass(frozen=True, slots=True)
class Panels:
    """[groups, panels, depth, width], where a group's last panel may have columns to spare."""

    groups: int
    columns: int
    depth: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.groups, ceil_div(self.columns, self.width), self.depth, self.width

    @property
    def group_size(self) -> int:
        return self.shape[1] * self.depth * self.width

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """From a convolution's [M, C, KH, KW], whose depth is [KH, KW, C], or from [K, N]."""
        by_depth = weights.transpose(2, 3, 1, 0) if weights.ndim == 4 else weights
        steps = by_depth.shape[:-1]
        by_group = np.moveaxis(by_depth.reshape(*steps, self.groups, self.columns), -2, 0)
        packed = np.zeros((*self.shape[:2], *steps, self.width), np.float32)
        for panel, first in enumerate(range(0, self.columns, self.width)):
            columns = by_group[..., first : first + self.width]
            packed[:, panel, ..., : columns.shape[-1]] = columns
        return packed.reshape(self.shape)

    def launch(self, buffer: str, source: Source, processor: Processor) -> Launch:
        groups, panels, depth, width = self.shape
        taps = source.taps_y * source.taps_x
        target = _Target(panels, depth // taps, self.columns, width)
        size = groups * self.group_size
        kernel: PackRows | PackColumns
        adjacent = known(source.column_stride == 1)
        if known(source.channel_stride == 1) and not adjacent and not known(target.channels == 1):
            squares = ceil_div(target.channels, processor.target.lanes)
            kernel, units = PackColumns(), groups * panels * taps * squares
        else:
            kernel, units = PackRows(adjacent), groups * depth
        work, spread = processor.spread(units, size // 2)
        buffers, scratch = (buffer, PACKED), {PACKED: 4 * size}
        return launch(kernel, work, buffers, spread, source, target, temporaries=scratch)


class Source(NamedTuple):
    """A factor that is not packed. Its depth is taps by channels."""

    group_stride: int
    column_stride: int
    channel_stride: int
    tap_y_stride: int = 0
    tap_x_stride: int = 0
    taps_y: int = 1
    taps_x: int = 1

    @classmethod
    def of(cls, task: Convolution) -> Source:
        filters, _, taps_y, taps_x = task.weights.shape
        strides = task.weights.strides
        return cls._make((filters // task.groups * strides[0], *strides, taps_y, taps_x))


class _Target(NamedTuple):
    """The shape of the panels, as a kernel's arguments."""

    panels: int
    channels: int
    columns: int
    width: int


@dataclass(frozen=True, slots=True)
class PackRows:
    """A kernel that packs. Takes one step of the depth at a time, across all panels."""

    adjacent: bool
    """Whether the source's columns are. If not, they are gathered."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, Source, _Target)
        apart = k.vector(range(k.lanes), INT64) * a.column_stride
        with (
            share(k, a, a.channels, a.taps_y, a.taps_x) as (group, channel, y, x),
            k.nonempty_loop(0, a.panels) as panel,
            k.nonempty_loop(0, a.width, k.lanes) as lane,
        ):
            source, target, columns = _places(k, a, group, panel, lane, (y, x, channel))
            target.store(
                (source if self.adjacent else source + apart).load(k.lanes, k.first(columns))
            )


@dataclass(frozen=True, slots=True)
class PackColumns:
    """A kernel that packs. For a source whose channels are adjacent: takes a square at a time."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, Source, _Target)
        squares = (a.channels + (k.lanes - 1)) // k.lanes
        with (
            share(k, a, a.panels, a.taps_y, a.taps_x, squares) as (group, panel, y, x, square),
            k.nonempty_loop(0, a.width, k.lanes) as lane,
        ):
            source, target, columns = _places(k, a, group, panel, lane, (y, x, square * k.lanes))
            channels = a.channels - square * k.lanes
            for step, vector in enumerate(load_columns(source, a.column_stride, columns, channels)):
                with k.when(channels > step):
                    target[a.width * step] = vector


def _places(
    k: Builder, a: Any, group: Value, panel: Value, lane: Value, step: tuple[Value, Value, Value]
) -> tuple[Pointer, Pointer, Value]:
    """Where an element comes from and goes, and how many columns there are from its own on."""
    (y, x, channel), column = step, panel * a.width + lane
    source = group * a.group_stride + column * a.column_stride + channel * a.channel_stride
    source += y * a.tap_y_stride + x * a.tap_x_stride
    row = (((group * a.panels + panel) * a.taps_y + y) * a.taps_x + x) * a.channels + channel
    return k.buffer(0) + source, k.buffer(1) + (row * a.width + lane), a.columns - column
