"""Operators that give elements a new shape, join or pad them, or make a tensor from sizes."""

from __future__ import annotations

import numpy as np

from moorage_tflite_format._graph import Operand
from moorage_tflite_format._layer import Layer, Translator, without
from moorage_tflite_format._limits import MAX_RANK
from moorage_tflite_format._tensors import CHANNELS_FIRST, Axes, plain

_REFLECT = 0


def _reshape(layer: Layer) -> None:
    """The shape is a vector among the inputs or, in early files, an option."""
    graph, target = layer.graph, _target(layer)
    rank = layer.length(1) if isinstance(target, str) else len(target)
    if layer.input(0).dtype.kind == "c":
        pairs = layer.tensors.stored(layer.input(0), layer.plain())
        layer.set_stored_output(graph("Reshape", pairs, graph.vector(target, 2)), plain(rank))
    elif isinstance(target, str):
        layer.set_stored_output(graph("Reshape", layer.stored(), target), plain(rank))
    elif axes := _kept_order(layer, target):
        result = graph("Reshape", layer.stored(0, layer.axes()), [target[axis] for axis in axes])
        layer.set_stored_output(result, axes)
    else:
        result = graph("Reshape", layer.stored(), target, allowzero=int(0 in target))
        layer.set_stored_output(result, plain(rank))


def _target(layer: Layer) -> str | list[int]:
    if layer.has(1) and layer.rank(1) == 1:
        computed = layer.constant(1) is None
        return layer.graph.name_of(layer.vector(1)) if computed else layer.integers(1)
    stated = _option_vector(layer, "new_shape")
    return [] if stated == [0] else stated  # the early spelling of a scalar


def _option_vector(layer: Layer, name: str) -> list[int]:
    value = layer.options[name]
    layer.require(np.size(value) <= MAX_RANK, f"its {name} is too long")
    return [int(each) for each in value] if np.ndim(value) else []


def _kept_order(layer: Layer, target: list[int]) -> Axes | None:
    """A layout for the result that needs no Transpose, if only axes of size 1 come and go.

    That is how a convolution in one dimension is written.
    """
    axes, shape = layer.axes(), layer.tensors.shape(layer.input(0))
    if axes == layer.plain():
        return None
    old = [axis for axis, size in enumerate(shape) if size != 1]
    new = [axis for axis, size in enumerate(target) if size != 1]
    if [shape[axis] or -1 for axis in old] != [target[axis] for axis in new]:
        return None
    moved = iter(new[old.index(axis)] for axis in axes if axis in old)
    usual = (0, len(target) - 1, *range(1, len(target) - 1))[: len(target)]
    return tuple(next(moved) if axis in new else axis for axis in usual)


def _squeeze(layer: Layer) -> None:
    named = {layer.axis(each) for each in _option_vector(layer, "squeeze_dims")}
    ones = [axis for axis, size in enumerate(layer.input(0).shape[: layer.rank()]) if size == 1]
    axes, dropped = layer.axes(), sorted(named) or ones
    x = layer.tensors.stored(layer.input(0), axes)
    result = layer.graph("Squeeze", x, sorted(map(axes.index, dropped))) if dropped else x
    layer.set_stored_output(result, without(axes, dropped))


def _with_new_axis(axes: Axes, new: int) -> Axes:
    """A permuted tensor keeps its channels second, so a new inner axis goes after them."""
    others = [axis + (axis >= new) for axis in axes]
    others.insert(new + (axes != plain(len(axes)) and new > 0), new)
    return tuple(others)


def _expand_dims(layer: Layer) -> None:
    new = layer.axis(layer.integers(1, 1)[0], layer.rank() + 1)
    axes = _with_new_axis(layer.axes(), new)
    result = layer.graph("Unsqueeze", layer.stored(0, layer.axes()), [axes.index(new)])
    layer.set_stored_output(result, axes)


def _transpose(layer: Layer) -> None:
    """The elements stay where they are, and only the names of the axes change."""
    order = [layer.axis(each) for each in layer.integers(1, layer.rank())]
    layer.require(len(set(order)) == len(order), "its order repeats an axis")
    layer.set_stored_output(layer.stored(0, layer.axes()), tuple(map(order.index, layer.axes())))


def _concatenation(layer: Layer) -> None:
    """Parts whose scales differ from the result's are rounded again."""
    parts, axes = layer.positions, layer.common_axes(layer.positions)
    layer.require(all(layer.rank(each) == len(axes) for each in parts), "its ranks differ")
    axis, by = axes.index(layer.axis(layer.options["axis"])), layer.output().quantisation
    as_stored = by and all(by.equals(layer.input(each).quantisation) for each in parts)
    if as_stored and not layer.options["fused_activation_function"]:
        joined = layer.graph("Concat", *(layer.stored(each, axes) for each in parts), axis=axis)
        layer.set_stored_output(joined, axes)
    else:
        layer.set_output(
            layer.graph("Concat", *(layer.real(i, axes) for i in parts), axis=axis), axes
        )


def _pack(layer: Layer) -> None:
    graph, new = layer.graph, layer.axis(layer.options["axis"], layer.rank() + 1)
    parts = [graph("Unsqueeze", layer.stored(each), [new]) for each in layer.positions]
    layer.set_stored_output(graph("Concat", *parts, axis=new), plain(layer.rank() + 1))


def _edges(layer: Layer, axes: Axes) -> Operand:
    """A pair for each axis, as ONNX has them: all that goes before, then all that goes after."""
    order = [2 * axis + side for side in (0, 1) for axis in axes]
    if layer.constant(1) is None:
        return layer.graph("Gather", layer.vector(1), order)
    pairs = layer.integers(1, len(order))
    layer.require(min(pairs, default=0) >= 0, "its padding cannot be negative")
    return [pairs[place] for place in order]


def _pad(layer: Layer) -> None:
    """On real values, so that a convolution can take the padding in."""
    graph, axes, by = layer.graph, layer.axes(), layer.output().quantisation
    pairs = layer.constant(1)
    if len(axes) == 4 and pairs is not None and not pairs[:2].any() and not pairs[6:].any():
        axes = CHANNELS_FIRST  # It is the border of an image.
    filler = graph("Reshape", layer.real(2), []) if layer.has(2) else None
    result = graph("Pad", layer.real(0, axes), _edges(layer, axes), filler)
    layer.set_output(result, axes, exact=bool(by and by.equals(layer.input(0).quantisation)))


def _mirror_pad(layer: Layer) -> None:
    graph, axes = layer.graph, layer.axes()
    x = layer.stored(0, axes)
    if layer.options["mode"] == _REFLECT:
        layer.set_stored_output(graph("Pad", x, _edges(layer, axes), mode="reflect"), axes)
        return
    pairs = layer.integers(1, 2 * len(axes))
    for place, axis in enumerate(axes):  # The edge itself is mirrored too.
        before, after = pairs[2 * axis : 2 * axis + 2]
        layer.require(0 <= min(before, after) <= max(before, after) < 2**31, "its padding is wrong")
        head = [graph("Slice", x, [before - 1], [-(2**62)], [place], [-1])] if before else []
        tail = [graph("Slice", x, [-1], [-after - 1], [place], [-1])] if after else []
        x = graph("Concat", *head, x, *tail, axis=place)
    layer.set_stored_output(x, axes)


def _tile(layer: Layer) -> None:
    graph, axes = layer.graph, layer.axes()
    repeats = graph("Gather", layer.vector(1), axes)
    layer.set_stored_output(graph("Tile", layer.stored(0, axes), repeats), axes)


def _broadcast_to(layer: Layer) -> None:
    result = layer.graph("Expand", layer.stored(), layer.vector(1))
    layer.set_stored_output(result, plain(max(layer.length(1), layer.rank())))


def _broadcast_args(layer: Layer) -> None:
    """The shape to which two shapes broadcast."""
    graph, rank = layer.graph, max(layer.length(0), layer.length(1))
    a, b = (graph("Pad", layer.vector(i), [rank - layer.length(i), 0], 1) for i in (0, 1))
    sizes = graph("Where", graph("Equal", a, 1), b, a)
    layer.set_stored_output(graph.cast(sizes, layer.output().dtype), plain(1))


def _fill(layer: Layer) -> None:
    layer.set_stored_output(
        layer.graph("Expand", layer.stored(1), layer.vector(0)), plain(layer.length(0))
    )


def _zeros_like(layer: Layer) -> None:
    graph, axes = layer.graph, layer.axes()
    shape = graph("Shape", layer.stored(0, axes))
    layer.set_stored_output(graph("Expand", np.zeros((), layer.output().dtype), shape), axes)


def _shape(layer: Layer) -> None:
    graph, axes = layer.graph, layer.axes()
    held = graph("Shape", layer.tensors.stored(layer.input(0), axes))
    sizes = graph("Gather", held, [axes.index(axis) for axis in layer.plain()])
    layer.set_stored_output(graph.cast(sizes, layer.output().dtype), plain(1))


def _rank(layer: Layer) -> None:
    layer.set_stored_output(layer.graph.name_of(np.int32(layer.rank())), ())


def _range(layer: Layer) -> None:
    layer.set_stored_output(layer.graph("Range", *map(layer.stored, range(3))), plain(1))


TABLE: dict[str, Translator] = {
    "BROADCAST_ARGS": _broadcast_args,
    "BROADCAST_TO": _broadcast_to,
    "CONCATENATION": _concatenation,
    "EXPAND_DIMS": _expand_dims,
    "FILL": _fill,
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": _range,
    "RANK": _rank,
    "RESHAPE": _reshape,
    "SHAPE": _shape,
    "SQUEEZE": _squeeze,
    "TILE": _tile,
    "TRANSPOSE": _transpose,
    "ZEROS_LIKE": _zeros_like,
}
