"""Makes a classifier's outputs arrays of numbers, which is all that a backend can hold.

A string label becomes its position in a list of labels, and ZipMap's maps stay the matrix that they
are made of. The output keeps the list as `Tensor.labels`, and `run` turns the numbers back.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from moorage.formats.reader import Reader
from moorage.graph.values import Label, Node, Subgraph, Tensor

_ML = "ai.onnx.ml"
_CLASSIFIERS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_MOVERS = {
    "": {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"},
    _ML: {"ArrayFeatureExtractor"},
}
"""Operators that only move the elements of their first input."""
_LONGEST_PATH = 64


def numbered(graph: Subgraph, reader: Reader) -> tuple[Subgraph, list[tuple[Label, ...] | None]]:
    """A graph that has just been read, with such outputs as numbers; and each output's labels."""
    if not any(node.domain == _ML for node in graph.nodes):
        return graph, [None] * len(graph.outputs)
    numbering = _Numbering(graph, reader)
    outputs, labels = zip(*map(numbering.output, graph.outputs), strict=True)
    nodes = tuple(new for node in graph.nodes for new in numbering.instead.get(node, [node]))
    return Subgraph(nodes, graph.inputs, outputs), list(labels)


class _Numbering:
    """Gives each tensor of strings a twin of numbers. Strings that nothing reads then go."""

    def __init__(self, graph: Subgraph, reader: Reader) -> None:
        self._reader = reader
        self._producers = {tensor.name: node for node in graph.nodes for tensor in node.writes}
        self._words: dict[str, int] = {}
        self._twins: dict[str, Tensor | None] = {}
        self.instead: dict[Node, list[Node]] = {}

    def output(self, tensor: Tensor) -> tuple[Tensor, tuple[Label, ...] | None]:
        producer = self._producers.get(tensor.name)
        while producer and (producer.domain, producer.op) == ("", "Identity"):
            producer = self._producers.get(next(producer.reads).name)
        if producer and (producer.domain, producer.op) == (_ML, "ZipMap"):
            given = producer.attributes
            keys = given.get("classlabels_strings") or given.get("classlabels_int64s")
            return (next(producer.reads), keys) if keys else (tensor, None)
        twin = self._twin(tensor, 0)
        return (twin, tuple(self._words)) if twin else (tensor, None)

    def _twin(self, tensor: Tensor, depth: int) -> Tensor | None:
        if tensor.name not in self._twins and depth < _LONGEST_PATH:
            self._twins[tensor.name] = self._new_twin(tensor, depth + 1)
        return self._twins.get(tensor.name)

    def _new_twin(self, tensor: Tensor, depth: int) -> Tensor | None:
        if tensor.constant and tensor.dtype is None:
            numbers = np.array(self._numbers(tensor.value().flat), np.int64)
            return Tensor.of(self._fresh(tensor).name, numbers.reshape(tensor.dims))
        node = self._producers.get(tensor.name)
        if node is None or node.definition or node.outputs[0] != tensor:
            return None
        op, given = (node.domain, node.op), node.attributes
        if op == ("", "Cast") and given["to"] == onnx.TensorProto.STRING:
            return self._twin(next(node.reads), depth)
        if op == ("", "Concat"):
            parts = tuple(self._twin(part, depth) for part in node.reads)
            return self._beside(node, inputs=parts) if all(parts) else None
        if node.op in _MOVERS.get(node.domain, ()):
            source = self._twin(next(node.reads), depth)
            return source and self._beside(node, inputs=(source, *node.inputs[1:]))
        if node.domain == _ML and node.op in _CLASSIFIERS and given.get("classlabels_strings"):
            return self._classifier(node)
        if op == (_ML, "LabelEncoder") and "values_strings" in given:
            return self._encoder(node)
        return None

    def _classifier(self, node: Node) -> Tensor:
        """The node now gives its class's position, so that its scores are computed only once."""
        label, words = next(node.writes), node.attributes["classlabels_strings"]
        position, twin = self._fresh(label), self._fresh(label)
        attributes = {k: v for k, v in node.attributes.items() if not k.startswith("classlabels")}
        attributes[_CLASSIFIERS[node.op]] = tuple(range(len(words)))

        def looked_up(table: Any, result: Tensor) -> Node:
            dtype = None if table.dtype == object else table.dtype
            constant = replace(Tensor.of(self._fresh(label).name, table), dtype=dtype)
            name, opset = self._reader.node_names.fresh(result.name), self._reader.opset
            return Node(name, "Gather", (constant, position), (result,), {"axis": 0}, opset)

        self.instead[node] = [
            replace(node, outputs=(position, *node.outputs[1:]), attributes=attributes),
            looked_up(np.array(words, object), label),
            looked_up(np.array(self._numbers(words), np.int64), twin),
        ]
        return twin

    def _encoder(self, node: Node) -> Tensor:
        given = dict(node.attributes)
        given["values_int64s"] = self._numbers(given.pop("values_strings"))
        default = given.pop("default_tensor") if "default_tensor" in given else None
        word = given["default_string"] if default is None else default.item()
        (given["default_int64"],) = self._numbers([word])
        return self._beside(node, attributes=given)

    def _beside(self, node: Node, **changes: Any) -> Tensor:
        twin, name = self._fresh(next(node.writes)), self._reader.node_names.fresh(node.name)
        self.instead[node] = [node, replace(node, name=name, outputs=(twin,), **changes)]
        return twin

    def _numbers(self, words: Iterable[str | bytes]) -> tuple[int, ...]:
        texts = (word if isinstance(word, str) else word.decode(errors="replace") for word in words)
        return tuple(self._words.setdefault(word, len(self._words)) for word in texts)

    def _fresh(self, tensor: Tensor) -> Tensor:
        return Tensor(self._reader.tensor_names.fresh(f"{tensor.name}/numbered"), None, None)
