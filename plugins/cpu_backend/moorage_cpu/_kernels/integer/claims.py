"""Which integer kernel does a task, and on weights packed how."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from moorage.plugins.compiler import Anchor, Claim, Convolution, Launch, MatMul, Packing
from moorage_cpu._jit import dots
from moorage_cpu._jit.targets import Target
from moorage_cpu._kernels.integer import depthwise, product
from moorage_cpu._kernels.integer.levels import terms_for
from moorage_cpu._kernels.integer.packing import ByteFilters, BytePanels
from moorage_cpu._kernels.tiles import Tile
from moorage_cpu._kernels.work import Processor

DTYPES = frozenset({"int8", "uint8", "int32"})
_MAX_INTERLEAVED = 4


def claim(anchor: Anchor, target: Target) -> Claim:
    if anchor.weight_range is None:  # a pool
        return Claim(epilogue_dtypes=DTYPES, wide_output=True)
    shape, groups = cast("tuple[int, ...]", anchor.weights), anchor.groups
    if anchor.kind is MatMul:
        panels = _panels(1, shape[1], shape[0], anchor.weight_range, target)
        return Claim(packing=Packing(panels.shape, panels, dots.INT8), epilogue_dtypes=DTYPES)
    filters, channels, taps_y, taps_x = shape
    if channels == 1 and filters == groups > 1 and taps_y * taps_x <= depthwise.MAX_TAPS:
        terms = terms_for(anchor.weight_range, target)
        layout = ByteFilters(filters, taps_y, taps_x, target.lanes, terms)
        packing = Packing(layout.shape, layout, np.dtype(np.int32))
        return Claim(packing=packing, epilogue_dtypes=DTYPES, wide_output=True)
    panels = _panels(groups, filters // groups, math.prod(shape[1:]), anchor.weight_range, target)
    return Claim(
        reads="any" if channels * groups <= _MAX_INTERLEAVED else "channels_last",
        packing=Packing(panels.shape, panels, dots.INT8),
        epilogue_dtypes=DTYPES,
        wide_output=True,
    )


def _panels(
    groups: int, columns: int, depth: int, weight_range: tuple[int, int], target: Target
) -> BytePanels:
    offsets = not -128 <= weight_range[0] <= weight_range[1] <= 127
    terms = terms_for((-128, 127) if offsets else weight_range, target)
    tile = Tile.covering(columns, target)
    if dots.saturates(target) and target.registers == 16:  # Each product needs a register.
        tile = Tile.of(min(tile.vectors, 2), target)
    return BytePanels(groups, columns, depth, tile, terms, offsets)


def launches(task: Convolution | MatMul, processor: Processor) -> list[Launch]:
    return [replace(each, dtype=task.input.dtype.name) for each in _launches(task, processor)]


def _launches(task: Convolution | MatMul, processor: Processor) -> list[Launch]:
    if isinstance(task, MatMul):
        return product.matmul(task, cast("BytePanels", task.packing), processor)
    if isinstance(task.packing, ByteFilters):
        return depthwise.depthwise(task, task.packing, processor)
    return product.convolution(task, cast("BytePanels", task.packing), processor)
