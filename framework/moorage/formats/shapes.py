"""Asks onnx for a node's output types, and keeps only the answers that hold for every run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import onnx

from moorage.errors import ModelError
from moorage.formats import schemas
from moorage.formats.export import node_proto, type_proto
from moorage.formats.weights import dtype_of
from moorage.graph.edit import bodies
from moorage.graph.limits import check_shape
from moorage.graph.values import Dim, Node, Tensor

_SMALL = 256
"""Constants of up to this many elements are shown to onnx, since they may decide a shape."""

_POSITIVE = ("strides", "dilations", "kernel_shape", "group", "blocksize", "num_outputs")


def infer_unknown(node: Node) -> tuple[Tensor | None, ...]:
    """The outputs of a node without formulas: sized where that is certain, else as they were."""
    try:
        types = ask_onnx(node, {})
        return tuple(tensor and _refined(tensor, types.get(tensor.name)) for tensor in node.outputs)
    except ModelError:
        return node.outputs


def _refined(tensor: Tensor, found: onnx.TypeProto | None) -> Tensor:
    typed = described(tensor.name, found) if found else tensor
    return typed if typed.sized else tensor


def ask_onnx(node: Node, others: Mapping[str, onnx.TypeProto]) -> dict[str, onnx.TypeProto]:
    """The output types that onnx can tell, by name. `others` types the inputs that have no dtype.

    onnx's inference does not guard against every bad attribute, so those that it divides by are
    checked first.
    """
    schema = schemas.of(node)
    inputs = list(filter(None, node.inputs))
    types = {t.name: others.get(t.name) if t.dtype is None else type_proto(t) for t in inputs}
    known = {name: kind for name, kind in types.items() if kind and kind.WhichOneof("value")}
    if schema is None or bodies(node) or len(known) < len(types):
        return {}
    _check_positive(node)
    values = {t.name: onnx.numpy_helper.from_array(t.value()) for t in inputs if _is_small(t)}
    opsets = [onnx.helper.make_opsetid(node.domain, node.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, node_proto(node), known, values, opset_imports=opsets
        )
    except Exception as error:
        reason = str(error).rpartition("Error] ")[2]
        raise ModelError(f"{node} does not fit its inputs: {reason:.300}") from None
    for kind in found.values():
        _forget_doubtful(node, kind)
    return found


def _is_small(tensor: Tensor) -> bool:
    return tensor.constant and tensor.sized and math.prod(tensor.dims) <= _SMALL


def _check_positive(node: Node) -> None:
    for name in _POSITIVE:
        value = node.attributes.get(name, ())
        if any(number < 1 for number in (value if isinstance(value, tuple) else (value,))):
            raise ModelError(f"Attribute {name!r} of {node} must be positive, not {value}.")


def _forget_doubtful(node: Node, kind: onnx.TypeProto) -> None:
    """Drop the sizes on which onnx's inference and the operator's definition can disagree."""
    dims = kind.tensor_type.shape.dim
    same_padding = node.attributes.get("auto_pad", "").startswith("SAME")
    if node.attributes.get("ceil_mode") or (node.op == "ConvTranspose" and same_padding):
        for dim in dims[2:]:
            dim.Clear()
    elif node.op in ("Range", "STFT", "MaxUnpool"):
        for dim in dims:
            dim.Clear()


def described(name: str, kind: onnx.TypeProto) -> Tensor:
    """A tensor of this type. Some exporters write an unknown size as -1."""
    if not kind.HasField("tensor_type"):
        return Tensor(name, None, None)
    tensor = Tensor(name, dtype_of(kind.tensor_type.elem_type), None)
    if not kind.tensor_type.HasField("shape"):
        return tensor
    shape = tuple(map(_dim, kind.tensor_type.shape.dim))
    check_shape(f"Tensor {name!r}", shape)
    return replace(tensor, shape=shape)


def _dim(proto: onnx.TensorShapeProto.Dimension) -> Dim:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return (isinstance(proto.dim_param, str) and proto.dim_param) or None
