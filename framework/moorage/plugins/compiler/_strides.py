"""Where a tensor's elements lie: its *place*. Reshapes, transposes and slices only make another.

A size may be symbolic. Shortcuts are then taken only where they are `known` to be right, so an
open axis never counts as having size 1, and one program serves that size too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from moorage.symbolic import known, same, typical

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]
"""A layout: the axes, from the one with the longest stride to the one with the shortest."""


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


def is_unit(size: int) -> bool:
    return known(size == 1)


def is_zero(stride: int) -> bool:
    return known(stride == 0)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


class StridedView(NamedTuple):
    """A tensor's place. Element `i` lies `offset + sum(i * strides)` elements into `buffer`."""

    buffer: str
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def footprint(self) -> int:
        """How many different elements it has."""
        axes = zip(self.shape, self.strides, strict=True)
        return math.prod(dim for dim, step in axes if not is_zero(step))

    @property
    def order(self) -> Order:
        """The layout that it is closest to. Axes of size 1, and broadcast ones, have no say."""
        rank = len(self.shape)
        steps = [abs(typical(step)) for step in self.strides]
        moving = [axis for axis in range(rank) if not is_unit(self.shape[axis]) and steps[axis]]
        moving.sort(key=lambda axis: -steps[axis])
        for usual in (row_major(rank), channels_last(rank)):
            if [axis for axis in usual if axis in moving] == moving:
                return usual
        return (*(axis for axis in range(rank) if axis not in moving), *moving)

    def restrided(self, strides: Shape) -> StridedView | None:
        """The same place with these strides, if they differ only where that cannot matter."""
        if same(strides, self.strides):
            return self
        axes = zip(self.shape, self.strides, strides, strict=True)
        alike = all(is_unit(dim) or known(old == new) for dim, old, new in axes)
        return self._replace(strides=strides) if alike else None

    def is_arranged_as(self, other: StridedView) -> bool:
        return same(self.shape, other.shape) and same(self.strides, other.strides)

    def dense(self, order: Order | None = None) -> StridedView | None:
        return self.restrided(dense_strides(self.shape, order))

    def permuted(self, axes: Sequence[int]) -> StridedView:
        shape, strides = (tuple(row[axis] for axis in axes) for row in (self.shape, self.strides))
        return StridedView(self.buffer, self.dtype, shape, strides, self.offset)

    def sliced(self, axis: int, start: int, length: int) -> StridedView:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])

    def unsqueezed(self, axis: int) -> StridedView:
        """With a new axis of size 1, just outside the one that was number `axis`."""
        step = self.strides[axis] * self.shape[axis] if axis < len(self.shape) else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._replace(
            shape=shape, strides=(*self.strides[:axis], step, *self.strides[axis:])
        )

    def broadcast(self, shape: Shape) -> StridedView:
        if same(shape, self.shape):
            return self
        axes = zip(self.shape, shape[len(shape) - len(self.shape) :], self.strides, strict=True)
        own = (0 if is_unit(dim) or dim != full else step for dim, full, step in axes)
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(own)
        return StridedView(self.buffer, self.dtype, shape, strides, self.offset)

    def reshaped(self, shape: Shape) -> StridedView | None:
        """The same elements in row-major order under a new shape, if strides can say that."""
        if 0 in shape or same(self.strides, dense_strides(self.shape)):
            return self._replace(shape=shape, strides=dense_strides(shape))
        runs, strides = self._runs(), []
        left, step = 1, 1
        for dim in reversed(shape):
            if is_unit(left) and not is_unit(dim) and runs:
                left, step = runs.pop()
            if not is_zero(left % dim):
                return None
            strides.append(step)
            left, step = left // dim, step * dim
        whole = is_unit(left) and not runs
        return self._replace(shape=shape, strides=tuple(reversed(strides))) if whole else None

    def _runs(self) -> list[tuple[int, int]]:
        """The length and stride of each stretch of axes that could be one axis."""
        runs: list[tuple[int, int]] = []
        for dim, step in zip(self.shape, self.strides, strict=True):
            if not is_unit(dim):
                joined = runs.pop()[0] if runs and known(runs[-1][1] == dim * step) else 1
                runs.append((joined * dim, step))
        return runs
