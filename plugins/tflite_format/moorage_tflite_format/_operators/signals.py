"""The Fourier transform of audio models. A complex tensor is held with one more axis, of size 2."""

from __future__ import annotations

import numpy as np

from moorage_tflite_format._layer import Layer, Translator

_LONGEST = 4096


def _rfft2d(layer: Layer) -> None:
    """A product with a table of sines. The converter writes one dimension as a height of 1."""
    graph, (height, length), shape = layer.graph, layer.integers(1, 2), layer.input(0).shape
    layer.require(layer.rank() >= 2 and length > 0, "it needs 2 dimensions, and a length")
    layer.require(layer.output().dtype.kind == "c", "its result must be complex")
    if height != 1 or shape[-2:-1] != (1,) or not shape[-1] or length > _LONGEST:
        layer.refuse(f"only single rows of a fixed length up to {_LONGEST} are transformed")
    samples, bins = min(shape[-1], length), length // 2 + 1
    graph.budgets.elements.spend(2 * samples * bins)
    angles = np.outer(np.arange(samples), np.arange(bins)) % length * (-2 * np.pi / length)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    x = graph("Slice", layer.real(), [0], [samples], [-1])
    rows = graph("MatMul", graph("Reshape", x, [-1, samples]), table.reshape(samples, -1))
    result = graph("Reshape", rows, graph.vector(graph("Shape", x, end=-1), bins, 2))
    layer.set_stored_output(result, layer.plain())


def complex_part(layer: Layer, index: int) -> str:
    layer.require(layer.input(0).dtype.kind == "c", "its input must be complex")
    pairs = layer.tensors.stored(layer.input(0), layer.plain())
    return layer.graph("Gather", pairs, index, axis=layer.rank())


def _complex_abs(layer: Layer) -> None:
    graph = layer.graph
    squares = (
        graph("Mul", part, part) for part in (complex_part(layer, 0), complex_part(layer, 1))
    )
    layer.set_output(graph("Sqrt", graph("Add", *squares)), layer.plain())


TABLE: dict[str, Translator] = {
    "COMPLEX_ABS": _complex_abs,
    "IMAG": lambda layer: layer.set_output(complex_part(layer, 1), layer.plain()),
    "REAL": lambda layer: layer.set_output(complex_part(layer, 0), layer.plain()),
    "RFFT2D": _rfft2d,
}
