"""From a file to an ONNX model: its inputs, each operator in turn, and its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx

from moorage.errors import ModelError, UnsupportedError
from moorage.plugins import ModelFile
from moorage_tflite_format._file import FileGraph, FileTensor, Flatbuffer
from moorage_tflite_format._graph import Graph, typed
from moorage_tflite_format._layer import Layer
from moorage_tflite_format._limits import MAX_NESTING, Budgets
from moorage_tflite_format._operators import TRANSLATORS
from moorage_tflite_format._tensors import Held, Tensors, plain

_MAX_NAMED = 12


def translate(file: ModelFile) -> onnx.ModelProto:
    """The file's first subgraph, which is the one that LiteRT runs."""
    return _Translation(file).model()


class _Translation:
    """The translation of one file."""

    def __init__(self, file: ModelFile) -> None:
        budgets = Budgets()
        self._file, self._flatbuffer, self._graph = file, Flatbuffer(file, budgets), Graph(budgets)
        self._read: dict[int, FileGraph] = {}

    def model(self) -> onnx.ModelProto:
        graph, source = self._graph, self._subgraph(0)
        if not source.outputs:
            raise ModelError(f"{self._file.name} has no outputs.")
        names = {t: graph.fresh(t.name) for t in dict.fromkeys([*source.inputs, *source.outputs])}
        for tensor, name in names.items():
            self._describe(tensor, name)
        graph.main.input.extend(typed(names[t], t.dtype, t.shape) for t in source.inputs)
        inputs = [Held(names[tensor], plain(len(tensor.shape))) for tensor in source.inputs]
        results = dict(zip(source.outputs, self._call(0, 0, inputs), strict=True))
        for tensor, result in results.items():
            if result.name != names[tensor]:
                graph.main.node.add(op_type="Identity", input=[result.name], output=[names[tensor]])
            graph.main.output.append(typed(names[tensor], tensor.dtype, None))
        return graph.model

    def _describe(self, tensor: FileTensor, name: str) -> None:
        """Note the scale and zero point of an input or an output."""
        if tensor.dtype.kind == "c":
            raise UnsupportedError(f"{name!r:.80} is complex, and so cannot be an input or output.")
        if by := tensor.quantisation:
            note = self._graph.main.quantization_annotation.add(tensor_name=name)
            for key, value in (("SCALE_TENSOR", by.scale), ("ZERO_POINT_TENSOR", by.zero_point)):
                note.quant_parameter_tensor_names.add(key=key, value=self._graph.name_of(value))

    def _subgraph(self, index: int) -> FileGraph:
        if index not in self._read:
            self._check_operators(index)
            self._read[index] = self._flatbuffer.graph(index)
        return self._read[index]

    def _check_operators(self, index: int) -> None:
        """Name all that are missing at once, and before the tensors that only they understand."""
        names = dict.fromkeys(self._flatbuffer.operator_names(index))
        if missing := [f"{name!r:.60}" for name in names if name not in TRANSLATORS]:
            listed = ", ".join(missing[:_MAX_NAMED]) + (", ..." if missing[_MAX_NAMED:] else "")
            raise UnsupportedError(
                f"{self._file.name} has TensorFlow Lite operators that Moorage does not "
                f"translate: {listed}."
            )

    def _call(self, depth: int, index: int, inputs: Sequence[Held]) -> list[Held]:
        if depth > MAX_NESTING:
            raise ModelError(f"The model's subgraphs are nested more than {MAX_NESTING} deep.")
        graph, source = self._graph, self._subgraph(index)
        if len(inputs) != len(source.inputs):
            raise ModelError(f"Subgraph {index} cannot be called with {len(inputs)} inputs.")
        graph.budgets.nodes.spend()
        graph.budgets.operands.spend(len(source.inputs) + len(source.outputs))
        tensors = Tensors(graph, self._file, self._flatbuffer, source.inputs)
        for tensor, held in zip(source.inputs, inputs, strict=True):
            tensors.define(tensor, held)
        for operator in source.operators:
            if depth:
                graph.budgets.operands.spend(len(operator.inputs) + len(operator.outputs))
            layer = Layer(operator, graph, tensors, partial(self._call, depth + 1))
            graph.stem = layer.output().name or operator.name
            TRANSLATORS[operator.name](layer)
        return [_plain(tensors, tensor) for tensor in source.outputs]


def _plain(tensors: Tensors, tensor: FileTensor) -> Held:
    axes = plain(len(tensors.axes(tensor)))
    return Held(tensors.stored(tensor, axes), axes)
