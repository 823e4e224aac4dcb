"""Operators that are defined by other operators: a model's own functions, and the standard's."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx

from moorage.errors import ModelError
from moorage.formats import schemas
from moorage.formats.export import node_proto, type_proto
from moorage.graph.edit import bodies
from moorage.graph.limits import MAX_NESTING, MAX_NODES, MAX_STRUCTURE_BYTES, too_deep
from moorage.graph.values import Node


def check_calls(model: onnx.ModelProto) -> None:
    """Refuse functions that call themselves, or that would make the model too large."""
    _Expansion(model).measure(model.graph.node, ())


def bound(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.FunctionProto:
    """A copy of the function, with the call's attributes in it."""
    function = copy.deepcopy(function)
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    for inner in nested(function.node):
        _bind_attributes(inner, given)
    return function


def definition(node: Node) -> onnx.FunctionProto | None:
    """The body that the standard gives to a node's operator, with the node's attributes in it."""
    schema: Any = schemas.of(node)
    if schema is None or bodies(node) or any(tensor.dtype is None for tensor in node.reads):
        return None
    fixed = [v for v in schema.function_opset_versions if v <= node.opset]
    tailored = [v for v in schema.context_dependent_function_opset_versions if v <= node.opset]
    if not fixed and not tailored:
        return None
    call = node_proto(node)
    types = [type_proto(tensor).SerializeToString() if tensor else b"" for tensor in node.inputs]
    try:
        if fixed:
            body = schema.get_function_with_opset_version(max(fixed))
        else:
            tailor = schema.get_context_dependent_function_with_opset_version
            body = tailor(max(tailored), call.SerializeToString(), types)
    except Exception:
        return None  # onnx has no body for these attributes or types.
    function = bound(onnx.FunctionProto.FromString(body), call)
    return function if function.node else None


def _bind_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
        name = attribute.name
        if attribute.ref_attr_name in given:
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            node.attribute.remove(attribute)


class _Expansion:
    """Works out how many nodes and bytes calls expand to, without expanding them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(_domain(f), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(self, nodes: Iterable[onnx.NodeProto], callers: tuple[str, ...]) -> tuple[int, int]:
        count = size = 0
        for node in nested(nodes):
            called_count, called_size = self._called(node, callers)
            count += 1 + called_count
            size += called_size + (node.ByteSize() if callers else 0)
            if count > MAX_NODES or size > MAX_STRUCTURE_BYTES:
                raise ModelError(
                    f"The model's functions expand past the limit of {MAX_NODES} nodes or 2 GiB."
                )
        return count, size

    def _called(self, node: onnx.NodeProto, callers: tuple[str, ...]) -> tuple[int, int]:
        key = (_domain(node), node.op_type, node.overload)
        if key not in self._functions:
            return 0, 0
        given = (*node.attribute, *self._functions[key].attribute_proto)
        if any(a.HasField("g") or a.graphs for a in given):
            raise ModelError(
                f"Function {node.op_type!r} is passed a graph, which is not supported."
            )
        if len(callers) >= MAX_NESTING:
            raise ModelError(
                f"Function {node.op_type!r} calls itself, or calls nest over {MAX_NESTING} deep."
            )
        if key not in self._sizes:
            self._sizes[key] = self.measure(self._functions[key].node, (*callers, node.op_type))
        return self._sizes[key]


def _domain(proto: onnx.FunctionProto | onnx.NodeProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def nested(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        if depth > MAX_NESTING:
            raise too_deep()
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from nested(graph.node, depth + 1)
