"""The nodes that need no step, as their results are their input under other strides."""

from __future__ import annotations

from typing import cast

from moorage.graph.formula import Formula, Load
from moorage.graph.meaning import is_view, lower
from moorage.graph.values import Node
from moorage.plugins.compiler._flow import scalar
from moorage.plugins.compiler._offsets import Offset
from moorage.plugins.compiler._places import Place, Shape
from moorage.plugins.compiler._workspace import Workspace


def viewed(node: Node, workspace: Workspace) -> dict[str, Place] | None:
    """The place of each result; None if the node is of another kind."""
    op = "Reshape" if is_view(node) else "" if node.domain else node.op
    if op not in ("Expand", "Gather", "Reshape", "Slice", "Split", "Transpose"):
        return None
    source, result = workspace.place(next(node.reads)), next(node.writes)
    if op == "Transpose":
        axes = node.attributes.get("perm") or range(len(source.shape))[::-1]
        return {result.name: source.permuted(axes)}
    if op in ("Reshape", "Gather"):
        part = source if op == "Reshape" else _picked(node, source)
        return part and {result.name: _reshaped(part, workspace.shape(result), workspace)}
    formulas = lower(node.with_tensors(workspace.tensors)).formulas
    views = {formula.tensor: _strided(formula, source) for formula in formulas}
    return {tensor.name: views.get(tensor.name) or workspace.own(tensor) for tensor in node.writes}


def _reshaped(source: Place, shape: Shape, workspace: Workspace) -> Place:
    return cast("Place", source.reshaped(shape) or workspace.arranged(source).reshaped(shape))


def _picked(gather: Node, source: Place) -> Place | None:
    """The slice that one constant index picks, if it is in range."""
    index, axis = scalar(gather.input(1)), gather.attributes.get("axis", 0) % len(source.shape)
    length = source.shape[axis]
    if index is None or not -length <= index < length:
        return None
    return source.sliced(axis, int(index) % length, 1)


def _strided(formula: Formula, source: Place) -> Place:
    """The place of a formula's result, where that is one load at an affine index."""
    offset = Offset.of(source, cast("Load", formula.value).index)
    shape = tuple(axis.extent for axis in formula.axes)
    strides = tuple(offset.strides.get(axis.number, 0) for axis in formula.axes)
    return Place(source.buffer, source.dtype, shape, strides, offset.base)
