"""Operators that move elements to places that shapes and attributes decide."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from moorage import symbolic
from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand, Reader, Shape, replaced
from moorage.graph.operators.definition import BuiltIn, operator
from moorage.graph.operators.terms import (
    Index,
    Term,
    const,
    every,
    inside,
    minimum,
    nearest,
    size,
    where,
    wide,
)


@operator("Transpose", "T")
def transpose(op: Builder) -> None:
    x = op.input(0)
    order = op.ints("perm", range(x.rank)[::-1])
    op.require(sorted(order) == list(range(x.rank)), "perm must name each axis once")
    shape = tuple(x.shape[axis] for axis in order)
    op.output(x.dtype, shape, lambda index: x[[index[order.index(a)] for a in range(x.rank)]])
    op.shortcut = lambda array: array.transpose(order)


def _shifted(index: Index, axis: int, offset: int) -> Index:
    return replaced(index, axis, index[axis] + size(offset))


@operator("Concat", "T*")
def concat(op: Builder) -> None:
    parts = op.inputs()
    axis = op.axis(op.integer("axis"), parts[0].rank)
    first, *others = ((part.rank, replaced(part.shape, axis, 0)) for part in parts)
    op.require(all(other == first for other in others), "its inputs differ outside the axis")
    *starts, length = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    result = op.output(parts[0].dtype, replaced(parts[0].shape, axis, length))

    def place(part: Operand, start: int) -> None:
        op.write(result, part.shape, lambda index: (_shifted(index, axis, start), part[index]))

    for part, start in zip(parts, starts, strict=True):
        place(part, start)
    op.shortcut = lambda *arrays: np.concatenate(arrays, axis)


@operator("Split", "T X!?", outputs=None)
def split(op: Builder) -> None:
    x, count = op.input(0), len(op.node.outputs)
    axis = op.axis(op.integer("axis", 0), x.rank)
    length, lengths = x.shape[axis], op.static(1, "split")
    if not lengths:
        each = -(-length // count)
        op.require(op.node.opset >= 18 or length % count == 0, "the axis does not split evenly")
        lengths = tuple(min(each, max(length - each * place, 0)) for place in range(count))
    op.require(len(lengths) == count and sum(lengths) == length, "the parts do not add up")

    def take(position: int, start: int) -> None:
        shape = replaced(x.shape, axis, lengths[position])
        op.output(x.dtype, shape, lambda index: x[_shifted(index, axis, start)], position)

    for position, start in enumerate(itertools.accumulate(lengths[:-1], initial=0)):
        take(position, start)


class _Span(NamedTuple):
    """A `range` whose ends may be symbolic."""

    start: int
    stop: int
    step: int

    @property
    def length(self) -> int:
        length = -((self.start - self.stop) // self.step)
        return length if length >= 0 else 0


def _span(start: int, end: int, step: int, dim: int) -> _Span:
    start, end = start + dim if start < 0 else start, end + dim if end < 0 else end
    if abs(step := int(step)) > 2**16:  # its strides must still fit int64
        step = int(max(min(step, dim + 1), -dim - 1))
    if step > 0:
        return _Span(_clamped(start, 0, dim), _clamped(end, 0, dim), step)
    return _Span(_clamped(start, 0, dim - 1), _clamped(end, -1, dim - 1), step)


def _clamped(position: int, low: int, high: int) -> int:
    """An end rarely crosses a bound, so this branches, which keeps the sizes that follow simple."""
    position = position if position >= low else low
    return position if position <= high else high


@operator("Slice", "T X!? X!? X!? X!?")
def slice_(op: Builder) -> None:
    x, starts, ends = op.input(0), op.static(1, "starts"), op.static(2, "ends")
    if starts is None or ends is None:
        op.refuse("it has no bounds")
    axes = op.axes(op.static(3, "axes") or range(len(starts)), x.rank)
    steps = op.static(4) or (1,) * len(starts)
    op.require(len(starts) == len(ends) == len(axes) == len(steps), "its bounds differ in length")
    op.require(0 not in steps, "a step is 0")
    bounds = zip(axes, starts, ends, steps, strict=True)
    spans = {axis: _span(start, end, step, x.shape[axis]) for axis, start, end, step in bounds}
    shape = tuple(spans[axis].length if axis in spans else dim for axis, dim in enumerate(x.shape))

    def element(index: Index) -> Term:
        for axis, span in spans.items():
            index = replaced(index, axis, index[axis] * span.step + size(span.start))
        return x[index]

    cuts = [slice(None)] * x.rank
    for axis, span in spans.items():
        cuts[axis] = slice(span.start, None if span.stop < 0 else span.stop, span.step)
    op.output(x.dtype, shape, element)
    op.shortcut = lambda array, *_: array[tuple(cuts)]


dynamic_slice = BuiltIn("DynamicSlice", "T X! X! X!?", slice_.define)
"""The experimental forerunner of opset 10's Slice."""


@operator("Expand", "T X!")
def expand(op: Builder) -> None:
    x = op.input(0)
    shape = op.broadcast(x.shape, op.static(1) or ())
    op.output(x.dtype, shape, lambda index: x.broadcast(index, shape))
    op.shortcut = lambda array, _: np.full(shape, array, x.dtype)


@operator("Tile", "T X!")
def tile(op: Builder) -> None:
    x, repeats = op.input(0), op.static(1) or ()
    op.require(
        len(repeats) == x.rank and all(count >= 0 for count in repeats), "its repeats do not fit"
    )
    result = op.output(x.dtype, tuple(map(math.prod, zip(x.shape, repeats, strict=True))))

    def assign(point: Index) -> tuple[Index, Term]:
        copies, index = point[::2], point[1::2]
        parts = zip(copies, x.shape, index, strict=True)
        return tuple(copy * size(dim) + part for copy, dim, part in parts), x[index]

    op.write(result, tuple(itertools.chain(*zip(repeats, x.shape, strict=True))), assign)


def _padded_from(mode: str, position: Term, dim: int) -> Term:
    """The position in [0, dim) whose value the padding repeats."""
    if mode == "wrap":
        return (position % size(dim) + size(dim)) % size(dim)
    if mode == "reflect":
        period = size(symbolic.maximum(2 * dim - 2, 1))
        phase = abs(position) % period
        return minimum(phase, period - phase)
    return nearest(position, dim)


def _pad(op: Builder, pads: dict[int, tuple[int, int]], mode: str, fill: Operand | None) -> None:
    x = op.input(0)
    shape = tuple(dim + sum(pads.get(axis, ())) for axis, dim in enumerate(x.shape))
    # Negative pads crop first, and the padding then repeats what is left.
    kept = {
        axis: x.shape[axis] + sum(symbolic.minimum(pad, 0) for pad in pair)
        for axis, pair in pads.items()
    }
    op.require(
        all(-(2**46) < pad < 2**46 for pair in pads.values() for pad in pair), "a pad is huge"
    )
    if mode != "constant" and 0 not in shape:
        op.require(all(size > 0 for size in kept.values()), "an empty axis has nothing to repeat")

    def filler() -> Term:
        return fill.item() if fill else const(op.number("value", 0.0), wide(x.dtype))

    def element(index: Index) -> Term:
        if mode == "constant":
            moved = {axis: index[axis] - size(before) for axis, (before, _) in pads.items()}
            value = x[[nearest(moved[a], x.shape[a]) if a in pads else index[a] for a in axes]]
            return where(every(inside(moved[a], x.shape[a]) for a in pads), value, filler())
        for axis, (before, _) in pads.items():
            source = _padded_from(mode, index[axis] - size(symbolic.maximum(before, 0)), kept[axis])
            index = replaced(index, axis, source + size(symbolic.maximum(-before, 0)))
        return x[index]

    axes = range(x.rank)
    grows = all(symbolic.known(pad >= 0) for pair in pads.values() for pad in pair)
    if mode == "constant" and len(pads) == 1 and grows:
        _extend(op, shape, *next(iter(pads.items())), filler)
    else:
        op.output(x.dtype, shape, element)


def _extend(
    op: Builder, shape: Shape, axis: int, pads: tuple[int, int], filler: Callable[[], Term]
) -> None:
    """Padding along one axis, as a copy between two fills: no element has to test its index."""
    x, result, (before, after) = op.input(0), op.output(op.input(0).dtype, shape), pads

    def write(start: int, length: int, value: Reader) -> None:
        def assign(index: Index) -> tuple[Index, Term]:
            return replaced(index, axis, index[axis] + size(start)), value(index)

        if not symbolic.known(length == 0):
            op.write(result, (*shape[:axis], length, *shape[axis + 1 :]), assign)

    write(0, before, lambda _: filler())
    op.copy(x, result, axis, before)
    write(before + x.shape[axis], after, lambda _: filler())


@operator("Pad", "T X!? T? X!?", choices={"mode": ("constant", "reflect", "edge", "wrap")})
def pad(op: Builder) -> None:
    x, amounts = op.input(0), op.static(1, "pads") or ()
    axes = op.axes(op.static(3) or range(x.rank), x.rank)
    op.require(len(amounts) == 2 * len(axes), "it needs two pads for each axis")
    pairs = zip(axes, amounts, amounts[len(axes) :], strict=False)
    pads = {
        axis: (before, after)
        for axis, before, after in pairs
        if not symbolic.same((before, after), (0, 0))
    }
    fill = op.optional(2)
    _pad(op, pads, op.text("mode", "constant"), None if fill and 0 in fill.shape else op.scalar(2))


@operator("CenterCropPad", "T X!")
def center_crop_pad(op: Builder) -> None:
    x, lengths = op.input(0), op.static(1) or ()
    axes = op.axes(op.ints("axes", range(x.rank)), x.rank)
    op.require(len(lengths) == len(axes), "it needs a length for each axis")
    pads = {}
    for axis, length in zip(axes, lengths, strict=True):
        growth = length - x.shape[axis]
        before = growth // 2 if growth > 0 else -(-growth // 2)
        pads[axis] = (before, growth - before)
    _pad(op, pads, "constant", None)


def _blocks(op: Builder, point: Index, channels: int) -> tuple[Index, Index]:
    """One element's index in the deep tensor and in the wide one, which has `channels`."""
    block = op.integer("blocksize")
    image, channel, row, down, column, across = point
    if op.text("mode", "DCR") == "DCR":
        depth = (down * block + across) * size(channels) + channel
    else:
        depth = (channel * block + down) * block + across
    spread = (image, channel, row * block + down, column * block + across)
    return (image, depth, row, column), spread


def _block_size(op: Builder) -> tuple[Operand, int]:
    block = op.integer("blocksize")
    op.require(0 < block < 2**16, "its blocksize is out of range")
    return op.input(0, rank=4), block


@operator("DepthToSpace", "T", choices={"mode": ("DCR", "CRD")})
def depth_to_space(op: Builder) -> None:
    x, block = _block_size(op)
    images, depth, rows, columns = x.shape
    channels, rest = divmod(depth, block * block)
    op.require(rest == 0, "the channels do not fill whole blocks")

    def assign(point: Index) -> tuple[Index, Term]:
        deep, spread = _blocks(op, point, channels)
        return spread, x[deep]

    result = op.output(x.dtype, (images, channels, rows * block, columns * block))
    op.write(result, (images, channels, rows, block, columns, block), assign)


@operator("SpaceToDepth", "T", choices={"mode": ("DCR", "CRD")})
def space_to_depth(op: Builder) -> None:
    x, block = _block_size(op)
    images, channels, height, width = x.shape
    op.require(height % block == width % block == 0, "the image does not fill whole blocks")
    rows, columns = height // block, width // block

    def assign(point: Index) -> tuple[Index, Term]:
        deep, spread = _blocks(op, point, channels)
        return deep, x[spread]

    result = op.output(x.dtype, (images, channels * block * block, rows, columns))
    op.write(result, (images, channels, rows, block, columns, block), assign)


@operator("Trilu", "T X?")
def trilu(op: Builder) -> None:
    x, shift, upper = op.input(0), op.scalar(1), op.integer("upper", 1)
    op.require(x.rank >= 2, "its input must have at least 2 dimensions")

    def element(index: Index) -> Term:
        diagonal, limit = index[-1] - index[-2], shift.item().to(INDEX) if shift else 0
        return where(diagonal >= limit if upper else diagonal <= limit, x[index], 0)

    op.output(x.dtype, x.shape, element)
