"""Where a tensor's elements lie. Reshapes, transposes and slices only make another place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]
"""A layout: the axes, from the one with the longest stride to the one with the shortest."""


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


class Place(NamedTuple):
    """Element `i` lies `offset + sum(i * strides)` elements into `buffer`."""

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
        return math.prod(dim for dim, step in zip(self.shape, self.strides, strict=True) if step)

    @property
    def order(self) -> Order:
        """The layout that it is closest to. Axes of size 1, and broadcast ones, have no say."""
        rank = len(self.shape)
        moving = [axis for axis in range(rank) if self.shape[axis] > 1 and self.strides[axis]]
        moving.sort(key=lambda axis: -abs(self.strides[axis]))
        for usual in (row_major(rank), channels_last(rank)):
            if [axis for axis in usual if axis in moving] == moving:
                return usual
        return (*(axis for axis in range(rank) if axis not in moving), *moving)

    def restrided(self, strides: Shape) -> Place | None:
        """The same place with these strides, if they differ only where that cannot matter."""
        if strides == self.strides:
            return self
        axes = zip(self.shape, self.strides, strides, strict=True)
        same = all(dim == 1 or old == new for dim, old, new in axes)
        return self._replace(strides=strides) if same else None

    def dense(self, order: Order | None = None) -> Place | None:
        return self.restrided(dense_strides(self.shape, order))

    def permuted(self, axes: Sequence[int]) -> Place:
        shape, strides = (tuple(row[axis] for axis in axes) for row in (self.shape, self.strides))
        return Place(self.buffer, self.dtype, shape, strides, self.offset)

    def sliced(self, axis: int, start: int, length: int) -> Place:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[axis])

    def unsqueezed(self, axis: int) -> Place:
        """With a new axis of size 1, just outside the one that was number `axis`."""
        step = self.strides[axis] * self.shape[axis] if axis < len(self.shape) else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._replace(
            shape=shape, strides=(*self.strides[:axis], step, *self.strides[axis:])
        )

    def broadcast(self, shape: Shape) -> Place:
        if shape == self.shape:
            return self
        own = (0 if dim == 1 else step for dim, step in zip(self.shape, self.strides, strict=True))
        strides = (0,) * (len(shape) - len(self.shape)) + tuple(own)
        return Place(self.buffer, self.dtype, shape, strides, self.offset)

    def reshaped(self, shape: Shape) -> Place | None:
        """The same elements in row-major order under a new shape, if strides can say that."""
        if 0 in shape:
            return self._replace(shape=shape, strides=dense_strides(shape))
        runs, strides = self._runs(), []
        left, step = 1, 1
        for dim in reversed(shape):
            if left == 1 and dim > 1:
                left, step = runs.pop()
            if left % dim:
                return None
            strides.append(step)
            left, step = left // dim, step * dim
        return Place(self.buffer, self.dtype, shape, tuple(reversed(strides)), self.offset)

    def _runs(self) -> list[tuple[int, int]]:
        """The length and stride of each stretch of axes that could be one axis."""
        runs: list[tuple[int, int]] = []
        for dim, step in zip(self.shape, self.strides, strict=True):
            if dim > 1:
                joined = runs.pop()[0] if runs and runs[-1][1] == dim * step else 1
                runs.append((joined * dim, step))
        return runs
