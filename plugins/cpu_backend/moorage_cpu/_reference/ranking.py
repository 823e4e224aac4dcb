"""TopK and NonMaxSuppression, on NumPy's sort. Formulas and onnx's evaluator go step by step."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.plugins import Node


def top_k(node: Node, x: Any, wanted: Any = None) -> list[Any]:
    """Equal values keep their order, and NaN counts as the largest."""
    axis = node.attributes["axis"]
    count = node.attributes["k"] if wanted is None else wanted.item()
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it asks for {count} of {x.shape[axis]} values")
    keys = x if x.dtype.isbuiltin == 1 else x.astype(np.float32)
    if node.attributes.get("largest", 1):
        backwards = np.argsort(np.flip(keys, axis), axis, kind="stable")
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(keys, axis, kind="stable")
    indices = order.take(range(count), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def non_max_suppression(node: Node, *inputs: Any) -> list[NDArray[np.int64]]:
    boxes, scores = inputs[:2]
    given = (*inputs, None, None, None)[2:5]
    most, overlap, least = (
        default if value is None or not value.size else value.item()
        for value, default in zip(given, (0, 0.0, -np.inf), strict=True)
    )
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    starts, ends = _corners(boxes, centred=bool(node.attributes.get("center_point_box")))
    rows = []
    for image, kind in np.ndindex(scores.shape[:2]):
        own = scores[image, kind]
        passed = np.flatnonzero(own > least)
        ranked = passed[np.argsort(-own[passed], kind="stable")]
        kept = _survivors(ranked, starts[image], ends[image], overlap)
        rows += [(image, kind, box) for box in islice(kept, max(int(most), 0))]
    return [np.array(rows, np.int64).reshape(-1, 3)]


def _corners(boxes: NDArray[Any], *, centred: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """The lower and the upper corner of each box, as [images, 2, boxes]."""
    first, second = np.split(boxes.transpose(0, 2, 1), 2, axis=1)
    if centred:
        return first - second / 2, first + second / 2
    return np.minimum(first, second), np.maximum(first, second)


def _survivors(
    ranked: NDArray[Any], starts: NDArray[Any], ends: NDArray[Any], overlap: float
) -> Iterator[int]:
    """Each box that no better survivor covers by more than `overlap` of their union."""
    starts, ends = starts[:, ranked], ends[:, ranked]
    areas, alive = np.multiply(*(ends - starts)), np.ones(len(ranked), bool)
    while alive.any():
        best = alive.argmax()
        yield ranked[best]
        sides = np.minimum(ends, ends[:, best, None]) - np.maximum(starts, starts[:, best, None])
        shared = np.multiply(*np.maximum(sides, 0))
        with np.errstate(all="ignore"):  # Boxes with no area give NaN, and cover nothing.
            alive &= ~(shared / (areas + areas[best] - shared) > overlap)
        alive[best] = False


OPERATORS: Mapping[str, Callable[..., list[Any]]] = {
    "NonMaxSuppression": non_max_suppression,
    "TopK": top_k,
}
