"""Sparse weights, as the dense ones that they stand for.

A sparse tensor is a tree with a *level* for each axis, in some order. Axes may be cut into blocks,
and the position inside a block is then one more axis. The values are the leaves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Level: TypeAlias = int | tuple[NDArray[Any], NDArray[Any]]
"""The size of a dense axis; or where each parent's children start, and the children's indices."""


def densified(
    values: NDArray[Any],
    shape: Sequence[int],
    order: Sequence[int],
    blocked: Sequence[int],
    levels: Sequence[Level],
) -> NDArray[Any]:
    """`order` has the axis of each level, and `blocked` the axes that are cut into blocks."""
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or not set(blocked) <= set(range(rank)):
        raise ValueError("the levels of a sparse weight are not its axes")
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)]
        if not isinstance(block, int) or block < 1 or sizes[axis] % block:
            raise ValueError("the blocks of a sparse weight do not tile it")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        places = _children(places, level, sizes[axis], strides[axis])
        if len(places) > math.prod(shape):
            raise ValueError("a sparse weight has more entries than elements")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values[: len(places)]
    return dense.reshape(shape)


def _children(parents: NDArray[Any], level: Level, size: int, stride: int) -> NDArray[Any]:
    """The flat position of each entry of a level."""
    if isinstance(level, int):
        return np.ravel(parents[:, None] + np.arange(size) * stride)
    segments, indices = (each.astype(np.int64) for each in level)
    counts = np.diff(segments)
    inside = not len(indices) or 0 <= indices.min() <= indices.max() < size
    if not inside or len(counts) != len(parents) or counts.sum() != len(indices):
        raise ValueError("the indices of a sparse weight do not fit it")
    if counts.min(initial=0) < 0 or counts.max(initial=0) > size:
        raise ValueError("the segments of a sparse weight do not fit it")
    return np.asarray(np.repeat(parents, counts) + indices * stride)
