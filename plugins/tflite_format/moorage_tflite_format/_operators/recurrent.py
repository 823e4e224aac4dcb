"""The LSTM layer, as a Scan: ONNX's own LSTM can neither clip its cell nor project its output.

Its state starts as zeros in every run.
"""

from __future__ import annotations

import numpy as np

from moorage_tflite_format._graph import typed
from moorage_tflite_format._layer import Layer, Translator
from moorage_tflite_format._operators.control import finish_body

# Where each run of inputs starts. Its gates are in the order input, forget, cell and output.
_INPUT_WEIGHTS, _STATE_WEIGHTS, _BIASES, _NORMS = 1, 5, 12, 20
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_PROJECTION, _PROJECTION_BIAS = 16, 17


def _lstm(layer: Layer) -> None:
    _check(layer)
    graph, axes = layer.graph, (0, 1, 2) if layer.options["time_major"] else (1, 0, 2)
    gates = range(_INPUT if layer.has(_INPUT_WEIGHTS) else _FORGET, _OUTPUT + 1)
    cells, width = layer.sizes(_STATE_WEIGHTS + _OUTPUT, 2)

    def joined(first: int, order: tuple[int, ...]) -> str:
        return graph("Concat", *(layer.real(first + gate, order) for gate in gates), axis=-1)

    x = layer.real(0, axes)
    driven = graph("Add", graph("MatMul", x, joined(_INPUT_WEIGHTS, (1, 0))), joined(_BIASES, (0,)))
    zeros = [graph("Expand", 0.0, graph.vector(graph.size(x, 1), size)) for size in (width, cells)]
    recurrent = joined(_STATE_WEIGHTS, (1, 0))
    with graph.nested() as body:
        hidden, cell, step = names = [graph.fresh(each) for each in ("hidden", "cell", "step")]
        body.input.extend(typed(name, np.float32, None) for name in names)
        total = graph("Add", graph("MatMul", hidden, recurrent), step)
        parts = graph.several(len(gates), "Split", total, axis=1, num_outputs=len(gates))
        hidden, cell = _turn(layer, dict(zip(gates, parts, strict=True)), cell)
        finish_body(layer, body, [hidden, cell, hidden])
    outputs = graph.several(3, "Scan", *zeros, driven, body=body, num_scan_inputs=1)
    layer.set_stored_output(outputs[2], axes)


def _check(layer: Layer) -> None:
    layer.require(layer.rank() == 3, "its input must have 3 dimensions")
    if layer.input(0).dtype != np.float32:
        layer.refuse("its activations are quantised")
    if layer.options["diagonal_recurrent_tensors"] or layer.has(_NORMS + _FORGET):
        layer.refuse("it has layer normalisation, or diagonal weights")


def _turn(layer: Layer, sums: dict[int, str], cell: str) -> tuple[str, str]:
    """The new output and cell, from each gate's sum and the old cell."""
    graph, options = layer.graph, layer.options

    def gate(which: int, seen: str) -> str:
        if not layer.has(_PEEPHOLES[which]):
            return graph("Sigmoid", sums[which])
        peeped = graph("Mul", seen, layer.real(_PEEPHOLES[which]))
        return graph("Sigmoid", graph("Add", sums[which], peeped))

    def squashed(value: str) -> str:
        return layer.activated(value, options["fused_activation_function"])

    def limited(value: str, limit: float) -> str:
        return layer.clipped(value, -limit, limit) if limit > 0 else value

    forget = gate(_FORGET, cell)
    admit = gate(_INPUT, cell) if _INPUT in sums else graph("Sub", 1.0, forget)
    cell = graph("Add", graph("Mul", forget, cell), graph("Mul", admit, squashed(sums[_CELL])))
    cell = limited(cell, options["cell_clip"])
    hidden = graph("Mul", gate(_OUTPUT, cell), squashed(cell))
    if layer.has(_PROJECTION):
        bias = layer.real(_PROJECTION_BIAS) if layer.has(_PROJECTION_BIAS) else None
        projected = graph("Gemm", hidden, layer.real(_PROJECTION), bias, transB=1)
        hidden = limited(projected, options["proj_clip"])
    return hidden, cell


TABLE: dict[str, Translator] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}
