"""What a model's file says of itself, in onnxruntime's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from moorage.errors import ModelError
from moorage.formats.parse import parse
from moorage.formats.sources import Bytes, File
from moorage.graph.values import Dim, Tensor
from moorage.ort import _errors
from moorage.ort._options import SessionOptions
from moorage.ort._values import type_name

_NO_VERSION = 2**63 - 1
_FIRST_WITH_OVERRIDES = 4
"""Before this version of the format, every initializer had to be listed as an input."""


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. In `shape`, an open size is the file's name for it, or None."""

    name: str
    type: str
    shape: list[Dim]


@dataclass(frozen=True)
class ModelMetadata:
    """What `InferenceSession.get_modelmeta` returns."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Header:
    """A model's metadata, inputs and outputs as its file states them, with sizes overridden."""

    def __init__(self, model: str | bytes, options: SessionOptions) -> None:
        proto = _parsed(model)
        graph, self._options = proto.graph, options
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = [self._argument(each) for each in graph.input if each.name not in stored]
        self.outputs = [self._argument(each) for each in graph.output]
        self.overridable = [
            self._argument(each)
            for each in graph.input
            if each.name in stored and proto.ir_version >= _FIRST_WITH_OVERRIDES
        ]
        self.fixed = {
            each.name: [size if type(size) is int else None for size in self._shape(each)]
            for each in graph.input
            if each.name not in stored and any(map(self._is_overridden, _dims(each)))
        }
        """The `shapes` for the load."""
        self.metadata = ModelMetadata(
            proto.producer_name,
            graph.name,
            proto.domain,
            proto.doc_string,
            graph.doc_string,
            proto.model_version if proto.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def inferred_outputs(self, inferred: Mapping[str, Tensor]) -> list[NodeArg]:
        """The outputs, with what the load found out where the file leaves something open."""
        return [_merged(stated, inferred[stated.name]) for stated in self.outputs]

    def _argument(self, value: onnx.ValueInfoProto) -> NodeArg:
        return NodeArg(value.name, _spelled(value.type), self._shape(value))

    def _shape(self, value: onnx.ValueInfoProto) -> list[Dim]:
        return [
            self._override(dim) if self._is_overridden(dim) else _size(dim) for dim in _dims(value)
        ]

    def _is_overridden(self, dim: Any) -> bool:
        return type(_size(dim)) is not int and self._override(dim) is not None

    def _override(self, dim: Any) -> int | None:
        by_denotation = self._options._sizes_by_denotation.get(dim.denotation.lower())
        return self._options._sizes_by_name.get(dim.dim_param, by_denotation)


def _parsed(model: str | bytes) -> onnx.ModelProto:
    try:
        if isinstance(model, bytes):
            return parse(Bytes(model))
        return parse(File(Path(model)), Path(model).name)
    except ModelError as error:
        raise _errors.InvalidProtobuf(str(error)) from None


def _dims(value: onnx.ValueInfoProto) -> Any:
    return value.type.tensor_type.shape.dim


def _size(dim: Any) -> Dim:
    fixed = dim.HasField("dim_value") and dim.dim_value >= 0
    size: Dim = dim.dim_value if fixed else dim.dim_param or None
    return size


def _spelled(kind: onnx.TypeProto) -> str:
    """Such as "tensor(float)" or "seq(map(int64,tensor(float)))". Empty if the file has none."""
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.elem_type in onnx.TensorProto.DataType.values()[1:]:
            return f"tensor({type_name(kind.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "map_type" if kind.map_type.key_type in onnx.TensorProto.DataType.values():
            return f"map({type_name(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return ""


def _merged(stated: NodeArg, found: Tensor) -> NodeArg:
    assert found.dtype is not None
    kind = stated.type or f"tensor({type_name(onnx.helper.np_dtype_to_tensor_dtype(found.dtype))})"
    shape, inferred = stated.shape, list(found.shape or ())
    if not shape and kind.startswith("tensor"):
        shape = inferred
    elif len(shape) == len(inferred):
        pairs = zip(shape, inferred, strict=True)
        shape = [new if type(new) is int and type(old) is not int else old for old, new in pairs]
    return NodeArg(stated.name, kind, shape)
