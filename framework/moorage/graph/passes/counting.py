"""NonZero, Compress and NonMaxSuppression as a count, and then a result of just that size.

RoiAlign is here too, for its forms in which the data decides how many samples are taken.
"""

from __future__ import annotations

import numpy as np

from moorage.graph import meaning
from moorage.graph.operators.counted import MAX_CANDIDATES
from moorage.graph.operators.terms import FLOAT16, FLOAT32
from moorage.graph.passes.rewriter import Rewriter
from moorage.graph.values import Tensor


def non_zero(rewriter: Rewriter) -> bool:
    (x,), (output,) = rewriter.origin.reads, rewriter.origin.writes
    if not x.shape:
        return False
    rewriter.give(_indices(rewriter, x), output)
    return True


def compress(rewriter: Rewriter) -> bool:
    (x, condition), (output,) = rewriter.origin.reads, rewriter.origin.writes
    if len(condition.shape or ()) != 1:
        return False
    if (axis := rewriter.origin.attributes.get("axis")) is None:
        x, axis = rewriter.add("Reshape", x, [-1], shape=(None,)), 0
    indices = rewriter.add("Squeeze", _indices(rewriter, condition), [0], shape=(None,))
    rewriter.nodes.append(rewriter.node("Gather", (x, indices), (output,), axis=axis))
    return True


def _indices(rewriter: Rewriter, x: Tensor) -> Tensor:
    mask = rewriter.cast(x, np.bool_)
    total = rewriter.count(mask, rewriter.elements(mask))
    indices = rewriter.tensor("indices", np.int64, (len(x.shape or ()), None))
    rewriter.lowered("NonZero", (mask, total), (indices,))
    return indices


def suppression(rewriter: Rewriter) -> bool:
    node, (output,) = rewriter.origin, rewriter.origin.writes
    boxes, scores = list(node.reads)[:2]
    given = (node.input(position) for position in (2, 3, 4))
    most, overlap, least = (
        rewriter.flat(tensor) if tensor and 0 not in (tensor.shape or ()) else None
        for tensor in given
    )
    if any(tensor.dtype != FLOAT32 for tensor in (boxes, scores, overlap, least) if tensor):
        return False
    most, overlap = most or rewriter.constant(0), overlap or rewriter.constant(0, FLOAT32)
    room = min(max(most.value().item(), 0), MAX_CANDIDATES) if most.constant else MAX_CANDIDATES
    picks = rewriter.tensor("picks", np.int32, (None,) * 3)
    counts = rewriter.tensor("counts", np.int64, (None,) * 2)
    centred = node.attributes.get("center_point_box", 0)
    inputs = (boxes, scores, most, overlap, least)
    rewriter.lowered("Suppress", inputs, (picks, counts), room=room, center_point_box=centred)
    rewriter.lowered(
        "Selected", (picks, counts, rewriter.count(counts, rewriter.elements(picks))), (output,)
    )
    return True


def roi_align(rewriter: Rewriter) -> bool:
    node, (output,) = rewriter.origin, rewriter.origin.writes
    x, boxes, owners = node.reads
    if x.dtype not in (FLOAT16, FLOAT32) or (x.dtype == FLOAT32 and not meaning.undefined(node)):
        return False
    pooled = rewriter.tensor("pooled", FLOAT32, output.shape)
    inputs = (
        rewriter.cast(x, FLOAT32),
        rewriter.cast(boxes, FLOAT32),
        rewriter.cast(owners, np.int64),
    )
    rewriter.lowered("RoiAlign", inputs, (pooled,), **node.attributes)
    rewriter.give(rewriter.cast(pooled, np.dtype(x.dtype)), output)
    return True
