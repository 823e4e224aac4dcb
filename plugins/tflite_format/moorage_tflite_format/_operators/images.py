"""Pools, resizing and the other operators of images, which ONNX has with channels first."""

from __future__ import annotations

import math
from typing import Any

from moorage_tflite_format._layer import Layer, Translator
from moorage_tflite_format._tensors import CHANNELS_FIRST

SAME, VALID = 0, 1


def image(layer: Layer, position: int = 0, *, stored: bool = False) -> str:
    layer.require(layer.rank(position) == 4, f"input {position} must have 4 dimensions")
    return (layer.stored if stored else layer.real)(position, CHANNELS_FIRST)


def auto_pad(layer: Layer) -> str:
    layer.require(layer.options["padding"] in (SAME, VALID), "its padding is of no known kind")
    return "SAME_UPPER" if layer.options["padding"] == SAME else "VALID"


def steps(layer: Layer, *names: str) -> list[int]:
    """Options that must be positive."""
    for name in names:
        layer.require(layer.options[name] > 0, f"its {name} must be positive")
    return [layer.options[name] for name in names]


def _pooled(layer: Layer, op: str, source: str) -> str:
    kernel = steps(layer, "filter_height", "filter_width")
    strides, padding = steps(layer, "stride_h", "stride_w"), auto_pad(layer)
    return layer.graph(op, source, kernel_shape=kernel, strides=strides, auto_pad=padding)


def _pool(op: str) -> Translator:
    return lambda layer: layer.set_output(_pooled(layer, op, image(layer)), CHANNELS_FIRST)


def _l2_pool(layer: Layer) -> None:
    graph, x = layer.graph, image(layer)
    layer.set_output(
        graph("Sqrt", _pooled(layer, "AveragePool", graph("Mul", x, x))), CHANNELS_FIRST
    )


def _local_response_normalization(layer: Layer) -> None:
    options, size = layer.options, 2 * layer.options["radius"] + 1
    alpha, beta, bias = (float(options[name]) for name in ("alpha", "beta", "bias"))
    result = layer.graph("LRN", image(layer), size=size, alpha=alpha * size, beta=beta, bias=bias)
    layer.set_output(result, CHANNELS_FIRST)


def _resized(layer: Layer, source: str, **attributes: Any) -> str:
    corners, centres = layer.options["align_corners"], layer.options["half_pixel_centers"]
    if corners and centres:
        layer.refuse("it has both align_corners and half_pixel_centers")
    mapping = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    sizes = layer.graph.vector(layer.graph("Shape", source, end=2), layer.vector(1))
    return layer.graph(
        "Resize", source, None, None, sizes, coordinate_transformation_mode=mapping, **attributes
    )


def _resize_bilinear(layer: Layer) -> None:
    layer.set_output(_resized(layer, image(layer), mode="linear"), CHANNELS_FIRST)


def _resize_nearest_neighbor(layer: Layer) -> None:
    centred = layer.options["align_corners"] or layer.options["half_pixel_centers"]
    rounding = "round_prefer_ceil" if centred else "floor"
    result = _resized(layer, image(layer, stored=True), mode="nearest", nearest_mode=rounding)
    layer.set_stored_output(result, CHANNELS_FIRST)


def _blocks(op: str) -> Translator:
    def translate(layer: Layer) -> None:
        [size] = steps(layer, "block_size")
        result = layer.graph(op, image(layer, stored=True), blocksize=size)
        layer.set_stored_output(result, CHANNELS_FIRST)

    return translate


def _block_shape(layer: Layer) -> tuple[list[int], list[str], tuple[int, ...]]:
    """The blocks; what is added or cut before their axes, and after them; and the layout."""
    blocks = layer.integers(1)
    layer.require(blocks and len(blocks) == layer.rank() - 2, "it needs a block size for each axis")
    layer.require(min(blocks) > 0 and math.prod(blocks) < 2**31, "its blocks are out of range")
    pairs = layer.graph("Reshape", layer.vector(2), [len(blocks), 2])
    edges = [layer.graph("Gather", pairs, side, axis=1) for side in (0, 1)]
    return blocks, edges, (0, layer.rank() - 1, *range(1, layer.rank() - 1))


def _space_to_batch(layer: Layer) -> None:
    """Each axis is split into blocks, and the position inside a block goes before the batch."""
    graph, (blocks, edges, axes) = layer.graph, _block_shape(layer)
    spatial, by = range(2, len(axes)), layer.input(0).quantisation
    filler = by.zero_point if by else None
    x = graph("Pad", layer.stored(0, axes), graph.vector(*edges), filler, spatial)
    pairs = list(zip(spatial, blocks, strict=True))
    counts = [graph("Div", graph.size(x, axis), [block]) for axis, block in pairs]
    halves = (half for pair in zip(counts, blocks, strict=True) for half in pair)
    split = graph("Reshape", x, graph.vector(0, 0, *halves))
    inner = range(3, 2 + 2 * len(blocks), 2)
    moved = graph("Transpose", split, perm=[*inner, 0, 1, *(axis - 1 for axis in inner)])
    layer.set_stored_output(
        graph("Reshape", moved, graph.vector(-1, graph.size(x, 1), *counts)), axes
    )


def _batch_to_space(layer: Layer) -> None:
    graph, (blocks, edges, axes) = layer.graph, _block_shape(layer)
    x, count = layer.stored(0, axes), len(blocks)
    split = graph("Reshape", x, graph.vector(*blocks, -1, graph("Shape", x, start=1)))
    halves = (half for axis in range(count) for half in (count + 2 + axis, axis))
    moved = graph("Transpose", split, perm=[count, count + 1, *halves])
    sizes = graph("Mul", graph("Shape", x, start=2), blocks)
    whole = graph("Reshape", moved, graph.vector(0, 0, sizes))
    ends = graph("Sub", sizes, edges[1])
    layer.set_stored_output(graph("Slice", whole, edges[0], ends, range(2, len(axes))), axes)


TABLE: dict[str, Translator] = {
    "AVERAGE_POOL_2D": _pool("AveragePool"),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "DEPTH_TO_SPACE": _blocks("DepthToSpace"),
    "L2_POOL_2D": _l2_pool,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
    "MAX_POOL_2D": _pool("MaxPool"),
    "RESIZE_BILINEAR": _resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest_neighbor,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _blocks("SpaceToDepth"),
}
