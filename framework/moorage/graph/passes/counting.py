"""NonZero, Compress and NonMaxSuppression as a count, and then a result of just that size.

RoiAlign is here too, for its forms in which the data decides how many samples are taken.
"""

from __future__ import annotations

import numpy as np

from moorage.graph import meaning
from moorage.graph.operators.counted import MOST_CANDIDATES
from moorage.graph.operators.terms import FLOAT16, FLOAT32
from moorage.graph.passes.sketch import Sketch
from moorage.graph.values import Tensor


def non_zero(sketch: Sketch) -> bool:
    (x,), (output,) = sketch.origin.reads, sketch.origin.writes
    if not x.shape:
        return False
    sketch.give(_indices(sketch, x), output)
    return True


def compress(sketch: Sketch) -> bool:
    (x, condition), (output,) = sketch.origin.reads, sketch.origin.writes
    if len(condition.shape or ()) != 1:
        return False
    if (axis := sketch.origin.attributes.get("axis")) is None:
        x, axis = sketch.add("Reshape", x, [-1], shape=(None,)), 0
    indices = sketch.add("Squeeze", _indices(sketch, condition), [0], shape=(None,))
    sketch.nodes.append(sketch.node("Gather", (x, indices), (output,), axis=axis))
    return True


def _indices(sketch: Sketch, x: Tensor) -> Tensor:
    mask = sketch.cast(x, np.bool_)
    total = sketch.count(mask, sketch.elements(mask))
    indices = sketch.tensor("indices", np.int64, (len(x.shape or ()), None))
    sketch.lowered("NonZero", (mask, total), (indices,))
    return indices


def suppression(sketch: Sketch) -> bool:
    node, (output,) = sketch.origin, sketch.origin.writes
    boxes, scores = list(node.reads)[:2]
    given = (node.input(position) for position in (2, 3, 4))
    most, overlap, least = (
        sketch.flat(tensor) if tensor and 0 not in (tensor.shape or ()) else None
        for tensor in given
    )
    if any(tensor.dtype != FLOAT32 for tensor in (boxes, scores, overlap, least) if tensor):
        return False
    most, overlap = most or sketch.constant(0), overlap or sketch.constant(0, FLOAT32)
    room = min(max(most.value().item(), 0), MOST_CANDIDATES) if most.constant else MOST_CANDIDATES
    picks = sketch.tensor("picks", np.int32, (None,) * 3)
    counts = sketch.tensor("counts", np.int64, (None,) * 2)
    centred = node.attributes.get("center_point_box", 0)
    inputs = (boxes, scores, most, overlap, least)
    sketch.lowered("Suppress", inputs, (picks, counts), room=room, center_point_box=centred)
    sketch.lowered(
        "Selected", (picks, counts, sketch.count(counts, sketch.elements(picks))), (output,)
    )
    return True


def roi_align(sketch: Sketch) -> bool:
    node, (output,) = sketch.origin, sketch.origin.writes
    x, boxes, owners = node.reads
    if x.dtype not in (FLOAT16, FLOAT32) or (x.dtype == FLOAT32 and not meaning.undefined(node)):
        return False
    pooled = sketch.tensor("pooled", FLOAT32, output.shape)
    inputs = (sketch.cast(x, FLOAT32), sketch.cast(boxes, FLOAT32), sketch.cast(owners, np.int64))
    sketch.lowered("RoiAlign", inputs, (pooled,), **node.attributes)
    sketch.give(sketch.cast(pooled, np.dtype(x.dtype)), output)
    return True
