"""The private operators of a decoder. Moorage makes them of others; no file has them."""

from __future__ import annotations

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder
from moorage.graph.operators.definition import operator
from moorage.graph.operators.terms import Index, Term, checked, size, where
from moorage.graph.values import PRIVATE_DOMAIN


@operator("Append", "T T X X!", domain=PRIVATE_DOMAIN)
def append(op: Builder) -> None:
    """Pad and TensorScatter in one, for a cache whose tokens lie along its first axis.

    Each sequence of the batch, on axis 1, goes on from its own start.

    The pads are those of the model's layout, in which the tokens lie along `axis`. With
    `without_past`, the formulas leave the result's first rows for another step to fill.
    """
    past = op.input(0)
    new, starts = op.input(1, past.rank), op.shaped(2, past.shape[1:2])
    old, count = past.shape[0], new.shape[0]
    op.require(new.shape[1:] == past.shape[1:], "its new tokens do not fit its cache")
    wanted = [0] * (2 * past.rank)
    wanted[past.rank + op.integer("axis")] = count
    op.require(
        op.static(3) == tuple(wanted),
        "the total length, which is usually that of the attention mask, must be the state's "
        "length plus the number of new tokens",
    )
    result = op.output(past.dtype, (old + count, *past.shape[1:]))

    def scattered(index: Index) -> tuple[Index, Term]:
        place = checked(index[0] + starts[index[1]].to(INDEX), old + count, wrap=False)
        return (place, *index[1:]), new[index]

    if not op.integer("without_past", 0):
        op.write(result, past.shape, lambda index: (index, past[index]))
    op.write(result, new.shape, lambda index: ((index[0] + size(old), *index[1:]), 0))
    op.write(result, new.shape, scattered)


@operator("Rotate", "F F F", domain=PRIVATE_DOMAIN)
def rotate(op: Builder) -> None:
    """A rotary embedding: `x * cos + concat(-high, low) * sin`, of the halves of the last axis.

    If `halved`, the cosines and sines are half as wide, and serve both halves.
    """
    x, cos, sin = op.inputs()
    half, halved = x.shape[-1] // 2, op.integer("halved")
    angles = op.broadcast((*x.shape[:-1], half if halved else 2 * half), cos.shape, sin.shape)
    shape = (*angles[:-1], 2 * half)

    def assign(point: Index) -> tuple[Index, Term]:
        *row, side, column = point
        index = (*row, side * size(half) + column)
        partner = x.broadcast((*row, (1 - side) * size(half) + column), shape)
        angle = [
            table.broadcast((*row, column) if halved else index, angles) for table in (cos, sin)
        ]
        return index, x.broadcast(index, shape) * angle[0] + where(
            side.eq(0), -partner, partner
        ) * angle[1]

    op.write(op.output(x.dtype, shape), (*shape[:-1], 2, half), assign)
