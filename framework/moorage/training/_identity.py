"""Digests that tell which model a checkpoint belongs to.

They are equal for models that differ only in the values of the weights that are trained. Stored
checkpoints hold them, so what goes into one never changes: a new digest is a new format.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from moorage.formats import load as loader
from moorage.formats import weights
from moorage.formats.reader import domain_of
from moorage.formats.sources import SideFiles
from moorage.graph.values import Subgraph, Tensor


def file_digest(model: loader.Model, output: str, trained: Collection[str]) -> str:
    """Format 2: the nodes and frozen weights behind `output`, as the file states them.

    Nothing here depends on how Moorage reads or simplifies a graph. Nor does it matter where and
    how tensors are stored, in what order things are listed, or what is said of shapes and authors.
    """
    proto, files = loader._open(model)
    facts = _Facts(files)
    nodes = _nodes_behind(proto.graph, output)
    read = {output}.union(*map(_reads, nodes))
    functions = [
        (domain_of(f), f.name, f.overload, [*f.input], [*f.output], facts.function(f))
        for f in proto.functions
    ]
    opsets = {(domain_of(entry), entry.version) for entry in proto.opset_import}
    stored = facts.stored(proto.graph, read, trained)
    return _digest(ascii((output, facts.nodes(nodes), stored, sorted(opsets), sorted(functions))))


def loaded_digest(graph: Subgraph, trained: Collection[str]) -> str:
    """Format 1: of the graph as it is loaded, so a change to the loader may change it."""
    digest = hashlib.blake2b(digest_size=16)
    for node in graph.nodes:
        simple = {k: v for k, v in node.attributes.items() if isinstance(v, int | float | tuple)}
        digest.update(
            repr((node.op, [t.name for t in node.reads], sorted(simple.items()))).encode()
        )
    for tensor in graph.constants:
        digest.update(repr((tensor.name, tensor.shape)).encode())
        if tensor.name not in trained and tensor.sized:
            digest.update(tensor.value().tobytes())
    return digest.hexdigest()


def _digest(content: str | np.ndarray[Any, Any]) -> str:
    data = content.encode() if isinstance(content, str) else content.data
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _reads(node: NodeProto) -> set[str]:
    """The names that a node or its graphs read."""
    names = set(node.input)
    for graph in (graph for each in node.attribute for graph in (each.g, *each.graphs)):
        names.update((value.name for value in graph.output), *map(_reads, graph.node))
    return names - {""}


def _nodes_behind(graph: GraphProto, output: str) -> list[NodeProto]:
    writers = {name: at for at, node in enumerate(graph.node) for name in node.output}
    found: set[int] = set()
    wanted = [output]
    while wanted:
        if (at := writers.get(wanted.pop())) is not None and at not in found:
            found.add(at)
            wanted += _reads(graph.node[at])
    return [graph.node[at] for at in found]


class _Facts:
    """Turns parts of a model into plain, sorted data."""

    def __init__(self, files: SideFiles) -> None:
        self._files = files

    def nodes(self, nodes: Iterable[NodeProto]) -> list[str]:
        return sorted(_digest(ascii(self._node(node))) for node in nodes)

    def function(self, proto: onnx.FunctionProto) -> str:
        return ascii((self.nodes(proto.node), self._attributes(proto.attribute_proto)))

    def stored(
        self, graph: GraphProto, read: Collection[str] | None = None, trained: Collection[str] = ()
    ) -> list[tuple[str, str]]:
        """The initializers that are read. Of a trained one, only the shape counts."""
        protos = {t.name: t for t in graph.initializer}
        protos |= {t.values.name: t for t in graph.sparse_initializer}
        return sorted(
            (name, ascii([*proto.dims]) if name in trained else self._value(proto))
            for name, proto in protos.items()
            if read is None or name in read
        )

    def _node(self, node: NodeProto) -> object:
        ends = ["\0".join(names).rstrip("\0") for names in (node.input, node.output)]
        return domain_of(node), node.op_type, node.overload, ends, self._attributes(node.attribute)

    def _attributes(self, attributes: Iterable[AttributeProto]) -> list[tuple[str, str]]:
        # Names that start with two underscores are for tools' own notes.
        meant = (each for each in attributes if not each.name.startswith("__"))
        return sorted((each.name, each.ref_attr_name or self._attribute(each)) for each in meant)

    def _attribute(self, proto: AttributeProto) -> str:
        value = onnx.helper.get_attribute_value(proto)
        return ascii(
            [self._value(item) for item in (value if isinstance(value, list) else [value])]
        )

    def _value(self, value: object) -> str:
        match value:
            case onnx.TensorProto():
                return _content(weights.dense(value.name, value, self._files))
            case onnx.SparseTensorProto():
                return _content(weights.sparse(value.values.name, value, self._files))
            case GraphProto():
                ends = [[each.name for each in values] for values in (value.input, value.output)]
                return ascii((ends, self.nodes(value.node), self.stored(value)))
            case onnx.TypeProto():
                return ascii(value.WhichOneof("value"))
        return ascii(value)


def _content(tensor: Tensor) -> str:
    array = np.ascontiguousarray(tensor.value()).reshape(-1)
    if tensor.dtype is None:
        return ascii((tensor.shape, array.tolist()))
    return ascii((tensor.shape, array.dtype.name, _digest(array.view(np.uint8))))
