"""Pools, sliding and global."""

from __future__ import annotations

import math

from moorage.graph.formula import INDEX
from moorage.graph.operators import attributes
from moorage.graph.operators.builder import Builder, Combiner, Reader
from moorage.graph.operators.definition import BuiltIn, operator
from moorage.graph.operators.terms import (
    Index,
    Number,
    Term,
    call,
    checked,
    lowest,
    maximum,
    minimum,
    ravel,
    size,
    sqrt,
    unravel,
    where,
    wide,
)
from moorage.graph.operators.windows import AUTO_PADS, window_of
from moorage.graph.values import Node
from moorage.symbolic import known


class _Pool:
    """One pooling node: its window, and the reductions over that."""

    def __init__(self, op: Builder) -> None:
        self.op, self.x, self.window = op, op.input(0), window_of(op)
        self.shape = (*self.x.shape[:2], *self.window.output)

    def over(self, function: Combiner, index: Index, value: Reader, padding: Number) -> Term:
        """Combine `value` over the places in the input that the window at `index` covers."""

        def body(tap: Index) -> Term:
            point = index[2:]
            place, lands = self.window.reach(point, tap, self.x.shape[2:])
            return where(lands, value((*index[:2], *(tap if self.whole else place))), padding)

        return self.op.reduce(function, self.window.kernel, body)

    @property
    def whole(self) -> bool:
        return self.op.node.op.startswith("Global")

    def count(self, index: Index, with_padding: bool) -> Term:
        """How many taps of the window at `index` an average counts."""
        window = self.window
        flush = all(known(part == 0) for part in window.overhang)
        if flush and (with_padding or not window.padded):
            return size(math.prod(window.kernel))
        count: Term | int = 1
        for axis, dim in enumerate(self.x.shape[2:]):
            before, gap = window.before[axis], window.dilations[axis]
            end = before + dim + (window.after[axis] - window.overhang[axis]) * with_padding
            start = index[2 + axis] * window.strides[axis]
            first = 0 if with_padding else (maximum(size(before) - start, 0) + (gap - 1)) // gap
            last = minimum((size(end) - start + (gap - 1)) // gap, size(window.kernel[axis]))
            count = maximum(last - first, 0) * count
        return maximum(count, 1)


def _max_pool(op: Builder) -> None:
    pool = _Pool(op)
    x, dims = pool.x, pool.x.shape[2:]
    elements = math.prod(x.shape)

    def peak(index: Index) -> Term:
        return pool.over("max", index, x.__getitem__, lowest(x.dtype))

    def first_peak(index: Index) -> Term:
        def offset(place: Index) -> Term:
            hit = x[place].eq(peaks[index]) | x[place].ne(x[place])
            return where(hit, ravel(place, x.shape), size(elements))

        found = pool.over("min", index, offset, 2**31 - 1 if elements < 2**31 else 2**62)
        if not op.integer("storage_order", 0):
            return found
        place = unravel(found, x.shape)
        return ravel((*place[:2], *place[:1:-1]), (*x.shape[:2], *dims[::-1]))

    op.require(op.wants(0), "its first output is missing")
    peaks = op.output(x.dtype, pool.shape, peak)
    op.output(INDEX, pool.shape, first_peak, position=1)


def _average_pool(op: Builder) -> None:
    pool, with_padding = _Pool(op), bool(attributes.counts_padding(op.node))

    def element(index: Index) -> Term:
        count = pool.count(index, with_padding).to(wide(pool.x.dtype))
        return pool.over("add", index, pool.x.__getitem__, 0) / count

    op.output(pool.x.dtype, pool.shape, element)


def _lp_pool(op: Builder) -> None:
    pool, power = _Pool(op), op.number("p", 2)
    op.require(power > 0, "p must be positive")
    x = pool.x

    def element(index: Index) -> Term:
        if power == 2:
            return sqrt(pool.over("add", index, lambda place: x[place] * x[place], 0))
        powers = pool.over("add", index, lambda place: call("pow", abs(x[place]), power), 0)
        return call("pow", powers, 1 / power)

    op.output(x.dtype, pool.shape, element)


@operator("MaxUnpool", "F X X!?")
def max_unpool(op: Builder) -> None:
    x, kernel = op.input(0), op.ints("kernel_shape")
    indices, rank = op.shaped(1, x.shape), x.rank - 2
    strides, pads = op.ints("strides", (1,) * rank), op.ints("pads", (0,) * 2 * rank)
    op.require(len(kernel) == len(strides) == len(pads) / 2 == rank, "its window does not fit")
    axes = zip(x.shape[2:], strides, kernel, pads, pads[rank:], strict=False)
    natural = (*x.shape[:2], *((n - 1) * step + taps - a - b for n, step, taps, a, b in axes))
    shape = op.static(2) or natural
    op.require(len(shape) == x.rank and (0 not in shape or not x.count), "its output is empty")

    def assign(index: Index) -> tuple[Index, Term]:
        return unravel(checked(indices[index], math.prod(shape), wrap=False), shape), x[index]

    op.write(op.output(x.dtype, shape, lambda index: 0), x.shape, assign)


def _ambiguous_average(node: Node) -> str | None:
    # ONNX's reference counts the part of a window that hangs over the end; ONNX Runtime does not.
    # Without dilations PyTorch, which such models come from, settles it in favour of the latter.
    given = node.attributes
    dilated = any(gap != 1 for gap in given.get("dilations", ()))
    if dilated and given.get("ceil_mode") and given.get("count_include_pad"):
        return "AveragePool is not defined for dilations with both ceil_mode and count_include_pad"
    return None


TABLE = (
    BuiltIn("MaxPool", "N", _max_pool, outputs=2, choices=AUTO_PADS),
    BuiltIn("AveragePool", "F", _average_pool, choices=AUTO_PADS, refusal=_ambiguous_average),
    BuiltIn("LpPool", "F", _lp_pool, choices=AUTO_PADS),
    BuiltIn("GlobalMaxPool", "F", _max_pool),
    BuiltIn("GlobalAveragePool", "F", _average_pool),
    BuiltIn("GlobalLpPool", "F", _lp_pool),
)
