"""Operators that pick elements: slices, splits and gathers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moorage_tflite_format._graph import Operand
from moorage_tflite_format._layer import Layer, Translator, without
from moorage_tflite_format._tensors import plain

_END = 2**62
"""Past the end of any axis, and its negative is before the start."""


def _slice(layer: Layer) -> None:
    """A size of -1 is all that is left."""
    graph, axes = layer.graph, layer.axes()
    begin, size = layer.vector(1), layer.vector(2)
    end = graph("Where", graph("Less", size, 0), _END, graph("Add", begin, size))
    places = [axes.index(axis) for axis in layer.plain()]
    layer.set_stored_output(graph("Slice", layer.stored(0, axes), begin, end, places), axes)


def _strided_slice(layer: Layer) -> None:
    """NumPy's indexing, with an entry of each vector and a bit of each mask for each index."""
    graph, strides = layer.graph, np.array(layer.integers(3), np.int64)
    layer.require(strides.all(), "a stride is 0")
    open_begin, open_end, ellipsis, new, single = (
        (layer.options[f"{name}_mask"] >> np.arange(len(strides)) & 1).astype(bool)
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    new &= ~ellipsis
    single &= ~(new | ellipsis)
    rank, whole = layer.rank() + int(new.sum()), new | ellipsis
    targets = list(_indexed_axes(layer, ellipsis.tolist(), rank))
    axes = plain(rank) if new.any() else layer.axes()
    x = layer.stored(0, None if new.any() else axes)
    if new.any():
        x = graph("Unsqueeze", x, np.array(targets)[new])
    strides[whole | single] = 1
    forward = np.where(strides > 0, _END, -_END)
    begin = graph("Where", open_begin | whole, np.where(strides > 0, 0, _END), layer.vector(1))
    end = graph("Add", begin, layer.vector(2)) if layer.options["offset"] else layer.vector(2)
    after = graph("Where", graph("Equal", begin, -1), _END, graph("Add", begin, 1))
    end = graph("Where", single, after, graph("Where", open_end | whole, forward, end))
    used = np.flatnonzero(~ellipsis)
    if len(used):
        places = [axes.index(targets[entry]) for entry in used]
        bounds = (graph("Gather", each, used) for each in (begin, end))
        x = graph("Slice", x, *bounds, places, strides[used])
    dropped = [targets[entry] for entry in np.flatnonzero(single)]
    x = graph("Squeeze", x, sorted(map(axes.index, dropped))) if dropped else x
    layer.set_stored_output(x, without(axes, dropped))


def _indexed_axes(layer: Layer, ellipsis: list[bool], rank: int) -> Iterator[int]:
    """The axis that each index is for. Those after an ellipsis count from the end."""
    fits = sum(ellipsis) <= 1 and len(ellipsis) - sum(ellipsis) <= rank
    layer.require(fits, "it has too many indices")
    for entry in range(len(ellipsis)):
        yield rank - len(ellipsis) + entry if any(ellipsis[:entry]) else entry


def _reverse(layer: Layer) -> None:
    axes = layer.axes()
    places = [axes.index(layer.axis(each)) for each in layer.integers(1)]
    start, end = [-1] * len(places), [-_END] * len(places)
    layer.set_stored_output(
        layer.graph("Slice", layer.stored(0, axes), start, end, places, start), axes
    )


def _set_parts(layer: Layer, source: int, axis: int, sizes: Operand = None) -> None:
    axes, count = layer.axes(source), len(layer.operator.outputs)
    parts = layer.graph.several(
        count,
        "Split",
        layer.stored(source, axes),
        sizes,
        axis=axes.index(layer.axis(axis, len(axes))),
        num_outputs=count if sizes is None else None,
    )
    for position, part in enumerate(parts):
        layer.set_stored_output(part, axes, position)


def _split(layer: Layer) -> None:
    _set_parts(layer, 1, *layer.integers(0, 1))


def _split_v(layer: Layer) -> None:
    """One size may be -1, for all that the others leave."""
    graph, axes, axis = layer.graph, layer.axes(), layer.axis(*layer.integers(2, 1))
    sizes, total = layer.vector(1), graph.size(layer.stored(0, axes), axes.index(axis))
    known = layer.constant(1)
    if known is None or (known < 0).any():
        rest = graph("Sub", total, graph("ReduceSum", graph("Max", sizes, 0)))
        sizes = graph("Where", graph("Less", sizes, 0), rest, sizes)
    _set_parts(layer, 0, axis, sizes)


def _unpack(layer: Layer) -> None:
    axes, axis = layer.axes(), layer.axis(layer.options["axis"])
    x = layer.stored(0, axes)
    for position in range(len(layer.operator.outputs)):
        part = layer.graph("Gather", x, position, axis=axes.index(axis))
        layer.set_stored_output(part, without(axes, [axis]), position)


def _gather(layer: Layer) -> None:
    graph, axis, batch = layer.graph, layer.axis(layer.options["axis"]), layer.options["batch_dims"]
    batch += layer.rank(1) if batch < 0 else 0
    layer.require(0 <= batch <= min(axis, layer.rank(1)), "its batch_dims are out of range")
    x, indices = layer.stored(), graph.cast(layer.stored(1), np.int64)
    if not batch:
        result = graph("Gather", x, indices, axis=axis)
    elif batch == axis:
        rows = graph("Unsqueeze", indices, [-1])
        result = graph("GatherND", x, rows, batch_dims=batch)
    else:
        layer.refuse("it has axes between its batch and the one that it gathers along")
    layer.set_stored_output(result, plain(layer.rank() + layer.rank(1) - 1 - batch))


def _gather_nd(layer: Layer) -> None:
    depth = (layer.input(1).shape or (None,))[-1]
    if depth is None:
        layer.refuse("the length of its indices is open")
    layer.require(depth <= layer.rank(), "its indices are too long")
    result = layer.graph("GatherND", layer.stored(), layer.graph.cast(layer.stored(1), np.int64))
    layer.set_stored_output(result, plain(layer.rank(1) - 1 + layer.rank() - depth))


def _scatter_nd(layer: Layer) -> None:
    """Updates are added to zeros."""
    graph = layer.graph
    zeros = graph("Expand", np.zeros((), layer.input(1).dtype), layer.vector(2))
    indices = graph.cast(layer.stored(0), np.int64)
    result = graph("ScatterND", zeros, indices, layer.stored(1), reduction="add")
    layer.set_stored_output(result, plain(layer.length(2)))


def _dynamic_update_slice(layer: Layer) -> None:
    """Each element picks from the update or stays, so that no size depends on where that starts."""
    graph, rank = layer.graph, layer.rank()
    x, spread, covered = layer.stored(0), layer.stored(1), graph.name_of(np.True_)
    for axis in range(rank):
        size, length = graph.size(x, axis), graph.size(spread, axis)
        start = graph("Max", graph("Gather", layer.vector(2), [axis]), 0)
        start = graph("Min", start, graph("Sub", size, length))
        wanted = graph("Sub", graph("Range", 0, graph("Squeeze", size), 1), start)
        nearest = graph("Min", graph("Max", wanted, 0), graph("Sub", length, 1))
        spread = graph("Gather", spread, nearest, axis=axis)
        inside = graph("Reshape", graph("Equal", wanted, nearest), [-1] + [1] * (rank - 1 - axis))
        covered = graph("And", covered, inside)
    layer.set_stored_output(graph("Where", covered, spread, x), plain(rank))


def _reverse_sequence(layer: Layer) -> None:
    first = layer.axis(layer.options["batch_dim"]), layer.axis(layer.options["seq_dim"])
    layer.require(first[0] != first[1], "its two axes must differ")
    axes = (*first, *(axis for axis in layer.plain() if axis not in first))
    x = layer.stored(0, axes)
    result = layer.graph("ReverseSequence", x, layer.vector(1), batch_axis=0, time_axis=1)
    layer.set_stored_output(result, axes)


def _embedding_lookup(layer: Layer) -> None:
    result = layer.graph("Gather", layer.real(1), layer.stored(0))
    layer.set_output(result, plain(layer.rank(0) + layer.rank(1) - 1))


def _one_hot(layer: Layer) -> None:
    """A negative index picks nothing, where ONNX's OneHot would count from the end."""
    graph, rank = layer.graph, layer.rank() + 1
    axis = layer.axis(layer.options["axis"], rank)
    classes = graph("Range", 0, graph("Reshape", layer.vector(1), []), 1)
    spread = graph("Reshape", classes, [-1] + [1] * (rank - 1 - axis))
    hot = graph("Equal", graph("Unsqueeze", graph.cast(layer.stored(), np.int64), [axis]), spread)
    layer.set_stored_output(graph("Where", hot, layer.stored(2), layer.stored(3)), plain(rank))


def _where(layer: Layer) -> None:
    layer.set_stored_output(layer.graph("NonZero", layer.stored()), (1, 0))


TABLE: dict[str, Translator] = {
    "DYNAMIC_UPDATE_SLICE": _dynamic_update_slice,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "ONE_HOT": _one_hot,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "REVERSE_V2": _reverse,
    "SCATTER_ND": _scatter_nd,
    "SLICE": _slice,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "STRIDED_SLICE": _strided_slice,
    "UNPACK": _unpack,
    "WHERE": _where,
}
