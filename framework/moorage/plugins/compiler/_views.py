"""The nodes that need no step, as their results are their input under other strides."""

from __future__ import annotations

from typing import cast

from moorage.graph.formula import Formula, Load
from moorage.graph.meaning import is_view, lower
from moorage.graph.values import Node
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._data_flow import scalar
from moorage.plugins.compiler._offsets import Offset
from moorage.plugins.compiler._strides import Shape, StridedView


def viewed(node: Node, builder: ProgramBuilder) -> dict[str, StridedView] | None:
    """The place of each result; None if the node is of another kind."""
    op = "Reshape" if is_view(node) else "" if node.domain else node.op
    if op not in ("Expand", "Gather", "Reshape", "Slice", "Split", "Transpose"):
        return None
    source, result = builder.place(next(node.reads)), next(node.writes)
    if op == "Transpose":
        axes = node.attributes.get("perm") or range(len(source.shape))[::-1]
        return {result.name: source.permuted(axes)}
    if op in ("Reshape", "Gather"):
        part = source if op == "Reshape" else _picked(node, source)
        return part and {result.name: _reshaped(part, builder.shape(result), builder)}
    formulas = lower(node.with_tensors(builder.tensors)).formulas
    views = {formula.tensor: _strided(formula, source) for formula in formulas}
    return {tensor.name: views.get(tensor.name) or builder.own(tensor) for tensor in node.writes}


def _reshaped(source: StridedView, shape: Shape, builder: ProgramBuilder) -> StridedView:
    return cast("StridedView", source.reshaped(shape) or builder.arranged(source).reshaped(shape))


def _picked(gather: Node, source: StridedView) -> StridedView | None:
    """The slice that one constant index picks, if it is in range."""
    index, axis = scalar(gather.input(1)), gather.attributes.get("axis", 0) % len(source.shape)
    length = source.shape[axis]
    if index is None or not -length <= int(index) < length:
        return None
    return source.sliced(axis, int(index) + (length if index < 0 else 0), 1)


def _strided(formula: Formula, source: StridedView) -> StridedView:
    """The place of a formula's result, where that is one load at an affine index."""
    offset = Offset.of(source, cast("Load", formula.value).index)
    shape = tuple(axis.extent for axis in formula.axes)
    strides = tuple(offset.strides.get(axis.number, 0) for axis in formula.axes)
    return StridedView(source.buffer, source.dtype, shape, strides, offset.base)
