"""Operators that read or write at indices that come from data. Each index is checked."""

from __future__ import annotations

import math
from collections.abc import Callable

from moorage.errors import InputError
from moorage.graph.formula import INDEX, Function
from moorage.graph.operators.builder import Builder, Operand, Shape, replaced
from moorage.graph.operators.definition import BuiltIn, operator
from moorage.graph.operators.terms import BOOL, Index, Term, call, checked, size, where
from moorage.graph.values import Array

_REDUCTIONS: dict[str, tuple[Function, Function]] = {
    "add": ("add", "or"),
    "mul": ("mul", "and"),
    "max": ("max", "or"),
    "min": ("min", "and"),
}
"""For numbers, and for bools."""


def _require_targets(op: Builder, indices: Operand, dims: Shape) -> None:
    op.require(0 in indices.shape or 0 not in dims, "it has indices into an empty axis")


@operator("Gather", "T X")
def gather(op: Builder) -> None:
    x, indices = op.input(0), op.input(1)
    axis = op.axis(op.integer("axis", 0), x.rank)
    dim, end = x.shape[axis], axis + indices.rank
    _require_targets(op, indices, (dim,))

    def element(index: Index) -> Term:
        return x[*index[:axis], checked(indices[index[axis:end]], dim), *index[end:]]

    def take(array: Array, positions: Array) -> Array:
        try:
            return array.take(positions, axis)
        except IndexError:
            problem = f"An index is out of range for an axis of size {dim}."
            raise InputError(f"{op.node}: {problem}") from None

    op.output(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element)
    op.shortcut = take


def _along_axis(op: Builder) -> Callable[[Index], Index]:
    """From a point of the indices to the place in the data that it names."""
    x = op.input(0)
    indices, axis = op.input(1, x.rank), op.axis(op.integer("axis", 0), x.rank)
    fits = (own <= dim for own, dim in zip(replaced(indices.shape, axis, 0), x.shape, strict=True))
    op.require(all(fits), "its indices are larger than its data outside the axis")
    _require_targets(op, indices, x.shape)
    return lambda index: replaced(index, axis, checked(indices[index], x.shape[axis]))


def _by_rows(op: Builder, batch: int) -> tuple[Shape, Callable[[Index], Index]]:
    """The shape of the slices that rows of indices name, and the way from there into the data."""
    x, indices = op.input(0), op.input(1)
    op.require(0 <= batch < min(x.rank, indices.rank), "its inputs have too few dimensions")
    rows, end = indices.rank - 1, batch + indices.shape[-1]
    op.require(end <= x.rank, "its indices are longer than the data's rank")
    op.require(x.shape[:batch] == indices.shape[:batch], "its batch dimensions differ")
    dims = x.shape[batch:end]
    _require_targets(op, indices, dims)

    def place(index: Index) -> Index:
        named = (checked(indices[*index[:rows], part], dim) for part, dim in enumerate(dims))
        return (*index[:batch], *named, *index[rows:])

    return indices.shape[:-1] + x.shape[end:], place


@operator("GatherElements", "T X")
def gather_elements(op: Builder) -> None:
    x, place = op.input(0), _along_axis(op)
    op.output(x.dtype, op.input(1).shape, lambda index: x[place(index)])


@operator("GatherND", "T X")
def gather_nd(op: Builder) -> None:
    x, (shape, place) = op.input(0), _by_rows(op, op.integer("batch_dims", 0))
    op.output(x.dtype, shape, lambda index: x[place(index)])


def _scatter(op: Builder, shape: Shape, place: Callable[[Index], Index]) -> None:
    x, updates = op.input(0), op.shaped(2, shape)
    functions = _REDUCTIONS.get(op.text("reduction", "none"))
    result = op.output(x.dtype, x.shape, lambda index: x[index])

    def assign(index: Index) -> tuple[Index, Term]:
        target, value = place(index), updates[index]
        if functions:
            value = call(functions[x.dtype == BOOL], result[target], value)
        return target, value

    # Where updates replace, ONNX forbids repeated indices, and so leaves the order open.
    op.write(result, shape, assign, serial=functions is not None)


def _scatter_elements(op: Builder) -> None:
    _scatter(op, op.input(1).shape, _along_axis(op))


def _scatter_nd(op: Builder) -> None:
    _scatter(op, *_by_rows(op, 0))


@operator("TensorScatter", "T T X?", choices={"mode": ("linear", "circular")})
def tensor_scatter(op: Builder) -> None:
    x = op.input(0)
    update, axis = op.input(1, x.rank), op.axis(op.integer("axis", -2), x.rank)
    length, starts = x.shape[axis], op.optional(2) and op.shaped(2, x.shape[:1])
    fits = replaced(update.shape, axis, length) == x.shape and update.shape[axis] <= length
    op.require(axis and fits, "its update does not fit its cache")

    def assign(index: Index) -> tuple[Index, Term]:
        position = index[axis] + (starts[index[0]].to(INDEX) if starts else 0)
        if op.text("mode", "linear") == "circular":
            position = (position % size(length) + size(length)) % size(length)
        return replaced(index, axis, checked(position, length, wrap=False)), update[index]

    op.write(op.output(x.dtype, x.shape, x.__getitem__), update.shape, assign)


@operator("OneHot", "N N2! T")
def one_hot(op: Builder) -> None:
    indices, depth, values = op.input(0), op.static_scalar(1), op.shaped(2, (2,))
    if isinstance(depth, float):
        op.require(math.isfinite(depth), "its depth is not finite")
        depth = int(depth)
    axis = op.axis(op.integer("axis", -1), indices.rank + 1)

    def element(index: Index) -> Term:
        hot = indices[index[:axis] + index[axis + 1 :]].to(INDEX)
        hot = where(hot < 0, hot + size(depth), hot)
        return where(hot.eq(index[axis]), values[1], values[0])

    op.output(values.dtype, (*indices.shape[:axis], depth, *indices.shape[axis:]), element)


@operator("ReverseSequence", "T X")
def reverse_sequence(op: Builder) -> None:
    x = op.input(0)
    batch, time = op.axes((op.integer("batch_axis", 1), op.integer("time_axis", 0)), x.rank)
    lengths = op.shaped(1, (x.shape[batch],))

    def element(index: Index) -> Term:
        length, step = checked(lengths[index[batch]], x.shape[time] + 1, wrap=False), index[time]
        return x[replaced(index, time, where(step < length, length - 1 - step, step))]

    op.output(x.dtype, x.shape, element)


TABLE = tuple(
    BuiltIn(name, "T X T", define, choices={"reduction": ("none", *_REDUCTIONS)})
    for name, define in {
        "Scatter": _scatter_elements,
        "ScatterElements": _scatter_elements,
        "ScatterND": _scatter_nd,
    }.items()
)
