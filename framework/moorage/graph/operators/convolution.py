"""Convolutions, in any number of spatial dimensions."""

from __future__ import annotations

import math

from moorage.graph.operators.builder import Builder, Operand, Reader, Shape
from moorage.graph.operators.definition import operator
from moorage.graph.operators.terms import Index, Term, every, inside, nearest, ravel, size, where
from moorage.graph.operators.windows import AUTO_PADS, Window, sliding, window_of
from moorage.symbolic import known


def convolved(
    op: Builder, x: Operand, weights: Operand, pixel: Reader, weight: Reader
) -> tuple[Shape, Reader]:
    """A convolution's shape and elements, given how its two operands are read."""
    window = window_of(op)
    (filters, depth), group = weights.shape[:2], window.group
    if group < 1 or x.shape[1] != depth * group or filters % group:
        op.refuse(f"the channels of its input and its weights do not fit {group} group(s)")

    def element(index: Index) -> Term:
        image, filter_ = index[:2]

        def product(tap: Index) -> Term:
            place, lands = window.reach(index[2:], tap[1:], x.shape[2:])
            channel = _first_channel(filter_, group, filters // group, depth) + tap[0]
            return where(lands, pixel((image, channel, *place)), 0) * weight((filter_, *tap))

        return op.sum((depth, *window.kernel), product)

    return (x.shape[0], filters, *window.output), element


def _first_channel(filter_: Term, group: int, filters: int, depth: int) -> Term | int:
    """The first input channel of a filter, where each group has `filters` and `depth` channels."""
    if group == 1:
        return 0
    own = filter_ if known(filters == 1) else filter_ // size(filters)
    return own if known(depth == 1) else own * size(depth)


def _biased(op: Builder, shape: Shape, element: Reader) -> None:
    bias = op.optional(2) and op.shaped(2, shape[1:2])
    op.output(op.input(0).dtype, shape, lambda i: element(i) + (bias[i[1]] if bias else 0))


@operator("Conv", "F F F?", choices=AUTO_PADS)
def conv(op: Builder) -> None:
    x, weights = op.input(0), op.input(1)
    _biased(op, *convolved(op, x, weights, x.__getitem__, weights.__getitem__))


@operator("ConvTranspose", "F F F?", choices=AUTO_PADS)
def conv_transpose(op: Builder) -> None:
    x, weights, window = op.input(0), op.input(1), window_of(op)
    (channels, filters), group = weights.shape[:2], window.group
    if group < 1 or x.shape[1] != channels or channels % group:
        op.refuse(f"the channels of its input and its weights do not fit {group} group(s)")
    depth = channels // group
    axes, steps = taps_to_try(window, x.shape[2:])

    def element(index: Index) -> Term:
        image, filter_ = index[:2]
        own = filter_ if group == 1 else filter_ % size(filters)

        def product(point: Index) -> Term:
            channel = _first_channel(filter_, group, filters, depth) + point[0]
            places, taps, lands = sources_of(window, axes, index[2:], point[1:])
            return where(lands, x[image, channel, *places] * weights[channel, own, *taps], 0)

        return op.sum((depth, *steps), product)

    _biased(op, (x.shape[0], filters * group, *window.output), element)


@operator("Col2Im", "N X! X!")
def column_to_image(op: Builder) -> None:
    x, dims, kernel = op.input(0, rank=3), op.static(1) or (), op.static(2) or ()
    op.require(dims, "its image has no dimensions")
    window, (images, depth, blocks) = sliding(op, dims, kernel), x.shape
    channels, rest = divmod(depth, math.prod(kernel))
    op.require(rest == 0 and blocks == math.prod(window.output), "its blocks do not fit the image")
    axes, steps = taps_to_try(window, window.output)

    def element(index: Index) -> Term:
        def part(point: Index) -> Term:
            places, taps, lands = sources_of(window, axes, index[2:], point)
            row = ravel((index[1], *taps), (channels, *kernel))
            return where(lands, x[index[0], row, ravel(places, window.output)], 0)

        return op.sum(steps, part)

    op.output(x.dtype, (images, channels, *dims), element)


def taps_to_try(window: Window, dims: Shape) -> tuple[list[Shape], Shape]:
    """What `source_of` needs of each axis, and how many taps to try along it."""
    axes: list[Shape] = [*zip(window.kernel, window.strides, window.dilations, dims, strict=True)]
    # Without dilation, only every stride-th tap can reach a given output.
    return axes, tuple(-(-taps // stride) if gap == 1 else taps for taps, stride, gap, _ in axes)


def sources_of(
    window: Window, axes: list[Shape], output: Index, steps: Index
) -> tuple[Index, Index, Term]:
    """`source_of` along every axis."""
    moves = zip(output, window.before, steps, axes, strict=True)
    found = [source_of(o + size(pad), step, *axis) for o, pad, step, axis in moves]
    places, taps, lands = zip(*found, strict=True)
    return places, taps, every(lands)


def source_of(
    position: Term, step: Term, taps: int, stride: int, gap: int, dim: int
) -> tuple[Term, Term, Term]:
    """Along one axis: the input and the tap that may reach `position`, and whether they do."""
    if gap > 1:
        reach = position - step * gap
        source = reach // stride
        return nearest(source, dim), step, (reach % stride).eq(0) & inside(source, dim)
    source = position // stride - step
    tap = step if stride == 1 else position % stride + step * stride
    if taps % stride == 0:
        return nearest(source, dim), tap, inside(source, dim)
    return nearest(source, dim), nearest(tap, taps), inside(source, dim) & (tap < size(taps))
