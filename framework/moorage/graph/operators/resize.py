"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand, Reader, replaced
from moorage.graph.operators.coordinates import COORDINATES, Line, ResizedAxis
from moorage.graph.operators.definition import BuiltIn
from moorage.graph.operators.terms import (
    FLOAT32,
    Index,
    Term,
    clamp,
    const,
    every,
    floor,
    inside,
    maximum,
    nearest,
    size,
    where,
    wide,
)
from moorage.graph.values import Node
from moorage.symbolic import floating, known

_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def times_weight(value: Term, weight: Term) -> Term:
    """A tap of weight 0 adds nothing, even if it is infinite."""
    return where(weight.eq(0), 0, value * weight.to(value.dtype))


def between(coordinate: Term, length: int) -> tuple[Term, Term, Term]:
    """The two elements around a coordinate, and the weight of the second."""
    within = clamp(coordinate, 0, size(length - 1, coordinate.dtype))
    low = nearest(within.to(INDEX), length)
    return low, nearest(low + 1, length), within - floor(within)


def cubic(distance: Term, a: float) -> Term:
    """The weight of Keys' cubic filter."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))


class _Resize:
    """One Resize or Upsample node, with its attributes decoded."""

    def __init__(self, op: Builder, axes: Sequence[ResizedAxis]) -> None:
        self.op, self.x, self.old = op, op.input(0), op.node.opset < 11
        default = "asymmetric" if self.old else "half_pixel"
        self.transform = op.text("coordinate_transformation_mode", default)
        shifts = self.transform.startswith("tf_")
        self.axes = {
            position: axis
            for position, axis in enumerate(axes)
            if not known(axis.source == axis.target)
            or axis.factor not in (None, 1)
            or (axis.lengths and not known(axis.lengths[0] == axis.lengths[1]))
            or (shifts and (axis.start, axis.end) != (0, 1))
        }
        self.shape = tuple(axis.target for axis in axes)

    def declare(self) -> None:
        op, mode = self.op, self.op.text("mode", "nearest")
        op.require(0 in self.shape or 0 not in self.x.shape, "it cannot enlarge an empty axis")
        op.require(mode == "nearest" or len(self.axes) <= 6, "it blends along over 6 axes")
        filtered = mode == "cubic" or (mode != "nearest" and op.integer("antialias", 0))
        step = self._filtered if filtered else self._nearest if mode == "nearest" else self._linear
        read: Reader = self.x.__getitem__
        for position, axis in reversed(self.axes.items()):
            read = step(read, position, axis)
        op.output(self.x.dtype, self.shape, lambda index: self._extrapolated(read, index))

    def _coordinate(self, part: Term, axis: ResizedAxis) -> Term:
        return COORDINATES[self.transform](part.to(FLOAT32), axis)

    def _extrapolated(self, read: Reader, index: Index) -> Term:
        value = read(index)
        if self.transform != "tf_crop_and_resize":
            return value
        within = every(self._line(a).within(index[p], a.source) for p, a in self.axes.items())
        outside = const(self.op.number("extrapolation_value", 0.0), FLOAT32)
        return where(within, value, outside.to(value.dtype))

    def _line(self, axis: ResizedAxis) -> Line:
        line = Line.of(self.transform, axis)
        fits = line.fits(axis.target) and axis.source * line.divisor < 2**62
        self.op.require(fits, "an axis is too long for exact coordinates")
        return line

    def _nearest(self, read: Reader, position: int, axis: ResizedAxis) -> Reader:
        if self.old:
            rounding = "ceil" if axis.target < axis.source else "floor"
        else:
            rounding = self.op.text("nearest_mode", "round_prefer_floor")
        line = self._line(axis)

        def place(index: Index) -> Term:
            return nearest(line.nearest(index[0], rounding), axis.source)

        pick: Reader = place
        if not line.fixed:  # Dividing by an argument is slow, so it is done once for each position.
            pick = self.op.temporary(f"picks{position}", INDEX, (axis.target,), place).__getitem__
        return lambda index: read(replaced(index, position, pick((index[position],))))

    def _linear(self, read: Reader, position: int, axis: ResizedAxis) -> Reader:
        def element(index: Index) -> Term:
            low, high, weight = between(self._coordinate(index[position], axis), axis.source)
            first, second = (read(replaced(index, position, place)) for place in (low, high))
            weight = weight.to(first.dtype)
            return first * (1 - weight) + times_weight(second, weight)

        return element

    def _filtered(self, read: Reader, position: int, axis: ResizedAxis) -> Reader:
        starts, weights = self._filter(position, axis)

        def element(index: Index) -> Term:
            def product(tap: Index) -> Term:
                place = nearest(starts[index[position]] + tap[0], axis.source)
                value = read(replaced(index, position, place))
                return times_weight(value, weights[index[position], *tap])

            return self.op.sum(weights.shape[1:], product)

        return element

    def _filter(self, position: int, axis: ResizedAxis) -> tuple[Operand, Operand]:
        """For each output along an axis, the first input that it reads, and the weights."""
        op, is_cubic = self.op, self.op.text("mode") == "cubic"
        (above, below), reach = axis.ratio, 2 if is_cubic else 1
        if stretched := op.integer("antialias", 0) and 0 < above < below:
            reach = -(-reach * below // above)

        def start(index: Index) -> Term:
            return floor(self._coordinate(index[0], axis)).to(INDEX) - size(reach - 1)

        def raw(output: Term, tap: Term) -> Term:
            place = starts[output] + tap
            distance = place.to(FLOAT32) - self._coordinate(output, axis)
            distance = distance * axis.scale if stretched else distance
            sharpness = op.number("cubic_coeff_a", -0.75)
            weight = cubic(distance, sharpness) if is_cubic else maximum(1 - abs(distance), 0)
            excluded = op.integer("exclude_outside", 0)
            return where(inside(place, axis.source), weight, 0) if excluded else weight

        def weight(index: Index) -> Term:
            return raw(*index) / op.sum((2 * reach,), lambda tap: raw(index[0], *tap))

        starts = op.temporary(f"starts{position}", INDEX, (axis.target,), start)
        shape = (axis.target, 2 * reach)
        return starts, op.temporary(f"weights{position}", wide(self.x.dtype), shape, weight)


def _scaled(op: Builder, dims: Sequence[int], scales: Sequence[float]) -> list[ResizedAxis]:
    op.require(len(scales) == len(dims), "it needs a scale for each axis")
    op.require(all(0 < scale < 2**30 for scale in scales), "a scale is out of range")
    return [
        ResizedAxis(dim, _times(dim, scale), scale) for dim, scale in zip(dims, scales, strict=True)
    ]


def _times(dim: int, scale: float) -> int:
    """The product is rounded to float32, and then down, as in ONNX Runtime."""
    if scale % 1 == 0:
        return dim * int(scale)
    length: int = floating("floor", floating("float32", floating("fmul", dim, scale)))
    return length


def _sized(op: Builder, dims: Sequence[int], sizes: Sequence[int]) -> list[ResizedAxis]:
    op.require(len(sizes) == len(dims), "it needs a size for each axis")
    policy = op.text("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return list(map(ResizedAxis, dims, sizes))
    op.require(all(length > 0 for length in (*dims, *sizes)), "an empty axis has no aspect ratio")
    above, below = sizes[0], dims[0]
    for length, dim in zip(sizes, dims, strict=True):
        if (length * below < above * dim) == (policy == "not_larger"):
            above, below = length, dim
    lengths = ((2 * dim * above + below) // (2 * below) for dim in dims)
    return [ResizedAxis(*ends, lengths=(above, below)) for ends in zip(dims, lengths, strict=True)]


def _resize(op: Builder) -> None:
    x, old = op.input(0), op.node.opset < 11
    named = op.axes(op.ints("axes", range(x.rank)), x.rank)
    dims = [x.shape[position] for position in named]
    scales, sizes = op.static(1 if old else 2) or op.sequence("scales", float), op.static(3)
    op.require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    targets = _sized(op, dims, sizes) if sizes else _scaled(op, dims, scales)
    region = (0.0,) * len(dims) + (1.0,) * len(dims)
    if op.text("coordinate_transformation_mode", "") == "tf_crop_and_resize":
        region = op.static(1) or region
        op.require(len(region) == 2 * len(dims), "it needs a start and an end for each axis")
        op.require(all(abs(bound) < 2**10 for bound in region), "its region is out of range")
    axes = [ResizedAxis(dim, dim) for dim in x.shape]
    for place, position in enumerate(named):
        axes[position] = replace(targets[place], start=region[place], end=region[place + len(dims)])
    _Resize(op, axes).declare()


def _blends_integers(node: Node) -> str | None:
    x = node.inputs[0]
    exact = node.attributes.get("mode", "nearest") == "nearest"
    if x and x.dtype is not None and x.dtype.kind != "f" and not exact:
        return f"{node.op} interpolates only floats"
    return None


_CHOICES = {
    "mode": ("nearest", "linear", "bilinear", "cubic"),
    "coordinate_transformation_mode": COORDINATES,
    "nearest_mode": _ROUNDINGS,
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}
TABLE = (
    BuiltIn("Resize", "T F!? F2!? X!?", _resize, choices=_CHOICES, refusal=_blends_integers),
    BuiltIn("Upsample", "T F!?", _resize, choices=_CHOICES, refusal=_blends_integers),
)
