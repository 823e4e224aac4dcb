"""RoiAlign with as many samples as each box needs, or with their maximum. Formulas have neither."""

import math
from itertools import product
from typing import Any

import numpy as np

from moorage.plugins import Node


def roi_align(node: Node, x: Any, boxes: Any, owners: Any) -> list[Any]:
    given = node.attributes
    if x.ndim != 4 or boxes.shape != (len(owners), 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit images of shape {x.shape}")
    if ((owners < 0) | (owners >= len(x))).any():
        raise ValueError(f"a box belongs to none of the {len(x)} images")
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    # The attribute came with opset 16. Before that, no half pixel was taken off.
    centred = given.get("coordinate_transformation_mode") == "half_pixel"
    corners = boxes.astype(dtype) * given["spatial_scale"] - 0.5 * centred
    bins = given["output_height"], given["output_width"]
    result = np.zeros((len(owners), x.shape[1], *bins), dtype)
    for pooled, owner, (left, top, right, bottom) in zip(result, owners, corners, strict=True):
        spans = [span if centred else max(span, dtype(1)) for span in (bottom - top, right - left)]
        axes = zip((top, left), spans, bins, x.shape[2:], strict=True)
        rows, columns = (_neighbours(*axis, given["sampling_ratio"]) for axis in axes)
        terms = [
            x[owner][:, row[:, :, None, None], column] * np.multiply.outer(up, across)
            for (row, up), (column, across) in product(rows, columns)
        ]
        if not terms[0].size:
            continue
        if given["mode"] == "max":  # Of the weighted neighbours, as in the standard's own test.
            pooled[...] = np.max(terms, axis=(0, 3, 5))
        else:
            pooled[...] = np.sum(terms, axis=0).mean(axis=(2, 4))
    return [result]


def _neighbours(start: Any, span: Any, bins: int, size: int, ratio: int) -> list[tuple[Any, Any]]:
    """Along one axis: the pixels before and after each [bin, sample], and their weights."""
    step = span / bins
    samples = ratio if ratio > 0 else max(math.ceil(step), 0)
    within = (np.arange(samples, dtype=step.dtype) + 0.5) * step / max(samples, 1)
    points = start + np.arange(bins, dtype=step.dtype)[:, None] * step + within
    near = (points >= -1) & (points <= size)
    points = points.clip(0, size - 1)
    low = points.astype(np.int64)
    past = points - low
    return [(low, (1 - past) * near), (np.minimum(low + 1, size - 1), past * near)]
