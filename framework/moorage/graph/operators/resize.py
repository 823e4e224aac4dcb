"""Resize and Upsample. Coordinates are float32, as in ONNX Runtime, so that ties fall alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand, Reader, replaced
from moorage.graph.operators.definition import Operator
from moorage.graph.operators.terms import (
    FLOAT32,
    Index,
    Term,
    call,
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


@dataclass(frozen=True, slots=True)
class Stretch:
    """One axis, from `source` elements to `target`."""

    source: int
    target: int
    factor: float | None = None
    """The scale, where the model gives one; else it is the ratio of the lengths."""
    start: float = 0.0
    end: float = 1.0

    @property
    def ratio(self) -> float:
        return self.factor or self.target / max(self.source, 1)

    @property
    def scale(self) -> Term:
        if self.factor is None:
            return size(self.target, FLOAT32) / size(self.source, FLOAT32)
        return const(self.factor, FLOAT32)

    @property
    def last(self) -> Term:
        return size(self.source - 1, FLOAT32)


def _half_pixel(x: Term, axis: Stretch) -> Term:
    return (x + 0.5) / axis.scale - 0.5


def _symmetric(x: Term, axis: Stretch) -> Term:
    source, target = size(axis.source, FLOAT32), size(axis.target, FLOAT32)
    return source * 0.5 * (1 - target / (axis.scale * source)) + _half_pixel(x, axis)


def _corners(x: Term, axis: Stretch) -> Term:
    return x * axis.last / size(max(axis.target - 1, 1), FLOAT32)


def _crop(x: Term, axis: Stretch) -> Term:
    if axis.target == 1:
        return 0.5 * (axis.start + axis.end) * axis.last
    return axis.start * axis.last + _corners(x * (axis.end - axis.start), axis)


_COORDINATES: dict[str, Callable[[Term, Stretch], Term]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, axis: _half_pixel(x, axis) if axis.target > 1 else x,
    "align_corners": _corners,
    "asymmetric": lambda x, axis: x / axis.scale,
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
    "tf_crop_and_resize": _crop,
}
_ROUNDINGS: dict[str, Callable[[Term], Term]] = {
    "round_prefer_floor": lambda x: call("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": lambda x: call("ceil", x),
}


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
    def __init__(self, op: Builder, axes: Sequence[Stretch]) -> None:
        self.op, self.x, self.old = op, op.input(0), op.node.opset < 11
        default = "asymmetric" if self.old else "half_pixel"
        self.transform = op.text("coordinate_transformation_mode", default)
        shifts = self.transform.startswith("tf_")
        self.axes = {
            position: axis
            for position, axis in enumerate(axes)
            if axis.source != axis.target
            or axis.factor not in (None, 1)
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

    def _coordinate(self, part: Term, axis: Stretch) -> Term:
        return _COORDINATES[self.transform](part.to(FLOAT32), axis)

    def _extrapolated(self, read: Reader, index: Index) -> Term:
        value = read(index)
        if self.transform != "tf_crop_and_resize":
            return value
        places = [(self._coordinate(index[p], axis), axis) for p, axis in self.axes.items()]
        within = every((place >= 0) & (place <= axis.last) for place, axis in places)
        outside = const(self.op.number("extrapolation_value", 0.0), FLOAT32)
        return where(within, value, outside.to(value.dtype))

    def _nearest(self, read: Reader, position: int, axis: Stretch) -> Reader:
        old = "ceil" if axis.target < axis.source else "floor"
        rounding = old if self.old else self.op.text("nearest_mode", "round_prefer_floor")
        whole = axis.ratio % 1 == 0
        repeats = whole and (self.transform, rounding) == ("asymmetric", "floor")

        def element(index: Index) -> Term:
            # Half a step keeps whole ratios exact where a device's division is not.
            part = index[position].to(FLOAT32) + (0.5 if repeats else 0)
            place = _ROUNDINGS[rounding](self._coordinate(part, axis)).to(INDEX)
            return read(replaced(index, position, nearest(place, axis.source)))

        return element

    def _linear(self, read: Reader, position: int, axis: Stretch) -> Reader:
        def element(index: Index) -> Term:
            low, high, weight = between(self._coordinate(index[position], axis), axis.source)
            first, second = (read(replaced(index, position, place)) for place in (low, high))
            weight = weight.to(first.dtype)
            return first * (1 - weight) + second * weight

        return element

    def _filtered(self, read: Reader, position: int, axis: Stretch) -> Reader:
        starts, weights = self._filter(position, axis)

        def element(index: Index) -> Term:
            def product(tap: Index) -> Term:
                place = nearest(starts[index[position]] + tap[0], axis.source)
                return read(replaced(index, position, place)) * weights[index[position], *tap]

            return self.op.sum(weights.shape[1:], product)

        return element

    def _filter(self, position: int, axis: Stretch) -> tuple[Operand, Operand]:
        """For each output along an axis, the first input that it reads, and the weights."""
        op, is_cubic = self.op, self.op.text("mode") == "cubic"
        stretched = op.integer("antialias", 0) and 0 < axis.ratio < 1
        reach = math.ceil((2 if is_cubic else 1) / (axis.ratio if stretched else 1))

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


def _scaled(op: Builder, dims: Sequence[int], scales: Sequence[float]) -> list[tuple[int, float]]:
    op.require(len(scales) == len(dims), "it needs a scale for each axis")
    op.require(all(0 < scale < 2**30 for scale in scales), "a scale is out of range")
    pairs = zip(dims, scales, strict=True)
    return [(dim if s == 1 else int(np.float32(dim * s)), s) for dim, s in pairs]


def _sized(
    op: Builder, dims: Sequence[int], sizes: Sequence[int]
) -> Sequence[tuple[int, float | None]]:
    op.require(len(sizes) == len(dims), "it needs a size for each axis")
    policy = op.text("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [(length, None) for length in sizes]
    op.require(min(*dims, *sizes) > 0, "an empty axis has no aspect ratio")
    scale = (min if policy == "not_larger" else max)(map(int.__truediv__, sizes, dims))
    return [(int(scale * dim + 0.5), scale) for dim in dims]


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
    axes = [Stretch(dim, dim) for dim in x.shape]
    for place, position in enumerate(named):
        axes[position] = Stretch(dims[place], *targets[place], *region[place :: len(dims)])
    _Resize(op, axes).declare()


def _blends_integers(node: Node) -> str | None:
    x = node.inputs[0]
    exact = node.attributes.get("mode", "nearest") == "nearest"
    if x and x.dtype is not None and x.dtype.kind != "f" and not exact:
        return f"{node.op} interpolates only floats"
    return None


_CHOICES = {
    "mode": ("nearest", "linear", "bilinear", "cubic"),
    "coordinate_transformation_mode": _COORDINATES,
    "nearest_mode": _ROUNDINGS,
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}
TABLE = (
    Operator("Resize", "T F!? F2!? X!?", _resize, choices=_CHOICES, refusal=_blends_integers),
    Operator("Upsample", "T F!?", _resize, choices=_CHOICES, refusal=_blends_integers),
)
