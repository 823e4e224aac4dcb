"""Packs a right factor into panels: at load if it is constant, else into scratch in each run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Launch
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import INT64
from moorage_cpu._kernels.work import Machine, Spread, arguments, ceil_div, launch, share

PACKED = "packed"
"""The temporary that holds a run-time factor's panels."""


@dataclass(frozen=True, slots=True)
class Panels:
    """[groups, panels, depth, width], with zeros after a group's last column."""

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

    def launch(self, buffer: str, source: Source, machine: Machine) -> Launch:
        groups, panels, depth, width = self.shape
        size, adjacent = groups * self.group_size, source.column_stride == 1
        cycles = size // 4 if adjacent else size
        work, spread = machine.spread(groups * panels * depth, cycles)
        target = _Target(panels, depth // source.taps, self.columns, width)
        buffers, scratch = (buffer, PACKED), {PACKED: 4 * size}
        return launch(Pack(adjacent), work, buffers, spread, source, target, temporaries=scratch)


class Source(NamedTuple):
    """A factor that is not packed. Its depth is channels by taps, and the taps are adjacent."""

    group_stride: int
    column_stride: int
    channel_stride: int
    taps: int = 1


class _Target(NamedTuple):
    panels: int
    channels: int
    columns: int
    width: int


@dataclass(frozen=True, slots=True)
class Pack:
    adjacent: bool
    """Whether the source's columns are."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, Source, _Target)
        apart = k.vector(range(k.lanes), INT64) * a.column_stride
        with share(k, a, a.panels, a.channels, a.taps) as (group, panel, channel, tap):
            source = k.buffer(0) + (group * a.group_stride + channel * a.channel_stride + tap)
            step = ((group * a.panels + panel) * a.taps + tap) * a.channels + channel
            with k.busy_loop(0, a.width, k.lanes) as lane:
                column = panel * a.width + lane
                start = source + column * a.column_stride
                place = start if self.adjacent else start + apart
                k.buffer(1)[step * a.width + lane] = place.load(
                    k.lanes, k.first(a.columns - column)
                )
