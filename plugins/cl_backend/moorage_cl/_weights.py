"""How the constant weights of products lie in memory, and what kernels are told of that."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Anchor, Convolution, Packing, PanelLayout, Storage
from moorage_cl._dispatch import ceil_power_of_2, vector_width

if TYPE_CHECKING:
    from moorage_cl._device import Limits

QUAD = 4
"""The bytes that an integer dot product takes at once."""
_ELEMENTS = {"float32": "float32", "float16": "float16", "bfloat16": "uint16"}
_NARROWEST_RECORD = 16
"""With this many columns, every vector in a block's record is aligned."""


class Panels(NamedTuple):
    """Weights that are packed here: a `PanelLayout` of float32, or else of integer terms.

    Such a term is four steps of int8 in an int32, and each panel ends with its columns' sums.
    """

    layout: PanelLayout
    integers: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.groups, self.layout.panels, self.lines, self.layout.width

    @property
    def lines(self) -> int:
        return self.layout.depth // QUAD + 1 if self.integers else self.layout.depth

    @property
    def dtype(self) -> np.dtype[Any]:
        """That in which kernels address them."""
        stored = _ELEMENTS.get(self.layout.storage.dtype, "uint8")
        return np.dtype("int32" if self.integers else stored)

    @property
    def pitch(self) -> int:
        """The elements from one panel to the next."""
        if self.integers:
            return self.lines * self.layout.width
        return self.layout.panel_bytes // self.dtype.itemsize

    @property
    def name(self) -> str:
        """Their type, for reports."""
        return "int8" if self.integers else self.layout.storage.dtype

    @property
    def macros(self) -> dict[str, int]:
        """What `panels.cl` needs."""
        layout, storage = self.layout, self.layout.storage
        if not storage.quantised:
            return {"PANEL": layout.width, "BFLOAT": storage.dtype == "bfloat16"}
        several = layout.blocks > 1
        return {
            "PANEL": layout.width,
            "BITS": storage.bits,
            "BLOCK": storage.block * several,
            "RECORD_BYTES": layout.record_bytes * several,
            "HALF_SCALES": storage.scales == "float16",
            "BFLOAT_SCALES": storage.scales == "bfloat16",
            "ZEROS": storage.zeros,
            "ZEROS_OFFSET": layout.zeros_offset,
            "WORDS_OFFSET": layout.words_offset,
        }

    @property
    def fields(self) -> tuple[str, ...]:
        """The other types that `panels.cl` may read among them."""
        return ("int", "ushort", "half", "float") if self.layout.storage.quantised else ()

    def pack(self, weights: NDArray[Any]) -> NDArray[Any]:
        """From a convolution's four dimensions, or from a product's two."""
        layout = self.layout
        by_column = weights.transpose(0, 2, 3, 1) if weights.ndim == 4 else weights.T
        by_column = by_column.reshape(layout.groups, layout.columns, layout.depth)
        if self.integers:
            terms = np.ascontiguousarray(by_column, np.int8).view(np.int32)
            by_column = np.concatenate([terms, by_column.sum(-1, np.int32, keepdims=True)], -1)
        packed = np.zeros(self.shape, self.dtype)
        for panel, first in enumerate(range(0, layout.columns, layout.width)):
            part = by_column[:, first : first + layout.width]
            packed[:, panel, :, : part.shape[1]] = part.transpose(0, 2, 1)
        return packed


def panels_of(note: object) -> Panels | None:
    """From a task's `packing`."""
    if isinstance(note, PanelLayout):
        return Panels(note)
    return note if isinstance(note, Panels) else None


def packing(anchor: Anchor, limits: Limits, *, rounds: bool) -> Packing | None:
    """If it `rounds`, float32 weights become float16."""
    if not anchor.constant:
        return None
    dims = [dim for dim in anchor.weights if isinstance(dim, int)]
    if anchor.kind is Convolution:
        depth, columns = math.prod(dims[1:]), dims[0] // anchor.groups
    else:
        depth, columns = dims[-2:]
    storage, width = anchor.storage or Storage(), panel_width(limits)
    if anchor.groups > 1 or limits.kind != "cpu":  # on a CPU, one kernel more costs more
        width = min(
            width, max(ceil_power_of_2(columns), _NARROWEST_RECORD if storage.quantised else 4)
        )
    layout = PanelLayout(storage, anchor.groups, columns, depth, width)
    if anchor.storage is None:
        panels = Panels(layout, integers=anchor.dtype.kind != "f")
        return Packing(panels.shape, panels, panels.dtype)
    halved = rounds and storage.dtype == "float32" and not anchor.exact
    return Packing.of(replace(layout, storage=Storage("float16")) if halved else layout)


def panel_width(limits: Limits) -> int:
    return 2 * vector_width(limits) if limits.kind == "cpu" else 32
