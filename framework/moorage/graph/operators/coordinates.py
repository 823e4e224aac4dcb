"""Where each output of a resize lies in its input.

Weights come from float32 coordinates, as in ONNX Runtime. Choices, of the nearest pixel or of
whether a point is inside, come from exact fractions: a tie then falls as the standard says, on any
device, whether or not its division rounds correctly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from moorage.graph.operators.terms import FLOAT32, Term, const, size
from moorage.symbolic import maximum

Ratio = tuple[int, int]
"""A numerator and a positive denominator."""

_FINEST = 2**24


@functools.lru_cache(maxsize=256)
def as_ratio(number: float) -> Ratio:
    """The simple fraction that a float32 stands for: 3/5 for 0.6, which is stored as a bit more."""
    for bits in range(0, 64, 2):
        simple = Fraction(number).limit_denominator(1 << bits)
        if np.float32(float(simple)) == np.float32(number):
            break
    return simple.numerator, simple.denominator


@dataclass(frozen=True, slots=True)
class ResizedAxis:
    """One axis, from `source` elements to `target`."""

    source: int
    target: int
    factor: float | None = None
    """The scale, where the model gives one."""
    lengths: Ratio | None = None
    """Else the two lengths whose ratio the scale is, where they are not this axis's own."""
    start: float = 0.0
    end: float = 1.0

    @property
    def ratio(self) -> Ratio:
        if self.factor is not None:
            return as_ratio(self.factor)
        return self.lengths or (self.target, maximum(self.source, 1))

    @property
    def scale(self) -> Term:
        if self.factor is None:
            above, below = self.ratio
            return size(above, FLOAT32) / size(below, FLOAT32)
        return const(self.factor, FLOAT32)

    @property
    def last(self) -> Term:
        return size(self.source - 1, FLOAT32)


def _half_pixel(x: Term, axis: ResizedAxis) -> Term:
    return (x + 0.5) / axis.scale - 0.5


def _symmetric(x: Term, axis: ResizedAxis) -> Term:
    source, target = size(axis.source, FLOAT32), size(axis.target, FLOAT32)
    return source * 0.5 * (1 - target / (axis.scale * source)) + _half_pixel(x, axis)


def _corners(x: Term, axis: ResizedAxis) -> Term:
    return x * axis.last / size(maximum(axis.target - 1, 1), FLOAT32)


def _crop(x: Term, axis: ResizedAxis) -> Term:
    if axis.target == 1:
        return 0.5 * (axis.start + axis.end) * axis.last
    return axis.start * axis.last + _corners(x * (axis.end - axis.start), axis)


COORDINATES: Mapping[str, Callable[[Term, ResizedAxis], Term]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, axis: _half_pixel(x, axis) if axis.target > 1 else x,
    "align_corners": _corners,
    "asymmetric": lambda x, axis: x / axis.scale,
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
    "tf_crop_and_resize": _crop,
}
"""From an output's position as a float32, its coordinate."""


@dataclass(frozen=True, slots=True)
class Line:
    """Output `i` lies at `(i * slope + offset) / divisor`."""

    slope: int
    offset: int
    divisor: int
    fixed: bool = False
    """Whether no size has a part in these numbers, so that code may hold them."""

    @classmethod
    def of(cls, transform: str, axis: ResizedAxis) -> Line:
        """The same as `COORDINATES[transform]`, exactly."""
        above, below = axis.ratio
        fixed = axis.factor is not None and below == 1
        match transform:
            case "asymmetric":
                return cls(below, 0, above, fixed)
            case "tf_half_pixel_for_nn":
                return cls(2 * below, below, 2 * above, fixed)
            case "half_pixel_symmetric":
                shift = axis.source * above - axis.target * below
                return cls(2 * below, below - above + shift, 2 * above)
            case "align_corners":
                return cls(axis.source - 1, 0, maximum(axis.target - 1, 1))
            case "tf_crop_and_resize":
                return cls._cropping(axis)
            case "pytorch_half_pixel" if axis.target == 1:
                return cls(0, 0, 1)
        return cls(2 * below, below - above, 2 * above, fixed)

    @classmethod
    def _cropping(cls, axis: ResizedAxis) -> Line:
        bounds = [Fraction(*as_ratio(bound)) for bound in (axis.start, axis.end)]
        unit = min(math.lcm(*(bound.denominator for bound in bounds)), _FINEST)
        start, end = (round(bound * unit) for bound in bounds)
        last, steps = axis.source - 1, axis.target - 1
        if steps < 1:
            return cls(0, (start + end) * last, 2 * unit)
        return cls((end - start) * last, start * last * steps, unit * steps)

    def fits(self, count: int) -> bool:
        """Whether int64 holds the arithmetic for this many outputs."""
        return count * abs(self.slope) + abs(self.offset) + self.divisor < 2**62

    def nearest(self, position: Term, rounding: str) -> Term:
        """The rounded coordinate. One below 0 may come out as 0, since division truncates."""
        nudge = {
            "floor": 0,
            "ceil": self.divisor - 1,
            "round_prefer_ceil": self.divisor // 2,
            "round_prefer_floor": (self.divisor - 1) // 2,
        }[rounding]
        number = const if self.fixed else size
        return (position * number(self.slope) + number(self.offset + nudge)) // number(self.divisor)

    def within(self, position: Term, length: int) -> Term:
        """Whether the coordinate lies between the first element and the last."""
        above = position * size(self.slope) + size(self.offset)
        return (above >= 0) & (above <= size((length - 1) * self.divisor))
