"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from moorage.graph.operators.attributes import Steps
from moorage.graph.operators.builder import Builder, Shape
from moorage.graph.operators.terms import Index, Term, every, inside, nearest, size
from moorage.symbolic import known, maximum, where

AUTO_PADS = {"auto_pad": ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
_LIMIT = 2**30


@dataclass(frozen=True, slots=True)
class Window:
    """How a kernel moves over the spatial axes. Each tuple has a number for each of those.

    Output position `o` and tap `k` meet input position `o * stride + k * dilation - before`. In
    a ConvTranspose, input and output swap those roles, and pads may be negative.
    """

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    """With what `ceil_mode` adds, and less a ConvTranspose's `output_padding`."""
    overhang: Shape
    """The part of `after` that `ceil_mode` added, which an average never counts."""
    output: Shape
    group: int = 1

    def positions(self, point: Index, tap: Index) -> Index:
        """Where a tap of the window at `point` lands, which may be in the padding."""
        moves = zip(point, self.strides, tap, self.dilations, self.before, strict=True)
        if not self.padded:
            return tuple(o * stride + k * dilation for o, stride, k, dilation, _ in moves)
        return tuple(o * stride + k * dilation - size(pad) for o, stride, k, dilation, pad in moves)

    def reach(self, point: Index, tap: Index, dims: Shape) -> tuple[Index, Term]:
        """An index within `dims` for a tap, and whether the tap really lands there."""
        positions = self.positions(point, tap)
        if not self.padded:
            return positions, every(())
        return tuple(map(nearest, positions, dims)), every(map(inside, positions, dims))

    @property
    def padded(self) -> bool:
        """Whether there may be any padding."""
        return not all(known(pad == 0) for pad in (*self.before, *self.after))


def window_of(op: Builder) -> Window:
    x = op.input(0)
    op.require(x.rank >= 3, "its input must have at least 3 dimensions")
    dims = x.shape[2:]
    if op.node.op.startswith("Global"):
        ones, zeros = (1,) * len(dims), (0,) * len(dims)
        return Window(dims, ones, ones, zeros, zeros, zeros, ones)
    if "Conv" not in op.node.op:
        kernel = op.ints("kernel_shape")
        # No tensor vouches for a pool's kernel, so a tiny model could ask for endless work.
        fits = math.prod(kernel) <= 2**16 or math.prod(kernel) <= 2 ** len(dims) * math.prod(dims)
        op.require(fits, "its kernel is far larger than its input")
        return sliding(op, dims, kernel)
    kernel = op.input(3 if op.node.op == "QLinearConv" else 1, x.rank).shape[2:]
    op.require(op.ints("kernel_shape", kernel) == kernel, "kernel_shape is not the weights'")
    return (_transposed if op.node.op == "ConvTranspose" else sliding)(op, dims, kernel)


def _attributes(op: Builder, rank: int, kernel: Shape) -> tuple[Shape, Shape, Shape, str]:
    strides, dilations = (given or (1,) * rank for given in Steps.of(op.node)[:2])
    pads, auto = op.ints("pads", (0,) * 2 * rank), op.text("auto_pad", "NOTSET")
    if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        op.refuse(f"its kernel, strides, dilations and pads must describe {rank} spatial axes")
    steps = kernel + strides + dilations
    if min(steps) < 1 or min(pads) < 0 or max(steps + pads) > _LIMIT:
        op.refuse("a kernel size, stride, dilation or pad is out of range")
    return strides, dilations, (0,) * 2 * rank if auto == "VALID" else pads, auto


def _halves(padding: int, auto: str) -> tuple[int, int]:
    before = padding // 2 if auto == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def sliding(op: Builder, dims: Shape, kernel: Shape) -> Window:
    strides, dilations, pads, auto = _attributes(op, len(dims), kernel)
    ceil, pools, axes = op.integer("ceil_mode", 0), op.node.op.endswith("Pool"), []
    for axis, (dim, stride) in enumerate(zip(dims, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axis + len(dims)]
        if auto.startswith("SAME"):
            before, after = _halves(maximum(span - 1 - (dim - 1) % stride, 0), auto)
            axes.append((before, after, 0, -(-dim // stride)))
            continue
        room = dim + before + after - span
        length, overhang = room // stride + 1, 0
        # With ceil_mode, one more window may hang over the end if it starts before the padding.
        # ONNX Runtime also lets a pool's only window do so, and models have come to rely on it.
        if ceil or (pools and not length):
            hangs = (room % stride > 0) & (length * stride < dim + before)
            # Without padding after it, and with windows that leave no gap, that is rounding up.
            plain = not after and span >= stride
            length = -(-room // stride) + 1 if plain and room >= 0 else length + where(hangs, 1, 0)
            overhang = where(hangs, -room % stride, 0)
        op.require(length >= 0, "its kernel is larger than its padded input")
        axes.append((before, after + overhang, overhang, length))
    befores, afters, overhangs, output = zip(*axes, strict=True)
    group = Steps.of(op.node).group
    return Window(kernel, strides, dilations, befores, afters, overhangs, output, group)


def _transposed(op: Builder, dims: Shape, kernel: Shape) -> Window:
    rank = len(dims)
    strides, dilations, pads, auto = _attributes(op, rank, kernel)
    extra, wanted = op.ints("output_padding", (0,) * rank), op.ints("output_shape")[-rank:]
    op.require(len(extra) == rank and min(extra) >= 0, "output_padding does not fit")
    op.require(len(wanted) in (0, rank), "output_shape does not fit")
    axes = []
    for axis, (dim, stride) in enumerate(zip(dims, strides, strict=True)):
        full = (dim - 1) * stride + (kernel[axis] - 1) * dilations[axis] + 1 + extra[axis]
        before, length = pads[axis], full - pads[axis] - pads[axis + rank]
        if wanted or auto.startswith("SAME"):
            length = wanted[axis] if wanted else dim * stride
            before, _ = _halves(maximum(full - length, 0), auto)
        axes.append((before, full - extra[axis] - before - length, length))
    befores, afters, output = zip(*axes, strict=True)
    group = Steps.of(op.node).group
    return Window(kernel, strides, dilations, befores, afters, (0,) * rank, output, group)
