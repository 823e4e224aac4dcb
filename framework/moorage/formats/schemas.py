"""Holds a node to its operator's schema: arity, attributes and element types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
import onnx
from onnx.defs import OpSchema

from moorage.errors import ModelError, UnsupportedError
from moorage.formats import dialects
from moorage.graph.values import Node, Tensor

_OPTIONAL = OpSchema.FormalParameterOption.Optional
_VARIADIC = OpSchema.FormalParameterOption.Variadic


@lru_cache(maxsize=4096)
def find(op: str, opset: int, domain: str = "") -> OpSchema | None:
    """The schema of a standard operator, or None for any other."""
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def of(node: Node) -> OpSchema | None:
    return find(node.op, node.opset, node.domain)


def check_not_premature(node: Node) -> None:
    """Refuse a node without a schema if a later opset has one, since its meaning may differ."""
    if not node.domain and onnx.defs.has(node.op) and not dialects.is_known(node):
        raise UnsupportedError(
            f"{node} is not in opset {node.opset}. Export the model for a newer opset."
        )


def check_arity(node: Node, schema: OpSchema) -> None:
    # The reader trims a Loop's first two inputs, if both are left out.
    left_out = (None,) * (2 - len(node.inputs)) if node.op == "Loop" else ()
    _check_count(
        node, "input", node.inputs + left_out, schema.inputs, schema.min_input, schema.max_input
    )
    _check_count(node, "output", node.outputs, schema.outputs, schema.min_output, schema.max_output)


def _check_count(
    node: Node,
    kind: str,
    tensors: Sequence[Tensor | None],
    formals: Sequence[OpSchema.FormalParameter],
    least: int,
    most: int,
) -> None:
    if not least <= len(tensors) <= most:
        bound = f"at least {least}" if len(tensors) < least else f"at most {most}"
        raise ModelError(f"{node} has {len(tensors)} {kind}s; in opset {node.opset}, {bound}.")
    for tensor, formal in _paired(tensors, formals):
        may_skip = formal.option == _OPTIONAL or (kind == "output" and not formal.is_homogeneous)
        if tensor is None and not may_skip:
            raise ModelError(f"{node} lacks its {kind} {formal.name!r}.")


def _paired(
    tensors: Sequence[Tensor | None], formals: Sequence[OpSchema.FormalParameter]
) -> Iterator[tuple[Tensor | None, OpSchema.FormalParameter]]:
    for position, tensor in enumerate(tensors):
        yield tensor, formals[min(position, len(formals) - 1)]


def check_attributes(node: Node, given: Sequence[onnx.AttributeProto], schema: OpSchema) -> None:
    formals = schema.attributes
    for attribute in given:
        formal = formals.get(attribute.name)
        if formal is None:
            raise ModelError(
                f"{node} has the attribute {attribute.name!r}, "
                f"which {node.op} does not take in opset {node.opset}."
            )
        if attribute.type != attribute_type(formal):
            spell = onnx.AttributeProto.AttributeType.Name
            found, wanted = spell(attribute.type), spell(attribute_type(formal))
            raise ModelError(f"Attribute {attribute.name!r} of {node} is {found}, not {wanted}.")
    names = {attribute.name for attribute in given}
    for name, formal in formals.items():
        if formal.required and name not in names:
            raise ModelError(f"{node} lacks its attribute {name!r}.")


def attribute_type(formal: OpSchema.Attribute) -> int:
    return int(cast("int", formal.type))  # onnx's stubs omit that its enums convert.


def defaults(schema: OpSchema) -> Iterator[tuple[str, onnx.AttributeProto]]:
    for name, formal in schema.attributes.items():
        if (value := formal.default_value).type:
            yield name, value


def check_dtypes(node: Node, schema: OpSchema) -> dict[str, np.dtype[Any]]:
    """Refuse inputs of the wrong element type, and return what each type variable stands for."""
    bound: dict[str, np.dtype[Any]] = {}
    for tensor, formal in _paired(node.inputs, schema.inputs):
        if tensor is None or tensor.dtype is None:
            continue
        if _spelling(tensor.dtype) not in formal.types:
            raise ModelError(
                f"{node} cannot take {tensor.dtype} as its input {formal.name!r} "
                f"in opset {node.opset}."
            )
        if formal.option == _VARIADIC and not formal.is_homogeneous:
            continue
        if (first := bound.setdefault(formal.type_str, tensor.dtype)) != tensor.dtype:
            raise ModelError(f"{node} mixes {first} and {tensor.dtype}. Cast one of its inputs.")
    return bound


def output_dtypes(node: Node, schema: OpSchema) -> list[np.dtype[Any] | None]:
    """The element types that follow from the inputs' by the schema alone."""
    bound = check_dtypes(node, schema)
    return [bound.get(formal.type_str) for _, formal in _paired(node.outputs, schema.outputs)]


@cache
def _spelling(dtype: np.dtype[Any]) -> str:
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))
    return f"tensor({name.lower()})"
