"""A tensor seen as slices along some of its axes, each of which is reduced to one number."""

from __future__ import annotations

import math
from collections.abc import Iterable

from moorage.graph.operators.builder import Builder, Combiner, Operand, Reader, Shape
from moorage.graph.operators.terms import DType, Index, Term, ravel, size
from moorage.symbolic import maximum


class Slices:
    """A tensor, and the axes that its slices lie along. The other axes give each slice its key."""

    def __init__(self, op: Builder, shape: Shape, axes: Iterable[int]) -> None:
        self._op, self._shape = op, shape
        self.axes = sorted(axes)
        self._others = [axis for axis in range(len(shape)) if axis not in self.axes]
        self.extents = tuple([shape[axis] for axis in self.axes])
        self.keys = tuple([shape[axis] for axis in self._others])

    @property
    def kept(self) -> Shape:
        """The shape with a 1 for each reduced axis."""
        return tuple(1 if axis in self.axes else dim for axis, dim in enumerate(self._shape))

    def key(self, index: Index) -> Index:
        return tuple(index[axis] for axis in self._others)

    def offset(self, index: Index) -> Term:
        """An element's row-major position in its slice."""
        return ravel([index[axis] for axis in self.axes], self.extents)

    def index(self, key: Index, point: Index) -> Index:
        parts = dict(zip(self._others + self.axes, key + point, strict=True))
        return tuple(parts[axis] for axis in range(len(parts)))

    def reduce(self, function: Combiner, key: Index, value: Reader) -> Term:
        return self._op.reduce(function, self.extents, lambda point: value(self.index(key, point)))

    def mean(self, key: Index, value: Reader) -> Term:
        """ONNX leaves the mean of nothing open; as in ONNX Runtime, it is 0."""
        result = self.reduce("add", key, value)
        return result / size(maximum(math.prod(self.extents), 1), result.dtype)

    def each(self, label: str, dtype: DType, element: Reader) -> Operand:
        """A temporary with one number for each slice."""
        return self._op.temporary(label, dtype, self.keys, element)
