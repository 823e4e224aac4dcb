"""Operators that look along whole axes: sums, extremes, softmax and norms."""

from __future__ import annotations

import numpy as np

from moorage_tflite_format._layer import Layer, Translator, without
from moorage_tflite_format._tensors import CHANNELS_FIRST

_SMALLEST_NORM = 1e-6


def _reduce(op: str) -> Translator:
    def translate(layer: Layer) -> None:
        graph, axes, keep = layer.graph, layer.axes(), int(layer.options["keep_dims"])
        reduced = sorted({layer.axis(each) for each in layer.integers(1)} if axes else ())
        x, places = layer.real(0, axes), sorted(axes.index(axis) for axis in reduced)
        left = axes if keep else without(axes, reduced)
        is_real = layer.output().quantisation or layer.output().dtype.kind == "f"
        if (op, axes, reduced) == ("ReduceMean", CHANNELS_FIRST, [1, 2]) and is_real:
            pooled = layer.finished(graph("GlobalAveragePool", x))
            layer.set_stored_output(pooled if keep else graph("Flatten", pooled), left)
        else:
            layer.set_output(graph(op, x, places, keepdims=keep) if reduced else x, left)

    return translate


def _extreme(op: str) -> Translator:
    def translate(layer: Layer) -> None:
        axes, axis = layer.axes(), layer.axis(*layer.integers(1, 1))
        found = layer.graph(op, layer.stored(0, axes), axis=axes.index(axis), keepdims=0)
        layer.set_stored_output(
            layer.graph.cast(found, layer.output().dtype), without(axes, [axis])
        )

    return translate


def _top_k(layer: Layer) -> None:
    values, indices = layer.graph.several(2, "TopK", layer.stored(), layer.vector(1))
    layer.set_stored_output(values, layer.plain())
    layer.set_stored_output(layer.graph.cast(indices, layer.output(1).dtype), layer.plain(), 1)


def _cumsum(layer: Layer) -> None:
    axes, axis = layer.axes(), layer.axis(*layer.integers(1, 1))
    flags = {name: int(layer.options[name]) for name in ("exclusive", "reverse")}
    layer.set_output(layer.graph("CumSum", layer.real(0, axes), axes.index(axis), **flags), axes)


def _along_channels(layer: Layer) -> tuple[str, int]:
    """The input as it is held, and where the file's last axis is in that."""
    return layer.real(0, layer.axes()), layer.axes().index(layer.axis(-1))


def _softmax(layer: Layer) -> None:
    graph, (x, axis), beta = layer.graph, _along_channels(layer), float(layer.options["beta"])
    layer.set_output(
        graph("Softmax", x if beta == 1 else graph("Mul", x, beta), axis=axis), layer.axes()
    )


def _log_softmax(layer: Layer) -> None:
    x, axis = _along_channels(layer)
    layer.set_output(layer.graph("LogSoftmax", x, axis=axis), layer.axes())


def _l2_normalization(layer: Layer) -> None:
    graph, (x, axis) = layer.graph, _along_channels(layer)
    norm = graph("Max", graph("ReduceL2", x, [axis]), np.float32(_SMALLEST_NORM))
    layer.set_output(graph("Div", x, norm), layer.axes())


TABLE: dict[str, Translator] = {
    "ARG_MAX": _extreme("ArgMax"),
    "ARG_MIN": _extreme("ArgMin"),
    "CUMSUM": _cumsum,
    "L2_NORMALIZATION": _l2_normalization,
    "LOG_SOFTMAX": _log_softmax,
    "MEAN": _reduce("ReduceMean"),
    "REDUCE_ALL": _reduce("ReduceMin"),
    "REDUCE_ANY": _reduce("ReduceMax"),
    "REDUCE_MAX": _reduce("ReduceMax"),
    "REDUCE_MIN": _reduce("ReduceMin"),
    "REDUCE_PROD": _reduce("ReduceProd"),
    "SOFTMAX": _softmax,
    "SUM": _reduce("ReduceSum"),
    "TOPK_V2": _top_k,
}
