"""Packs 8-bit weights for the integer kernels.

The kernels multiply by levels as they are. Each column's *total*, times the input's zero point, is
then taken from its sums.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moorage_cpu._kernels.tiles import Tile
from moorage_cpu._kernels.work import ceil_div


@dataclass(frozen=True, slots=True)
class BytePanels:
    """A product's weights, as a panel for each tile's worth of columns in each group.

    A panel has the totals as int32, any offsets as int32, and then int8 as [steps, width, terms].
    A convolution's depth is [KH, KW, C].
    """

    groups: int
    columns: int
    depth: int
    tile: Tile
    terms: int
    offsets: bool
    """Whether the weights are too wide for int8, so that each column is stored less an offset."""

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.terms)

    @property
    def shape(self) -> tuple[int, int, int]:
        width = self.tile.columns
        size = width * (4 + 4 * self.offsets + self.steps * self.terms)
        return self.groups, ceil_div(self.columns, width), size

    def pack(self, weights: NDArray[np.int16]) -> NDArray[np.int8]:
        """From a convolution's [M, C, KH, KW], or from [K, N]."""
        filters = weights.transpose(0, 2, 3, 1) if weights.ndim == 4 else weights.T
        rows = filters.reshape(self.groups, self.columns, self.depth)
        heads = [rows.sum(-1, np.int32, keepdims=True)]
        if self.offsets:
            heads.append(rows.min(-1, keepdims=True).astype(np.int32) + 128)
            rows = rows - heads[1].astype(np.int16)
        parts = [self._by_panel(head.view(np.int8), 4) for head in heads]
        return np.concatenate([*parts, self._by_panel(rows, self.terms)], axis=-1)

    def _by_panel(self, rows: NDArray[np.integer], terms: int) -> NDArray[np.int8]:
        (groups, panels, _), width = self.shape, self.tile.columns
        steps = ceil_div(rows.shape[-1], terms)
        whole = np.zeros((groups, panels * width, steps * terms), np.int8)
        whole[:, : self.columns, : rows.shape[-1]] = rows
        words = whole.view(f"i{terms}").reshape(groups, panels, width, steps)
        return np.ascontiguousarray(words.swapaxes(2, 3)).view(np.int8).reshape(groups, panels, -1)


@dataclass(frozen=True, slots=True)
class ByteFilters:
    """Depthwise weights as int32 [vectors, 1 + bands × KW, lanes], where the first are the totals.

    A *band* is `terms` rows of the window, and each int32 holds one column of it. The last vector
    ends with the last channel, so it may repeat some.
    """

    channels: int
    taps_y: int
    taps_x: int
    lanes: int
    terms: int

    @property
    def bands(self) -> int:
        return ceil_div(self.taps_y, self.terms)

    @property
    def shape(self) -> tuple[int, int, int]:
        return ceil_div(self.channels, self.lanes), 1 + self.bands * self.taps_x, self.lanes

    def pack(self, weights: NDArray[np.int16]) -> NDArray[np.int32]:
        count = max(self.channels, self.lanes)
        whole = np.zeros((count, self.bands * self.terms, self.taps_x), f"i{4 // self.terms}")
        whole[: self.channels, : self.taps_y] = weights[:, 0]
        columns = whole.reshape(count, self.bands, self.terms, self.taps_x).swapaxes(2, 3)
        words = np.ascontiguousarray(columns).view(np.int32).reshape(count, -1)
        rows = np.column_stack([whole.sum((1, 2), np.int32), words])
        firsts = np.minimum(np.arange(0, self.channels, self.lanes), count - self.lanes)
        return np.ascontiguousarray(rows[firsts[:, None] + np.arange(self.lanes)].swapaxes(1, 2))
