"""The arrangement in which the compiler packs weights for a backend that asks it to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moorage.graph.values import Array
from moorage.plugins.compiler._storage import Storage

WORD_BYTES = 4
_CHUNK = 1 << 20
"""About how many weights are rearranged at a time, so that the copies stay small."""


@dataclass(frozen=True, slots=True)
class PanelLayout:
    """Weights as *panels* of `width` output channels, which a kernel reads from front to back.

    Each group of a convolution has its own panels, and the last of them is padded. A panel of
    floats is [depth, width], where a convolution's depth is [KH, KW, C]. A quantised panel has a
    *record* for each block: `width` scales, `width` bytes of zero points if there are any, and then
    uint32 *words* as [block / steps, width]. A word holds `steps` levels of one channel, the first
    in its lowest bits. The last block is padded.
    """

    storage: Storage
    groups: int
    columns: int
    """The output channels of one group."""
    depth: int
    width: int
    """A multiple of 4."""

    @property
    def panels(self) -> int:
        """In one group."""
        return -(-self.columns // self.width)

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.storage.block)

    @property
    def steps(self) -> int:
        return 8 * WORD_BYTES // self.storage.bits

    @property
    def zeros_offset(self) -> int:
        """In bytes, within a record."""
        return self.width * (4 if self.storage.scales == "float32" else 2)

    @property
    def words_offset(self) -> int:
        return self.zeros_offset + self.width * self.storage.zeros

    @property
    def record_bytes(self) -> int:
        return self.words_offset + self.width * self.storage.block * self.storage.bits // 8

    @property
    def panel_bytes(self) -> int:
        if self.storage.quantised:
            return self.blocks * self.record_bytes
        return self.depth * self.width * self.storage.bits // 8

    @property
    def nbytes(self) -> int:
        return self.groups * self.panels * self.panel_bytes


def packed(layout: PanelLayout, matrix: Array, parameters: Sequence[Array] = ()) -> Array:
    """The bytes of weights that have a row for each channel, as have their blocks' parameters."""
    result = np.empty((layout.groups, layout.panels, layout.panel_bytes), np.uint8)
    by_group = [a.reshape(layout.groups, layout.columns, -1) for a in (matrix, *parameters)]
    count = max(_CHUNK // (layout.groups * layout.depth * layout.width), 1)
    for first in range(0, layout.panels, count):
        rows = slice(first * layout.width, (first + count) * layout.width)
        values, *others = (array[:, rows] for array in by_group)
        if layout.storage.quantised:
            parts = [*(each[..., np.newaxis] for each in others), _words(layout, values)]
        else:
            parts = [values[:, :, np.newaxis].view(f"u{values.itemsize}")]
        records = np.concatenate([_side_by_side(part, layout.width) for part in parts], axis=-1)
        result[:, first : first + count] = records.reshape(layout.groups, -1, layout.panel_bytes)
    return result.reshape(-1)


def _words(layout: PanelLayout, levels: Array) -> Array:
    """[groups, channels, depth] as [groups, channels, blocks, words]."""
    whole = np.zeros((*levels.shape[:2], layout.blocks * layout.storage.block), np.uint8)
    whole[..., : layout.depth] = levels
    if layout.storage.bits == 4:
        pairs = whole.view(np.uint16)
        whole = (pairs | pairs >> 4).astype(np.uint8)
    return whole.view(np.uint32).reshape(*levels.shape[:2], layout.blocks, -1)


def _side_by_side(part: Array, width: int) -> Array:
    """[groups, channels, blocks, items] as the bytes of [groups, panels, blocks, items, width]."""
    groups, channels, blocks, items = part.shape
    if spare := -channels % width:
        part = np.pad(part, ((0, 0), (0, spare), (0, 0), (0, 0)))
    panels = np.moveaxis(part.reshape(groups, -1, width, blocks, items), 2, -1)
    return (
        np.ascontiguousarray(panels)
        .view(np.uint8)
        .reshape(groups, -1, blocks, items * width * part.itemsize)
    )
