"""Reads a file's graphs into Moorage's values: names resolved, nodes sorted and checked.

Types and shapes are left to `inference`. What the file says of them is only set aside.
"""

from __future__ import annotations

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from moorage.errors import ModelError, UnsupportedError
from moorage.formats import dialects, schemas, weights
from moorage.formats.export import node_proto
from moorage.formats.functions import bound, nested
from moorage.formats.sources import SideFiles
from moorage.graph.definitions import Definition, Definitions, covers
from moorage.graph.edit import Names, bodies, with_bodies
from moorage.graph.limits import MAX_NESTING, MAX_NODES, OLDEST_OPSET, too_deep
from moorage.graph.operators import OPERATORS
from moorage.graph.values import PRIVATE_DOMAIN, Node, Subgraph, Tensor

Scope: TypeAlias = ChainMap[str, Tensor]

_CONSTANT_DTYPES = {"int": np.int64, "float": np.float32, "string": np.object_}


def text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise ModelError(f"The model has text that is not UTF-8: {value[:40]!r}.") from None


def domain_of(proto: NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if proto.domain == "ai.onnx" else text(proto.domain)


class Reader:
    """Reads one model. No two tensors, and no two nodes, get the same name."""

    def __init__(
        self, model: onnx.ModelProto, files: SideFiles, operators: Definitions | None = None
    ) -> None:
        self._files, self._operators = files, operators or {}
        self._functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._opsets = _opsets(model)
        for function in model.functions:
            self._opsets = _opsets(function) | self._opsets
        self._nodes_left = MAX_NODES
        self.opset = max(self._opsets.get("", OLDEST_OPSET), OLDEST_OPSET)
        self.node_names = Names()
        self.tensor_names = Names()
        self.declared: dict[str, onnx.TypeProto] = {}
        """The types that the file states, by tensor."""

    def model(self, proto: GraphProto, variables: Collection[str]) -> Subgraph:
        """The main graph. Its inputs keep their names; those of its outputs are held back."""
        names = {name: name for name in variables}
        stored = {tensor.name for tensor in proto.initializer}
        fed = [value for value in proto.input if value.name not in stored]
        self.tensor_names.reserve([*names, *(text(v.name) for v in (*fed, *proto.output))])
        scope: Scope = ChainMap(self._initializers(proto, names))
        inputs = [self._input(v, text(v.name), scope) for v in fed if v.name not in scope]
        for name in names:
            scope[name] = replace(scope[name], data=None)
            inputs.append(scope[name])
        return self._graph(proto, inputs, scope)

    def call(self, function: onnx.FunctionProto, caller: Node) -> Subgraph:
        """A function's body, as it stands for `caller`. Its attributes must be resolved."""
        given = dict(zip(function.input, caller.inputs, strict=False))
        scope: Scope = ChainMap({name: tensor for name, tensor in given.items() if tensor})
        body = GraphProto(node=function.node)
        for node in body.node:
            node.name = f"{caller.name}/{node.op_type}"
        for node in nested(body.node):
            node.input[:] = [n if n in scope or n not in function.input else "" for n in node.input]
        wanted = zip(function.output, caller.outputs, strict=False)
        body.output.extend(onnx.ValueInfoProto(name=name) for name, tensor in wanted if tensor)
        with self._in_opset(caller):
            return self._graph(body, (), scope)

    def read_draft(self, draft: Node) -> Node:
        """A node that an expansion asks for, checked and named like one of the file's."""
        if (draft.domain, draft.op) == ("", "Constant"):
            raise TypeError("an expansion makes its constants with `constant`")
        if draft.domain:
            draft = replace(draft, opset=self._opsets.get(draft.domain, draft.opset))
        self._count(1)
        with self._in_opset(draft):
            node = self._node(node_proto(draft), ChainMap({}, {t.name: t for t in draft.reads}))
        assert node is not None
        return node

    @contextmanager
    def _in_opset(self, node: Node) -> Iterator[None]:
        outer, self._opsets = self._opsets, self._opsets | {node.domain: node.opset}
        try:
            yield
        finally:
            self._opsets = outer

    def _count(self, nodes: int) -> None:
        self._nodes_left -= nodes
        if self._nodes_left < 0:
            raise ModelError(f"The model has more than {MAX_NODES} nodes, the limit.")

    def _body(self, proto: GraphProto, outer: Scope) -> Subgraph:
        scope = outer.new_child(self._initializers(proto, {}))
        fed = [value for value in proto.input if value.name not in scope.maps[0]]
        inputs = [self._input(v, self.tensor_names.fresh(text(v.name)), scope) for v in fed]
        return self._graph(proto, inputs, scope)

    def _initializers(self, proto: GraphProto, names: Mapping[str, str]) -> dict[str, Tensor]:
        def rename(name: str) -> str:
            return names.get(name) or self.tensor_names.fresh(text(name))

        found = {t.name: weights.dense(rename(t.name), t, self._files) for t in proto.initializer}
        for tensor in proto.sparse_initializer:
            name = tensor.values.name
            found[name] = weights.sparse(rename(name), tensor, self._files)
        return found

    def _input(self, value: onnx.ValueInfoProto, name: str, scope: Scope) -> Tensor:
        self.declared[name] = value.type
        return _define(scope, value.name, Tensor(name, None, None))

    def _graph(self, proto: GraphProto, inputs: Sequence[Tensor], scope: Scope) -> Subgraph:
        self._count(len(proto.node))
        read = [self._node(node, scope) for node in _sorted(proto.node)]
        outputs = [_find(scope, value.name, "The graph's output") for value in proto.output]
        for value in (*proto.value_info, *proto.output):
            if value.name in scope.maps[0]:
                self.declared.setdefault(scope[value.name].name, value.type)
        return Subgraph(tuple(filter(None, read)), tuple(inputs), tuple(outputs))

    def _node(self, proto: NodeProto, scope: Scope) -> Node | None:
        """The node, or None if it is a constant. Either way its outputs join the scope."""
        op, domain = text(proto.op_type), domain_of(proto)
        name = self.node_names.fresh(text(proto.name) or f"{op}:{text([*proto.output, ''][0])}")
        reader = f"{op} node {name!r} reads a tensor that"
        inputs = tuple(_find(scope, n, reader) if n else None for n in _trimmed(proto.input))
        outputs = tuple(self._output(n) if n else None for n in _trimmed(proto.output))
        node = Node(name, op, inputs, outputs, opset=self._opset(op, domain), domain=domain)
        if definition := self._definition(node, proto):
            node = replace(node, definition=definition)
        attributes = self._checked_attributes(node, proto)
        if (op, domain) == ("Constant", ""):
            _define(scope, proto.output[0], self._constant(node, [*attributes.values()]))
            return None
        values = {key: self._attribute(value, scope) for key, value in attributes.items()}
        for key, tensor in zip(proto.output, outputs, strict=False):
            if tensor:
                _define(scope, key, tensor)
        node = replace(node, attributes=values)
        return with_bodies(node, _branches(node) if (op, domain) == ("If", "") else bodies(node))

    def _definition(self, node: Node, proto: NodeProto) -> Definition | None:
        """The model's own function comes first, then Moorage's formulas, then a plugin."""
        key = node.domain, node.op
        if function := self._functions.get((*key, proto.overload)):
            return Definition(function=bound(function, proto))
        offered = self._operators.get(key, ())
        if not offered or dialects.is_known(node) or (key in OPERATORS and schemas.of(node)):
            return None
        return next((d for d in offered if d.operator and covers(d.operator, node.opset)), None)

    def _output(self, name: str) -> Tensor:
        return Tensor(self.tensor_names.fresh(text(name)), None, None)

    def _opset(self, op: str, domain: str) -> int:
        if domain == PRIVATE_DOMAIN:
            raise ModelError(f"The operator domain {domain!r} is reserved. Choose another.")
        if domain not in self._opsets and domain and (domain, op) in self._operators:
            return 1  # Tools that add such a node often forget to import its domain.
        if domain not in self._opsets:
            raise ModelError(f"The model uses {op!r}, but imports no opset for domain {domain!r}.")
        opset = self._opsets[domain]
        if domain or opset >= OLDEST_OPSET:
            return opset
        oldest = schemas.find(op, OLDEST_OPSET)
        if oldest and oldest.since_version > opset:
            raise UnsupportedError(
                f"{op!r} has changed since opset {opset}, and the oldest supported is "
                f"{OLDEST_OPSET}. Upgrade the model with `onnx.version_converter`."
            )
        return OLDEST_OPSET

    def _checked_attributes(self, node: Node, proto: NodeProto) -> dict[str, AttributeProto]:
        # Names that start with two underscores are for tools' own notes.
        given = {text(a.name): a for a in proto.attribute if not text(a.name).startswith("__")}
        schema = schemas.of(node)
        if schema is None:
            if node.definition is None:
                schemas.check_not_premature(node)
            return given
        schemas.check_arity(node, schema)
        schemas.check_attributes(node, list(given.values()), schema)
        return dict(schemas.defaults(schema)) | given

    def _constant(self, node: Node, attributes: Sequence[AttributeProto]) -> Tensor:
        if len(attributes) != 1:
            raise ModelError(f"{node} must have exactly one value.")
        name, attribute = next(node.writes).name, attributes[0]
        if attribute.type == AttributeProto.TENSOR:
            return weights.dense(name, attribute.t, self._files)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return weights.sparse(name, attribute.sparse_tensor, self._files)
        dtype = _CONSTANT_DTYPES[attribute.name.removeprefix("value_").removesuffix("s")]
        return weights.of_array(name, np.array(self._attribute(attribute, ChainMap()), dtype))

    def _attribute(self, proto: AttributeProto, scope: Scope) -> Any:
        match proto.type:
            case _ if proto.ref_attr_name:
                raise ModelError(f"Attribute {proto.name!r} refers to a function, outside of one.")
            case AttributeProto.INT | AttributeProto.FLOAT:
                return proto.i if proto.type == AttributeProto.INT else proto.f
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return tuple(proto.ints if proto.type == AttributeProto.INTS else proto.floats)
            case AttributeProto.STRING:
                return text(proto.s)
            case AttributeProto.STRINGS:
                return tuple(map(text, proto.strings))
            case AttributeProto.TENSOR:
                return weights.dense(proto.name, proto.t, self._files).value()
            case AttributeProto.TENSORS:
                return tuple(weights.dense(t.name, t, self._files).value() for t in proto.tensors)
            case AttributeProto.GRAPH:
                return self._body(proto.g, scope)
            case AttributeProto.TYPE_PROTO:
                return proto.tp.SerializeToString()
        kind = AttributeProto.AttributeType.Name(proto.type)
        raise UnsupportedError(f"Attribute {proto.name!r} has the unsupported type {kind}.")


def _opsets(model: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in model.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"The model needs opset {opsets['']}, and the installed onnx ends at {newest}. "
            "Upgrade onnx, or export the model for an older opset."
        )
    if not all(0 < version < 2**31 for version in opsets.values()):
        raise ModelError(f"The model imports an opset that cannot exist: {opsets}.")
    return opsets


def _branches(node: Node) -> dict[str, Subgraph]:
    """The branches of an If, less the outputs that the node leaves out at the end."""
    count = len(node.outputs)
    for name, branch in bodies(node).items():
        if branch.inputs or len(branch.outputs) < count:
            raise ModelError(f"The {name} of {node} must have no inputs, and {count} outputs.")
    return {name: replace(b, outputs=b.outputs[:count]) for name, b in bodies(node).items()}


def _trimmed(names: Sequence[str]) -> list[str]:
    """Optional inputs and outputs at the end may be left out, or be named as empty."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _define(scope: Scope, name: str, tensor: Tensor) -> Tensor:
    if name in scope.maps[0]:
        raise ModelError(f"Tensor {name!r} is defined twice.")
    scope[name] = tensor
    return tensor


def _find(scope: Scope, name: str, who: str) -> Tensor:
    try:
        return scope[name]
    except KeyError:
        raise ModelError(f"{who} is not defined anywhere: {name!r}.") from None


def _sorted(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The nodes in an order that can run: the file's own, if it is one."""
    writers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    waits = [{writers[name] for name in _needs(node) if name in writers} for node in nodes]
    followers = defaultdict(list)
    for index, awaited in enumerate(waits):
        for writer in awaited:
            followers[writer].append(index)
    ready = [index for index, awaited in enumerate(waits) if not awaited]
    while ready:
        index = heapq.heappop(ready)
        yield nodes[index]
        for follower in followers[index]:
            waits[follower].remove(index)
            if not waits[follower]:
                heapq.heappush(ready, follower)
    if any(waits):
        raise ModelError(f"The graph has a cycle through {_on_cycle(nodes, waits)!r}.")


def _on_cycle(nodes: Sequence[NodeProto], waits: Sequence[set[int]]) -> str:
    """A tensor that depends on itself."""
    index = next(index for index, awaited in enumerate(waits) if awaited)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(waits[index])
    return str(next(filter(None, nodes[index].output)))


def _needs(node: NodeProto, depth: int = 0) -> set[str]:
    """The names that a node reads, itself or through its graphs."""
    names = set(node.input)
    for graph in (a.g for a in node.attribute if a.type == AttributeProto.GRAPH):
        if depth >= MAX_NESTING:
            raise too_deep()
        read = {value.name for value in graph.output}
        read.update(*(_needs(inner, depth + 1) for inner in graph.node))
        read -= {value.name for value in graph.input} | {t.name for t in graph.initializer}
        names |= read.difference(*(inner.output for inner in graph.node))
    return names
