"""The parts of operators whose results have sizes that depend on the data.

Such an operator first *counts*. The run reads the count back, and then the rest has known sizes.
These are in no file: `compilation.lowering` writes them.
"""

from __future__ import annotations

import math

from moorage import symbolic
from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand, Reader
from moorage.graph.operators.definition import operator
from moorage.graph.operators.terms import (
    BOOL,
    INT32,
    Index,
    Term,
    clamp,
    nearest,
    size,
    unravel,
    where,
)
from moorage.graph.values import LOWERED_DOMAIN, Node

MAX_CANDIDATES = 2**31 - 1
_BLOCK, _LEVELS = 16, 3


def _needs_kernel(node: Node) -> str:
    return f"this form of {node.op} has no formulas, and the backend has no kernel for it"


@operator("Count", "T X!", domain=LOWERED_DOMAIN)
def count(op: Builder) -> None:
    """The sum of some truths or counts, which is at most the second input."""
    x, bound = op.input(0), symbolic.maximum(op.static_scalar(1), 0)

    def element(_: Index) -> Term:
        return clamp(op.sum(x.shape, lambda index: x[index].to(INDEX)), 0, size(bound))

    op.output(INDEX, (1,), element)


@operator("NonZero", "B X!", domain=LOWERED_DOMAIN)
def non_zero(op: Builder) -> None:
    """The indices of the true elements, given how many there are."""
    mask, total = op.input(0), op.static_scalar(1)
    op.require(mask.count <= MAX_CANDIDATES, f"it has over {MAX_CANDIDATES} elements")

    def noted(index: Index) -> tuple[Index, Term]:
        """What is false goes to a spare place at the end, which nothing reads."""
        return (where(truths[index], nearest(before(index), total + 1), size(total)),), index[0]

    truths = op.temporary("truths", BOOL, (mask.count,), lambda i: mask[unravel(i[0], mask.shape)])
    before = _earlier_sum(op, truths, _LEVELS)
    offsets = op.temporary("offsets", INT32, (total + 1,), lambda _: 0)
    op.write(offsets, truths.shape, noted)
    result = op.output(INDEX, (mask.rank, total))
    for axis in range(mask.rank):
        _write_axis(op, result, axis, offsets, mask.shape)


def _earlier_sum(op: Builder, terms: Operand, levels: int) -> Reader:
    """The sum of the terms before each. It goes by blocks, so that little of the work is serial."""
    (length,) = terms.shape
    if not levels:

        def running(index: Index) -> tuple[Index, Term]:
            return (index[0] + 1,), sums[index] + terms[index].to(INDEX)

        sums = op.temporary("sums", INDEX, (length + 1,), lambda _: 0)
        op.write(sums, terms.shape, running, serial=True)
        return sums.__getitem__

    def within(block: Term, stop: Term) -> Term:
        def term(step: Index) -> Term:
            place = block * _BLOCK + step[0]
            return where(place < stop, terms[nearest(place, length)].to(INDEX), 0)

        return op.sum((_BLOCK,), term)

    shape = (-(-length // _BLOCK),)
    blocks = op.temporary(f"blocks{levels}", INT32, shape, lambda i: within(i[0], size(length)))
    starts = op.temporary(f"starts{levels}", INT32, shape, _earlier_sum(op, blocks, levels - 1))
    return lambda index: starts[index[0] // _BLOCK].to(INDEX) + within(index[0] // _BLOCK, index[0])


def _write_axis(
    op: Builder, result: Operand, axis: int, offsets: Operand, shape: tuple[int, ...]
) -> None:
    def assign(index: Index) -> tuple[Index, Term]:
        return (size(axis), *index), unravel(offsets[index].to(INDEX), shape)[axis]

    op.write(result, result.shape[1:], assign)


@operator("Suppress", "F F X F F?", outputs=2, domain=LOWERED_DOMAIN, refusal=_needs_kernel)
def suppress(op: Builder) -> None:
    """NonMaxSuppression: for each image and class, the boxes that it keeps, and how many.

    The attribute `room` is the most that any run asks for.
    """
    images, classes, boxes = op.input(1, rank=3).shape
    op.shaped(0, (images, boxes, 4))
    op.require(boxes <= MAX_CANDIDATES, f"it has over {MAX_CANDIDATES} boxes")
    op.output(INT32, (images, classes, symbolic.minimum(op.integer("room"), boxes)))
    op.output(INDEX, (images, classes), position=1)


@operator("Selected", "I I1 X!", domain=LOWERED_DOMAIN)
def selected(op: Builder) -> None:
    """What `Suppress` kept, as rows of an image, a class and a box, given how many there are."""
    picks, counts, total = op.input(0, rank=3), op.input(1), op.static_scalar(2)
    groups, room = math.prod(counts.shape), picks.shape[2]

    def running(index: Index) -> tuple[Index, Term]:
        return (index[0] + 1,), starts[index] + counts[unravel(index[0], counts.shape)]

    def owner(index: Index) -> Term:
        return op.sum((groups,), lambda k: (starts[k] <= index[0]).to(INDEX)) - 1

    def element(index: Index) -> Term:
        row, column = index
        group = nearest(owners[row], groups)
        image, kind = unravel(group, counts.shape)
        box = picks[image, kind, nearest(row - starts[group], room)].to(INDEX)
        return where(column.eq(0), image, where(column.eq(1), kind, box))

    starts = op.temporary("starts", INDEX, (groups + 1,), lambda _: 0)
    op.write(starts, (groups,), running, serial=True)
    owners = op.temporary("owners", INDEX, (total,), owner)
    op.output(INDEX, (total, 3), element)


@operator("RoiAlign", "F F X", domain=LOWERED_DOMAIN, refusal=_needs_kernel)
def roi_align(op: Builder) -> None:
    """The standard's, in the forms that formulas lack: their work depends on the data."""
    x, regions = op.input(0, rank=4), op.input(2, rank=1).count
    op.shaped(1, (regions, 4))
    op.require(x.count or not regions, "it has regions of no image")
    op.require(0 <= op.integer("sampling_ratio", 0) < 2**10, "its sampling_ratio is out of range")
    bins = (op.integer("output_height", 1), op.integer("output_width", 1))
    op.output(x.dtype, (regions, x.shape[1], *bins))
