"""The gradients of operators that pick or blend their input's elements: Gather, Slice, Resize."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from moorage.errors import UnsupportedError
from moorage.graph import meaning
from moorage.graph.operators.builder import Builder, replaced
from moorage.graph.values import Array, Node, Tensor
from moorage.training._tape import Tape

_LONGEST_AXIS = 4096
"""A Resize has a dense matrix for each axis."""


def gather(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    """Each row gets the sum of the gradients of the places that picked it."""
    table, indices = node.reads
    shape, axis = table.dims, node.attributes.get("axis", 0) % len(table.dims)
    outer, count, inner = map(math.prod, (shape[:axis], indices.dims, shape[axis + 1 :]))
    contributions = tape.transpose(tape.reshape(gradient, (outer, count, inner)), (1, 0, 2))
    rows, zeros = tape.reshape(indices, (count, 1)), tape.zeros((shape[axis], outer, inner))
    sums = tape("ScatterND", zeros, tape("Cast", rows, to=7), contributions, reduction="add")
    return tape.reshape(tape.transpose(sums, (1, 0, 2)), shape)


def slice_(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    """The gradient goes back where the slice came from, with zeros around and between."""
    op, shape = Builder(node), next(node.reads).dims
    starts = op.static(1, "starts") or ()
    axes = op.axes(op.static(3, "axes") or range(len(starts)), len(shape))
    for axis, start, step in zip(axes, starts, op.static(4) or (1,) * len(starts), strict=True):
        length, count = shape[axis], gradient.dims[axis]
        first = min(max(start + length * (start < 0), 0), length - 1)
        if step < 0:
            first += (count - 1) * step
            gradient = tape.slice(gradient, {axis: range(count - 1, -1, -1)})
        if count > 1 and abs(step) > 1:
            spaced = tape(
                "Pad", tape("Unsqueeze", gradient, [axis + 1]), [0, abs(step) - 1], 0.0, [axis + 1]
            )
            gradient = tape.reshape(spaced, replaced(gradient.dims, axis, count * abs(step)))
        gradient = tape("Pad", gradient, [first, length - first - gradient.dims[axis]], 0.0, [axis])
    return gradient


def resize(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    """Along each axis a Resize is a matrix, so its gradient is a product with the transpose."""
    op, shape = Builder(node), next(node.reads).dims
    axes = op.axes(op.ints("axes", range(len(shape))), len(shape))
    for place, axis in enumerate(axes):
        if _is_kept(node, place, len(axes), shape[axis], gradient.dims[axis]):
            continue
        if shape[axis] > _LONGEST_AXIS:
            raise UnsupportedError(
                f"Cannot train through {node}: it resizes an axis of over {_LONGEST_AXIS} elements."
            )
        order = [*(other for other in range(len(shape)) if other != axis), axis]
        matrix = np.ascontiguousarray(_matrix(node, place, len(axes), shape[axis]).T)
        contributions = tape("MatMul", tape.transpose(gradient, order), matrix)
        gradient = tape.transpose(contributions, np.argsort(order).tolist())
    return gradient


def _is_kept(node: Node, place: int, count: int, before: int, after: int) -> bool:
    """Whether the node leaves one axis as it is. A ramp along it shows that."""
    ramp = np.arange(1, before + 1, dtype=np.float32)[None]
    return before == after and np.array_equal(_along(node, place, count, ramp), ramp)


def _matrix(node: Node, place: int, count: int, length: int) -> Array:
    """[input, output]: what the node makes of each element of one axis alone."""
    return _along(node, place, count, np.eye(length, dtype=np.float32))


def _along(node: Node, place: int, count: int, rows: Array) -> Array:
    """Rows, resized as the node resizes number `place` of the `count` axes that it names."""
    settings = [t and Tensor.of(t.name, t.value().ravel()[place::count]) for t in node.inputs[1:]]
    inputs = (Tensor.of(next(node.reads).name, rows), *settings)
    attributes = {**node.attributes, "axes": (1,), "extrapolation_value": 0.0}
    if "scales" in attributes:
        attributes["scales"] = attributes["scales"][place::count]
    probe = replace(node, inputs=inputs, attributes=attributes)
    return np.asarray(meaning.evaluate(probe, [t.value() if t else None for t in inputs])[0])
