"""Gives every tensor its dtype and the best shape that holds for every run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from moorage.errors import ModelError
from moorage.formats import dialects, schemas
from moorage.formats.composites import Composites, Extensions
from moorage.formats.export import type_proto
from moorage.formats.reader import Reader
from moorage.formats.shapes import ask_onnx, described
from moorage.formats.steady import SteadyShapes
from moorage.formats.symbols import Symbols
from moorage.graph import meaning
from moorage.graph.edit import bodies, substitute, with_bodies, without_dead_code
from moorage.graph.limits import check_shape
from moorage.graph.values import Dim, Node, Subgraph, Tensor

Outputs: TypeAlias = Sequence[Tensor | None]

_DEEPEST_GUESS = 4
"""A wrong guess types a loop's body twice, and so doubles the work on the loops inside it."""


class Inference:
    """One pass over a model, in the order in which it runs.

    While it lasts, each unknown size is a symbol, and equal symbols are equal sizes.
    """

    def __init__(self, reader: Reader, extensions: Extensions) -> None:
        self.symbols = Symbols()
        self.current: dict[str, Tensor] = {}
        """What stands for each tensor of the graph that was given."""
        self.reader, self._declared = reader, reader.declared
        self.extensions = extensions
        self.expanding = 0
        """How many composite nodes are being expanded, one inside another."""
        self._others: dict[str, onnx.TypeProto] = {}
        """The types of sequences, optionals and strings, which a `Tensor` does not hold."""
        self._depth = 0

    @property
    def composites(self) -> Composites:
        """Not kept, since a cycle would hold the model's file open until it is collected."""
        return Composites(self)

    def model(self, graph: Subgraph, inputs: Sequence[Tensor]) -> Subgraph:
        """The typed graph. Its symbolic sizes have the names that `inputs` gave them, or none."""
        typed = self._graph(graph, inputs)
        own = (t for name, t in self.current.items() if t.name == name and not t.constant)
        return substitute(typed, {tensor.name: self.symbols.hinted(tensor) for tensor in own})

    def rewrite(self, node: Node) -> Iterator[Node]:
        """What takes the place of a node, whose inputs are up to date."""
        yield self.typed(node)

    def visit(self, nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            latest = node.with_tensors(self.current)
            if latest.definition:
                yield from self.composites.visit(latest, latest.definition)
            elif function := dialects.standard_form(latest):
                body = self.reader.call(function, latest)
                yield from self.visit(body.nodes)
                self.current[next(node.writes).name] = self.latest(body.outputs[0])
            else:
                yield from self.rewrite(latest)

    def note_uses(self, graph: Subgraph) -> None:
        """Told of nodes that join the model, before they are visited."""

    def isolated(self) -> AbstractContextManager[None]:
        """Nodes that are visited in here share nothing with the others."""
        return nullcontext()

    def undone_on_failure(self) -> AbstractContextManager[None]:
        """If this fails, no later node builds on those that were visited in here."""
        return nullcontext()

    def latest(self, tensor: Tensor) -> Tensor:
        return self.current.get(tensor.name, tensor)

    def _graph(self, graph: Subgraph, inputs: Sequence[Tensor]) -> Subgraph:
        for tensor in inputs:
            if tensor.dtype is None and tensor.name in self._declared:
                self._others[tensor.name] = self._declared[tensor.name]
        admitted = tuple(self._record(tensor) for tensor in inputs)
        nodes = tuple(self.visit(graph.nodes))
        outputs = tuple(map(self.latest, graph.outputs))
        return without_dead_code(Subgraph(nodes, admitted, outputs))

    def body(self, graph: Subgraph, inputs: Sequence[Tensor]) -> Subgraph:
        self._depth += 1
        typed = self._graph(graph, inputs)
        self._depth -= 1
        return typed

    def _record(self, tensor: Tensor) -> Tensor:
        check_shape(f"Tensor {tensor.name!r}", tensor.shape or ())
        self.current[tensor.name] = self.symbols.name_unknowns(tensor)
        return self.current[tensor.name]

    def typed(self, node: Node) -> Node:
        """The node with typed outputs, which later nodes will then read."""
        if steady := self._steady(node):
            return steady
        graphs = bodies(node)
        node = with_bodies(
            node, {key: self.body(g, self._body_inputs(node, g)) for key, g in graphs.items()}
        )
        return self.with_outputs(node, self._outputs(node))

    def _steady(self, node: Node) -> Node | None:
        """A Loop or a Scan, typed on the guess that its turns keep their shapes, if they do."""
        if node.domain or node.op not in ("Loop", "Scan") or self._depth > _DEEPEST_GUESS:
            return None
        body = node.attributes["body"]
        guess = SteadyShapes(node, self._body_inputs(node, body), self.symbols)
        if (inputs := guess.inputs()) is None:
            return None
        current, forget = dict(self.current), self.symbols.checkpoint()
        typed = with_bodies(node, {"body": self.body(body, inputs)})
        if (outputs := guess.outputs(typed.attributes["body"])) is not None:
            return self.with_outputs(typed, outputs)
        self.current = current
        forget()
        return None

    def with_outputs(self, node: Node, outputs: Outputs) -> Node:
        return replace(node, outputs=tuple(tensor and self._record(tensor) for tensor in outputs))

    def refined(self, node: Node, outputs: Outputs) -> Outputs:
        """The outputs of a plugin's operator, held to its formulas where the inputs are sized."""
        if has_static_shapes(node):
            return meaning.infer(node)
        if meaning.pointwise(node) is None:
            return outputs
        shape = self.symbols.broadcast([tensor.shape for tensor in node.reads])
        return [tensor and replace(tensor, shape=shape) for tensor in outputs]

    def _outputs(self, node: Node) -> Outputs:
        schema = schemas.of(node)
        if schema is None and node.op == "DynamicSlice" and not meaning.undefined(node):
            return meaning.infer(node) if has_static_shapes(node) else [_of_any_size(node)]
        if schema is None:
            return [tensor and self._as_declared(tensor) for tensor in node.outputs]
        dtypes = schemas.output_dtypes(node, schema)
        if bodies(node):
            return self._control_outputs(node)
        outputs = [t and replace(t, dtype=d) for t, d in zip(node.outputs, dtypes, strict=True)]
        node = replace(node, outputs=tuple(outputs))
        try:
            return self._operator_outputs(node)
        except ModelError:
            if not self._depth:
                raise
        # A branch may be wrong for the very shapes that keep it from being taken.
        shapeless = {tensor.name: Tensor(tensor.name, tensor.dtype, None) for tensor in node.reads}
        return self._by_onnx(node.with_tensors(shapeless))

    def _operator_outputs(self, node: Node) -> Outputs:
        if has_static_shapes(node):
            return meaning.infer(node)
        return self.symbols.refine(node, self._by_onnx(node))

    def _by_onnx(self, node: Node) -> Outputs:
        for tensor in node.reads:
            if tensor.constant and tensor.dtype is None:
                strings = onnx.helper.make_tensor_type_proto(onnx.TensorProto.STRING, tensor.shape)
                self._others[tensor.name] = strings
        found = ask_onnx(node, self._others)
        return [tensor and self._found(tensor, found.get(tensor.name)) for tensor in node.outputs]

    def _found(self, tensor: Tensor, kind: onnx.TypeProto | None) -> Tensor:
        if kind is None or not kind.WhichOneof("value"):
            return tensor if tensor.dtype is not None else self._loosely_declared(tensor)
        typed = described(tensor.name, kind)
        if typed.dtype is None:
            self._others[tensor.name] = _without_shapes(kind)
        return typed

    def _as_declared(self, tensor: Tensor) -> Tensor:
        """Only the file knows what an unknown operator gives. Its symbolic names prove nothing."""
        if tensor.name not in self._declared:
            return tensor
        return described(tensor.name, self._declared[tensor.name])

    def _loosely_declared(self, tensor: Tensor) -> Tensor:
        return replace(self._as_declared(tensor), shape=None)

    def _body_inputs(self, node: Node, body: Subgraph) -> list[Tensor]:
        """What a loop carries may change its shape from turn to turn, so only dtypes are kept."""
        given = _loop_arguments(node) if node.op in ("Loop", "Scan") else []
        if given and len(given) != len(body.inputs):
            raise ModelError(f"{node} gives {len(given)} inputs to a body of {len(body.inputs)}.")
        inputs = [self._loosely_declared(tensor) for tensor in body.inputs]
        for position, outer in enumerate(given):
            if outer and outer.dtype is not None:
                inputs[position] = replace(inputs[position], dtype=outer.dtype)
        if node.op == "Loop":
            inputs[:2] = self._single(inputs[0], np.int64), self._single(inputs[1], np.bool_)
        return inputs

    def _single(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        """A loop's turn or condition. Some exporters make those vectors of one element."""
        shape = (1,) if self._as_declared(tensor).shape == (1,) else ()
        return Tensor(tensor.name, np.dtype(dtype), shape)

    def _control_outputs(self, node: Node) -> Outputs:
        graphs = list(bodies(node).values())
        if node.op == "If":
            triples = zip(node.outputs, *(graph.outputs for graph in graphs), strict=True)
            return [tensor and self._either(node, tensor, a, b) for tensor, a, b in triples]
        if node.op == "SequenceMap":
            for tensor, item in zip(node.outputs, graphs[0].outputs, strict=False):
                if tensor and item.dtype is not None:
                    kind = type_proto(replace(item, shape=None))
                    self._others[tensor.name] = onnx.helper.make_sequence_type_proto(kind)
        if node.op not in ("Loop", "Scan"):
            return [tensor and self._loosely_declared(tensor) for tensor in node.outputs]
        results = graphs[0].outputs[1:] if node.op == "Loop" else graphs[0].outputs
        if len(results) < len(node.outputs):
            raise ModelError(f"{node} has more outputs than its body gives.")
        pairs = zip(node.outputs, results, strict=False)
        return [t and replace(self._like(t, result), shape=None) for t, result in pairs]

    def _like(self, tensor: Tensor, model: Tensor) -> Tensor:
        if model.name in self._others:
            self._others[tensor.name] = self._others[model.name]
        return Tensor(tensor.name, model.dtype, model.shape)

    def _either(self, node: Node, tensor: Tensor, first: Tensor, second: Tensor) -> Tensor:
        if first.dtype is not None and second.dtype is not None and first.dtype != second.dtype:
            raise ModelError(f"The branches of {node} give {first.dtype} and {second.dtype}.")
        known = second if first.dtype is None else first
        return replace(self._like(tensor, known), shape=_common(first.shape, second.shape))


def has_static_shapes(node: Node) -> bool:
    """Whether the node has formulas, and all is known that its output shapes depend on."""
    if not all(tensor.sized for tensor in node.reads) or meaning.undefined(node):
        return False
    deciding = (node.inputs[position] for position in meaning.static_inputs(node))
    return all(tensor.constant for tensor in deciding if tensor)


def _of_any_size(node: Node) -> Tensor:
    """The node's output, with the dtype and the rank of its first input."""
    source = next(node.reads)
    shape = source.shape and (None,) * len(source.shape)
    return Tensor(next(node.writes).name, source.dtype, shape)


def _loop_arguments(node: Node) -> list[Tensor | None]:
    if node.op == "Loop":
        return [node.input(0), node.input(1), *node.inputs[2:]]
    return list(node.inputs[1:] if node.opset < 9 else node.inputs)


def _common(first: Sequence[Dim] | None, second: Sequence[Dim] | None) -> tuple[Dim, ...] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _without_shapes(kind: onnx.TypeProto) -> onnx.TypeProto:
    """The tensors of a sequence need not share the shape that onnx gives to them all."""
    bare = inner = onnx.TypeProto()
    bare.CopyFrom(kind)
    while (field := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, field).elem_type
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return bare
