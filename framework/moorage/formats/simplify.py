"""Makes a graph smaller, in the standard operators of its own opset. Fusion is a backend's job."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from moorage.errors import BackendError, MoorageError, PluginError
from moorage.formats import schemas
from moorage.formats.composites import Extensions
from moorage.formats.expansion import OPSET
from moorage.formats.functions import definition
from moorage.formats.inference import Inference, has_static_shapes
from moorage.formats.reader import Reader
from moorage.graph import meaning
from moorage.graph.edit import bodies, map_bodies, walk
from moorage.graph.passes.absorb import absorb
from moorage.graph.passes.folding import Folder
from moorage.graph.passes.order import lower_peak
from moorage.graph.passes.stabilise import stabilised
from moorage.graph.passes.stacking import without_lists
from moorage.graph.values import Data, Node, Subgraph, Tensor

_RANDOM = frozenset({"Bernoulli", "Dropout", "Multinomial"})
_SMALL_BYTES = 256
_BYTE_OF = {"int2": np.int8, "int4": np.int8, "uint2": np.uint8, "uint4": np.uint8}


def simplified(
    graph: Subgraph, inputs: Sequence[Tensor], reader: Reader, extensions: Extensions
) -> Subgraph:
    """The graph that `reader` gave, typed, simplified, and in an order that needs little memory."""
    graph = without_lists(graph)
    return _finished(_Simplifier(graph, reader, extensions).model(graph, inputs), reader)


def _finished(graph: Subgraph, reader: Reader) -> Subgraph:
    nodes = tuple(map_bodies(node, lambda body: _finished(body, reader)) for node in graph.nodes)
    graph = stabilised(replace(graph, nodes=nodes), reader.tensor_names, reader.node_names)
    return lower_peak(absorb(graph, reader.tensor_names, reader.node_names))


class _Simplifier(Inference):
    """Rewrites each node as inference reaches it, since a folded value may settle a later shape."""

    def __init__(self, graph: Subgraph, reader: Reader, extensions: Extensions) -> None:
        super().__init__(reader, extensions)
        self._folder = Folder()
        self._seen: ChainMap[Hashable, Sequence[Tensor | None]] = ChainMap()
        self._used = _used(graph)

    def body(self, graph: Subgraph, inputs: Sequence[Tensor]) -> Subgraph:
        self._seen = self._seen.new_child()
        typed = super().body(graph, inputs)
        self._seen = self._seen.parents
        return typed

    def note_uses(self, graph: Subgraph) -> None:
        self._used |= _used(graph)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        outer, self._seen = self._seen, ChainMap()
        try:
            yield
        finally:
            self._seen = outer

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        outer, self._seen = self._seen, self._seen.new_child()
        try:
            yield
            outer.update(self._seen.maps[0])
        finally:
            self._seen = outer

    def rewrite(self, node: Node) -> Iterator[Node]:
        node = self._in_bytes(_as_cast(node))
        if node.domain or schemas.of(node) is None:
            yield self.typed(node)
        elif branch := _taken_branch(node):
            yield from self.visit(branch.nodes)
            self._replace(node, [self.latest(tensor) for tensor in branch.outputs])
        elif (key := _computation(node)) in self._seen:
            self._replace(node, self._seen[key])
        else:
            yield from self._reduced(self.typed(node))
            if key:
                self._seen[key] = [tensor and self.latest(tensor) for tensor in node.outputs]

    def _in_bytes(self, node: Node) -> Node:
        """A DequantizeLinear of weights that have under 8 bits, as one of whole bytes."""
        if (node.domain, node.op) != ("", "DequantizeLinear"):
            return node
        narrow = [t for t in node.reads if t.dtype is not None and t.dtype.name in _BYTE_OF]
        if not all(tensor.constant for tensor in narrow):
            return node
        return node.with_tensors({t.name: self._as_bytes(t) for t in narrow})

    def _as_bytes(self, tensor: Tensor) -> Tensor:
        dtype, name = np.dtype(_BYTE_OF[str(tensor.dtype)]), f"{tensor.name}/bytes"
        return _widened(tensor, Tensor(self.reader.tensor_names.fresh(name), dtype, tensor.shape))

    def _replace(self, node: Node, results: Sequence[Tensor | None]) -> None:
        for output, result in zip(node.outputs, results, strict=False):
            if output and result:
                self.current[output.name] = result

    def _reduced(self, node: Node) -> Sequence[Node]:
        if results := self._passed_on(node) or self._from_sizes(node) or self._folded(node):
            self._replace(node, results)
            return []
        expansion = self._expanded(node)
        return [self._with_fixed_target(node)] if expansion is None else expansion

    def _passed_on(self, node: Node) -> Sequence[Tensor | None]:
        """The first input, if the node does nothing to it."""
        if any(tensor and tensor.name in self._used for tensor in node.outputs[1:]):
            return []
        return node.inputs[:1] if _does_nothing(node) else []

    def _from_sizes(self, node: Node) -> Sequence[Tensor | None]:
        """A vector of sizes that is constant, or that an earlier node has already computed."""
        sizes = self.symbols.follow(node)
        if sizes is None:
            return []
        output = next(node.writes)
        if all(isinstance(size, int) for size in sizes):
            return [Tensor.of(output.name, np.array(sizes, np.int64).reshape(output.dims))]
        earlier = self._seen.setdefault((sizes, output.dims), [output])
        return [] if earlier[0] is output else earlier

    def _folded(self, node: Node) -> Sequence[Tensor | None]:
        if _is_random(node) or not all(tensor.constant for tensor in node.reads):
            return []
        source, result = node.input(0), node.outputs[0]
        if node.op == "Cast" and source and result and _is_bfloat16_to_float(source, result):
            return [_widened(source, result)]
        return self._folder.fold(node) if has_static_shapes(node) else []

    def _with_fixed_target(self, node: Node) -> Node:
        """A reshape that keeps its symbolic sizes in place can say so with zeros."""
        if node.op != "Reshape":
            return node
        source, target = node.reads
        sizes = self.symbols.vector(target)
        if target.constant or sizes is None or source.shape is None or 0 in sizes:
            return node
        kept = {(axis, dim) for axis, dim in enumerate(source.shape) if isinstance(dim, str)}
        fixed = [0 if (axis, size) in kept else size for axis, size in enumerate(sizes)]
        if not all(isinstance(size, int) for size in fixed):
            return node
        target = Tensor.of(self.reader.tensor_names.fresh(target.name), np.array(fixed, np.int64))
        attributes = dict.fromkeys(node.attributes, 0)  # There is only `allowzero`.
        return replace(node, inputs=(source, target), attributes=attributes)

    def _expanded(self, node: Node) -> list[Node] | None:
        """The standard's definition of a node that has no formulas, if all its nodes have them."""
        function = meaning.undefined(node) and definition(node)
        if not function:
            return None
        expand = partial(self.composites.called, function, node)
        outer, self._seen = self._seen, self._seen.new_child()
        try:
            nodes, results = expand()
        except (PluginError, BackendError):
            raise
        except MoorageError:
            return None
        finally:
            self._seen = outer
        if any(meaning.undefined(part) for part in nodes if part.definition is None):
            return None
        if whole := self.composites.whole(node, (nodes, results), expand):
            return [whole]
        self.composites.stand_for(node, results)
        return nodes


def _used(graph: Subgraph) -> set[str]:
    graphs = [graph, *(body for node in walk(graph) for body in bodies(node).values())]
    read = {tensor.name for node in walk(graph) for tensor in node.reads}
    return read | {tensor.name for each in graphs for tensor in each.outputs}


def _widened(narrow: Tensor, wide: Tensor) -> Tensor:
    """`wide` as a constant, cast from one whose type no formula reads."""
    assert wide.dtype is not None
    code = onnx.helper.np_dtype_to_tensor_dtype(wide.dtype)
    cast = Node(wide.name, "Cast", (narrow,), (wide,), {"to": code}, OPSET)
    data = Data(lambda: narrow.value().astype(wide.dtype), cast)
    return Tensor(wide.name, wide.dtype, narrow.shape, data)


def _is_bfloat16_to_float(source: Tensor, result: Tensor) -> bool:
    return (str(source.dtype), str(result.dtype)) == ("bfloat16", "float32")


def _as_cast(node: Node) -> Node:
    """CastLike does not read its second input, and need not wait for it."""
    like = node.input(1) if (node.domain, node.op) == ("", "CastLike") else None
    if like is None or like.dtype is None:
        return node
    attributes = {**node.attributes, "to": onnx.helper.np_dtype_to_tensor_dtype(like.dtype)}
    return replace(node, op="Cast", inputs=node.inputs[:1], attributes=attributes)


def _taken_branch(node: Node) -> Subgraph | None:
    condition = node.input(0)
    if node.op != "If" or condition is None or not condition.constant:
        return None
    if condition.dtype != np.bool_ or condition.nbytes != 1:
        return None
    return bodies(node)["then_branch" if condition.value().item() else "else_branch"]


def _does_nothing(node: Node) -> bool:
    source, result = node.input(0), node.outputs[0]
    if source is None or result is None:
        return False
    match node.op:
        case "Identity":
            return source.dtype is not None or result.dtype is None  # Else it has the only type.
        case "Dropout":
            return not _is_random(node)
        case "Concat" | "Sum" | "Min" | "Max":
            return len(node.inputs) == 1
        case "Cast":
            # A cast to one of the small floats saturates, even from its own type.
            plain = source.dtype is not None and source.dtype.isbuiltin == 1
            return plain and result.dtype is not None and source.dtype == result.dtype
        case "Reshape" | "Flatten" | "Expand":
            return source.shape is not None and source.shape == result.shape
        case "Transpose":
            order = node.attributes.get("perm")
            return source.shape is not None and order == tuple(range(len(source.shape)))
    return False


def _is_random(node: Node) -> bool:
    if node.op == "Dropout":
        training = node.input(2)
        return training is not None and (not training.constant or bool(training.value().any()))
    return node.op in _RANDOM or node.op.startswith("Random")


def _computation(node: Node) -> Hashable:
    """Equal for nodes that must give equal results; None for a node that is one of a kind."""
    if node.op == "Dropout" or _is_random(node) or bodies(node):
        return None
    inputs = tuple(tensor and _content(tensor) for tensor in node.inputs)
    attributes = tuple((name, _frozen(value)) for name, value in sorted(node.attributes.items()))
    return node.op, node.opset, inputs, attributes, tuple(map(bool, node.outputs))


def _content(tensor: Tensor) -> Hashable:
    small = tensor.constant and tensor.sized and tensor.nbytes <= _SMALL_BYTES
    return _frozen(tensor.value()) if small else tensor.name


def _frozen(value: Any) -> Hashable:
    """`repr` tells 0.0 from -0.0, which `==` does not."""
    if not isinstance(value, np.ndarray):
        return repr(value)
    content = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
    return value.dtype, value.shape, content
