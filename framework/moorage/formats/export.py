"""Writes Moorage's values as ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from moorage.errors import UnsupportedError
from moorage.formats import schemas
from moorage.graph.edit import bodies, walk
from moorage.graph.limits import MAX_STRUCTURE_BYTES
from moorage.graph.values import Node, Subgraph, Tensor

_OLDEST_IR = 7
_DEFAULT_OPSET = 17


def to_onnx(subgraph: Subgraph) -> onnx.ModelProto:
    """A model with its weights inside, and the oldest IR version that its opsets allow."""
    if sum(tensor.nbytes for tensor in subgraph.constants if tensor.sized) > MAX_STRUCTURE_BYTES:
        raise UnsupportedError("The weights exceed 2 GiB, which is all that one ONNX file holds.")
    nodes = sorted(walk(subgraph), key=lambda node: node.opset)
    opsets = {node.domain: node.opset for node in nodes} or {"": _DEFAULT_OPSET}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model = onnx.ModelProto(
        ir_version=max(_OLDEST_IR, helper.find_min_ir_version_for(imports, ignore_unknown=True)),
        opset_import=imports,
        producer_name="moorage",
        graph=graph_proto(subgraph, "main", opsets.get("")),
    )
    for tensor in subgraph.constants:
        model.graph.initializer.append(numpy_helper.from_array(tensor.value(), tensor.name))
    return model


def graph_proto(graph: Subgraph, name: str, opset: int | None) -> onnx.GraphProto:
    """The graph without its constants, which all belong to the outermost one."""
    return onnx.GraphProto(
        name=name,
        node=[proto for node in graph.nodes for proto in _in_opset(node, opset)],
        input=[_value_info(tensor) for tensor in graph.inputs],
        output=[_value_info(tensor) for tensor in graph.outputs],
    )


def _in_opset(node: Node, opset: int | None) -> list[onnx.NodeProto]:
    """A file has one opset, and a plugin's expansion may be in a newer one than its neighbours."""
    own, newer = schemas.of(node), schemas.find(node.op, opset or node.opset, node.domain)
    changed = own and newer and own.since_version != newer.since_version
    if opset is None or node.domain or not changed or bodies(node):
        return [node_proto(node, opset)]
    fed = {tensor.name: Tensor(tensor.name, tensor.dtype, tensor.shape) for tensor in node.reads}
    alone = Subgraph((node.with_tensors(fed),), tuple(fed.values()), tuple(node.writes))
    try:
        graph = onnx.version_converter.convert_version(to_onnx(alone), opset).graph
    except Exception as error:
        raise UnsupportedError(
            f"{node} cannot be written in opset {opset}: {error!s:.200}"
        ) from None
    stored = (helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer)
    protos, shared = [*stored, *graph.node], {"", *fed, *(tensor.name for tensor in node.writes)}
    for number, proto in enumerate(protos):
        proto.name = f"{node.name}/{number}"
        for names in (proto.input, proto.output):
            names[:] = [name if name in shared else f"{node.name}/{name}" for name in names]
    return protos


def node_proto(node: Node, opset: int | None = None) -> onnx.NodeProto:
    schema = schemas.of(node)
    formals = schema.attributes if schema else {}
    kinds = {name: schemas.attribute_type(formal) for name, formal in formals.items()}
    return onnx.NodeProto(
        name=node.name,
        op_type=node.op,
        domain=node.domain,
        input=[tensor.name if tensor else "" for tensor in node.inputs],
        output=[tensor.name if tensor else "" for tensor in node.outputs],
        attribute=[
            _attribute(k, value, kinds.get(k), opset) for k, value in node.attributes.items()
        ],
    )


def type_proto(tensor: Tensor) -> onnx.TypeProto:
    """Empty for what is not an array of numbers, since a `Tensor` does not say what that is."""
    if tensor.dtype is None:
        return onnx.TypeProto()
    element_type = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_type_proto(element_type, tensor.shape)


def _value_info(tensor: Tensor) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=tensor.name)
    return onnx.ValueInfoProto(name=tensor.name, type=type_proto(tensor))


def _attribute(name: str, value: Any, kind: Any, opset: int | None) -> AttributeProto:
    if isinstance(value, Subgraph):
        value = graph_proto(value, name, opset)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif isinstance(value, bytes):
        value = onnx.TypeProto.FromString(value)
    elif isinstance(value, tuple):
        value = [numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for v in value]
        kind = kind or (None if value else AttributeProto.INTS)
    elif kind == AttributeProto.FLOAT:
        value = float(value)
    return helper.make_attribute(name, value, attr_type=kind)
