"""Operators whose result is their input's bytes under another shape."""

from __future__ import annotations

import math

from moorage.graph.operators.builder import Builder, Operand, Shape, replaced
from moorage.graph.operators.definition import operator
from moorage.graph.operators.terms import BOOL, Index, Term, const, ravel, unravel
from moorage.graph.values import Node
from moorage.symbolic import known, same


def reshaped(x: Operand, index: Index, shape: Shape) -> Term:
    """The element at `index` of `x` reshaped to `shape`."""
    if not same(*([dim for dim in each if not known(dim == 1)] for each in (x.shape, shape))):
        return x[unravel(ravel(index, shape), x.shape)]
    moving = (part for part, dim in zip(index, shape, strict=True) if not known(dim == 1))
    return x[[const(0) if known(dim == 1) else next(moving) for dim in x.shape]]


def _view(op: Builder, x: Operand, shape: Shape) -> None:
    op.output(x.dtype, shape, lambda index: reshaped(x, index, shape))
    op.shortcut = lambda array, *_: array.reshape(shape)


@operator("Identity", "T", view=True)
def identity(op: Builder) -> None:
    x = op.input(0)
    _view(op, x, x.shape)


def _may_train(node: Node) -> str | None:
    ratio, training = node.input(1), node.input(2)
    for switch in (training, ratio):
        if training is None or (switch and switch.constant and not switch.value().any()):
            return None
    return "Dropout is not defined in training mode"


@operator("Dropout", "F F2? B?", outputs=2, view=True, refusal=_may_train)
def dropout(op: Builder) -> None:
    x = op.input(0)
    _view(op, x, x.shape)
    op.output(BOOL if op.node.opset >= 10 else x.dtype, x.shape, lambda index: 1, position=1)


@operator("Reshape", "T X!", view=True)
def reshape(op: Builder) -> None:
    x, shape = op.input(0), op.static(1) or ()
    if 0 in shape and not op.integer("allowzero", 0):
        op.require(0 not in shape[x.rank :], "a 0 in the new shape has no dimension to copy")
        shape = tuple(dim or x.shape[axis] for axis, dim in enumerate(shape))
    count, wanted = math.prod(x.shape), shape
    if shape.count(-1) == 1 and (others := -math.prod(shape)) > 0:
        shape = replaced(shape, shape.index(-1), count // others)
    if math.prod(shape) != count:
        op.refuse(f"{count} elements do not fit the shape {list(wanted)}")
    _view(op, x, shape)


@operator("Flatten", "T", view=True)
def flatten(op: Builder) -> None:
    x, axis = op.input(0), op.integer("axis", 1)
    op.require(-x.rank <= axis <= x.rank, "its axis is out of range")
    _view(op, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", "T X!?", view=True)
def squeeze(op: Builder) -> None:
    x, named = op.input(0), op.static(1, "axes")
    named = named or tuple(axis for axis, dim in enumerate(x.shape) if dim == 1)
    axes = {op.axis(axis, x.rank) for axis in named}
    op.require(
        all(x.shape[axis] == 1 for axis in axes), "only dimensions of size 1 can be squeezed"
    )
    _view(op, x, tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


@operator("Unsqueeze", "T X!?", view=True)
def unsqueeze(op: Builder) -> None:
    x, named = op.input(0), op.static(1, "axes")
    if named is None:
        op.refuse("it names no axes")
    shape = list(x.shape)
    for axis in sorted(op.axes(named, x.rank + len(named))):
        shape.insert(axis, 1)
    _view(op, x, tuple(shape))
