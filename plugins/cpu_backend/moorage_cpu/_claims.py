"""Which tuned kernel does a task, in what layout, and on weights packed how."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from moorage.plugins.compiler import (
    Anchor,
    Attention,
    Claim,
    Convolution,
    Launch,
    LayerNorm,
    MatMul,
    Packing,
    PanelLayout,
    Pool,
    Softmax,
    Task,
)
from moorage_cpu._jit.targets import Target
from moorage_cpu._kernels import (
    attention,
    blocks,
    channelwise,
    linear,
    ranking,
    regions,
    rows,
    selecting,
    winograd,
)
from moorage_cpu._kernels.integer import claims as integer
from moorage_cpu._kernels.panels import Panels
from moorage_cpu._kernels.tiles import Tile
from moorage_cpu._kernels.winograd import Filters
from moorage_cpu._kernels.work import Processor
from moorage_cpu._winograd_layers import Layer, is_plain

_HALVES = frozenset({"float16"})
NODE_KERNELS = {
    "NonZero": selecting.non_zero,
    "RoiAlign": regions.roi_align,
    "Suppress": selecting.suppression,
    "TopK": ranking.top_k,
}


def claim(anchor: Anchor, target: Target, transforms: Mapping[Layer, int]) -> Claim:
    if anchor.dtype.name in integer.DTYPES:
        return integer.claim(anchor, target)
    if anchor.kind is Convolution:
        return _convolution(anchor, target, transforms)
    if anchor.kind is MatMul and anchor.constant:
        depth, columns = cast("tuple[int, ...]", anchor.weights[-2:])
        return Claim(packing=_panels(anchor, columns, depth, target), epilogue_dtypes=_HALVES)
    return Claim(wide_output=anchor.kind is Pool)


def _convolution(anchor: Anchor, target: Target, transforms: Mapping[Layer, int]) -> Claim:
    filters, channels, *window = cast("tuple[int, ...]", anchor.weights)
    taps = math.prod(window)
    if _depthwise(filters, channels, anchor.groups):
        layout = channelwise.depthwise_panels(filters, taps, target)
        return Claim(packing=_packing(anchor, layout), wide_output=True, strided_weights=True)
    if is_plain(anchor) and (size := transforms.get(Layer.of(anchor))):
        packing = _packing(anchor, Filters(size, filters, channels, Tile.covering(filters, target)))
    else:
        packing = _panels(anchor, filters // anchor.groups, channels * taps, target)
    return Claim(
        reads="any" if channels < linear.FEW_CHANNELS else "channels_last",
        packing=packing,
        epilogue_dtypes=_HALVES,
        wide_output=True,
        strided_weights=True,
    )


def _panels(anchor: Anchor, columns: int, depth: int, target: Target) -> Packing | None:
    panels = linear.panels_for(anchor.groups, columns, depth, target)
    if anchor.storage is None:
        return _packing(anchor, panels)
    coarse = anchor.kind is MatMul and blocks.applies(anchor.storage, target)
    width = blocks.VECTORS * target.lanes if coarse else panels.width
    storage = replace(anchor.storage, coarse=coarse)
    return Packing.of(PanelLayout(storage, anchor.groups, columns, depth, width))


def _packing(anchor: Anchor, layout: Panels | Filters) -> Packing | None:
    return Packing(layout.shape, layout) if anchor.constant else None


def _depthwise(filters: int, channels: int, groups: int) -> bool:
    return channels == 1 and filters == groups > 1


def launches(task: Task, processor: Processor) -> list[Launch]:
    match task:
        case Convolution() | MatMul() if task.input.dtype.name in integer.DTYPES:
            return integer.launches(task, processor)
        case Convolution(packing=Filters() as filters):
            return winograd.winograd(task, filters, processor)
        case Convolution() if _depthwise(task.weights.shape[0], task.weights.shape[1], task.groups):
            return channelwise.depthwise(task, processor)
        case Convolution():
            return linear.convolution(task, processor)
        case MatMul(packing=PanelLayout() as layout) if layout.storage.coarse:
            return blocks.matmul(task, layout, processor)
        case MatMul():
            return linear.matmul(task, processor)
        case Pool():
            return channelwise.pool(task, processor)
        case Softmax():
            return rows.softmax(task, processor)
        case LayerNorm():
            return rows.layer_norm(task, processor)
        case Attention():
            return attention.attention(task, processor)
