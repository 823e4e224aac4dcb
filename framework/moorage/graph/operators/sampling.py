"""Operators that sample images at coordinates that come from data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from moorage import symbolic
from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand
from moorage.graph.operators.definition import operator
from moorage.graph.operators.resize import cubic, times_weight
from moorage.graph.operators.terms import (
    Index,
    Term,
    call,
    checked,
    clamp,
    every,
    floor,
    inside,
    maximum,
    minimum,
    nearest,
    ravel,
    size,
    total,
    where,
    wide,
)
from moorage.graph.operators.windows import window_of
from moorage.graph.values import Node

Place = Callable[[Term, int], tuple[Term, Term | None]]
"""From any position and an axis's length to one in range, and whether it counts."""

_FAR = 2.0**30
"""Coordinates are clamped to this, so that the positions of their taps cannot overflow."""


def _zero_outside(position: Term, length: int) -> tuple[Term, Term | None]:
    return nearest(position, length), inside(position, length)


def _edge(position: Term, length: int) -> tuple[Term, Term | None]:
    return nearest(position, length), None


def _interpolated(
    op: Builder, x: Operand, index: Index, point: Sequence[Term], mode: str, place: Place
) -> Term:
    """`x` at `index`, which ends in the fractional coordinates `point`."""
    if not point:
        return x[index]
    coordinate, length = clamp(point[0], -_FAR, _FAR), x.shape[len(index)]

    def at(position: Term) -> Term:
        safe, counts = place(position, length)
        value = _interpolated(op, x, (*index, safe), point[1:], mode, place)
        return value if counts is None else where(counts, value, 0)

    def weighted(offset: Term) -> Term:
        # Far from the origin, a float cannot tell one tap's position from the next.
        corner = floor(coordinate)
        distance = coordinate - corner - offset.to(coordinate.dtype)
        weight = cubic(distance, -0.75) if "cubic" in mode else 1 - abs(distance)
        return times_weight(at(corner.to(INDEX) + offset), weight)

    if mode == "nearest":
        return at(call("round", coordinate).to(INDEX))
    taps, first = (4, -1) if "cubic" in mode else (2, 0)
    return op.sum((taps,), lambda tap: weighted(tap[0] + first))


def _reflected(position: Term, length: int, corners: int) -> Term:
    """Mirrored about the centres of the outer pixels if `corners`, else about their edges."""
    period = size(symbolic.maximum(2 * length - 2, 1) if corners else 2 * length)
    phase = (position % period + period) % period
    return nearest(minimum(phase, period - phase - (0 if corners else 1)), length)


@operator(
    "GridSample",
    "F F2",
    choices={
        "mode": ("linear", "bilinear", "nearest", "cubic", "bicubic"),
        "padding_mode": ("zeros", "border", "reflection"),
    },
)
def grid_sample(op: Builder) -> None:
    x = op.input(0)
    grid, dims = op.input(1, x.rank), x.shape[2:]
    fits = 0 < len(dims) <= 6 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], len(dims))
    op.require(fits and 0 not in dims, "its grid does not fit its input")
    corners, padding = op.integer("align_corners", 0), op.text("padding_mode", "zeros")

    def place(position: Term, length: int) -> tuple[Term, Term | None]:
        if padding == "reflection":
            return _reflected(position, length, corners), None
        return (_edge if padding == "border" else _zero_outside)(position, length)

    def coordinate(unit: Term, length: int) -> Term:
        if padding == "reflection":  # Its period is 4, and taking those away is exact.
            unit = clamp(unit, -_FAR, _FAR)
            unit -= 4 * call("round", unit * 0.25)
        if corners:
            return (unit + 1) * 0.5 * size(length - 1, unit.dtype)
        return ((unit + 1) * size(length, unit.dtype) - 1) * 0.5

    def element(index: Index) -> Term:
        # The grid lists its coordinates from the last axis to the first.
        units = (grid[index[0], *index[2:], part] for part in reversed(range(len(dims))))
        point = list(map(coordinate, units, dims))
        return _interpolated(op, x, index[:2], point, op.text("mode", "linear"), place)

    op.output(x.dtype, (*x.shape[:2], *grid.shape[1:-1]), element)


@operator("AffineGrid", "F X!")
def affine_grid(op: Builder) -> None:
    image = op.static(1) or ()
    op.require(len(image) in (4, 5), "its size must have 4 or 5 numbers")
    dims, corners = image[2:], op.integer("align_corners", 0)
    theta = op.shaped(0, (image[0], len(dims), len(dims) + 1))
    dtype = wide(theta.dtype)

    def unit(position: Term, length: int) -> Term:
        if corners:
            return (position * 2).to(dtype) / size(max(length - 1, 1), dtype) - 1
        return (position * 2 + 1).to(dtype) / size(length, dtype) - 1

    def element(index: Index) -> Term:
        units = [*map(unit, index[1:-1], dims)][::-1]
        *row, shift = (theta[index[0], index[-1], column] for column in range(len(dims) + 1))
        return total(map(Term.__mul__, row, units)) + shift

    op.output(theta.dtype, (image[0], *dims, len(dims)), element)


def _adaptive(node: Node) -> str | None:
    fixed = node.attributes.get("sampling_ratio")
    return None if fixed else "RoiAlign is defined only with a sampling_ratio"


@operator(
    "RoiAlign",
    "F F X",
    choices={
        "mode": ("avg",),
        "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
    },
    refusal=_adaptive,
)
def roi_align(op: Builder) -> None:
    x, owners = op.input(0, rank=4), op.input(2, rank=1)
    boxes, samples = op.shaped(1, (owners.count, 4)), op.integer("sampling_ratio")
    op.require(x.count or not owners.count, "it has regions of no image")
    op.require(0 < samples < 2**10, "its sampling_ratio is out of range")
    bins = (op.integer("output_height", 1), op.integer("output_width", 1))
    centred = op.text("coordinate_transformation_mode", "output_half_pixel") == "half_pixel"

    def coordinate(index: Index, tap: Index, axis: int) -> Term:
        scale, shift = op.number("spatial_scale", 1.0), 0.5 * centred
        start, end = (boxes[index[0], corner - axis] * scale - shift for corner in (1, 3))
        step = (end - start if centred else maximum(end - start, 1)) / bins[axis]
        within = (tap[axis].to(step.dtype) + 0.5) * step / samples
        return start + index[2 + axis].to(step.dtype) * step + within

    def sample(index: Index, tap: Index) -> Term:
        image = checked(owners[index[0]], x.shape[0], wrap=False)
        point = [coordinate(index, tap, axis) for axis in range(2)]
        near = (
            (c >= -1) & (c <= size(n, c.dtype)) for c, n in zip(point, x.shape[2:], strict=True)
        )
        return where(
            every(near), _interpolated(op, x, (image, index[1]), point, "linear", _edge), 0
        )

    def element(index: Index) -> Term:
        return op.sum((samples, samples), lambda tap: sample(index, tap)) / samples**2

    op.output(x.dtype, (owners.count, x.shape[1], *bins), element)


@operator("DeformConv", "F F F F? F?")
def deform_conv(op: Builder) -> None:
    x, weights, window = op.input(0), op.input(1), window_of(op)
    (filters, depth), group, sets = weights.shape[:2], window.group, op.integer("offset_group", 1)
    fits = min(group, sets) > 0 and x.shape[1] == depth * group
    op.require(fits and filters % group == x.shape[1] % sets == 0, "its groups do not fit")
    images, rank, taps = x.shape[0], x.rank - 2, math.prod(window.kernel)
    offsets = op.shaped(2, (images, sets * taps * rank, *window.output))
    bias = op.optional(3) and op.shaped(3, (filters,))
    mask = op.optional(4) and op.shaped(4, (images, sets * taps, *window.output))

    def product(index: Index, tap: Index) -> Term:
        image, filter_, output = index[0], index[1], index[2:]
        channel = filter_ // size(filters // group) * size(depth) + tap[0]
        slot = ravel((channel // size(x.shape[1] // sets), *tap[1:]), (sets, *window.kernel))
        point = [
            position.to(wide(x.dtype)) + offsets[image, slot * rank + axis, *output]
            for axis, position in enumerate(window.positions(output, tap[1:]))
        ]
        value = _interpolated(op, x, (image, channel), point, "linear", _zero_outside)
        return value * weights[filter_, *tap] * (mask[image, slot, *output] if mask else 1)

    def element(index: Index) -> Term:
        dot = op.sum((depth, *window.kernel), lambda tap: product(index, tap))
        return dot + (bias[index[1]] if bias else 0)

    op.output(x.dtype, (images, filters, *window.output), element)
