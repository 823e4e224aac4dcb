"""The operators at the end of a detector, beside onnxruntime on two threads.

    python -m benchmarks.detection [CASE...] [--count N] [--backend ID] [--json]

Each case is one node with sizes that a published detector has. Every run gets other data, so a
result's size changes from run to run. The first run, which compiles, is shown apart.
The exit status is 1 if a figure is over its limit.
"""

import sys

import numpy as np

from benchmarks import cases, nodes
from benchmarks.nodes import normal

LIMIT = 1.2
COUNT = 200


def boxes(random, count, side, largest):
    corners = random.uniform(0, side - largest, (count, 2))
    return np.hstack([corners, corners + random.uniform(8, largest, (count, 2))]).astype(np.float32)


def suppression(count, classes, most, least, skew):
    """With a `skew` above 1, few scores are high."""

    def inputs(random):
        scores = random.random((1, classes, count), np.float32) ** skew
        limits = [np.int64([most]), np.float32([0.5]), *([np.float32([least])] if least else [])]
        return [boxes(random, count, 640, 200)[None], scores], limits

    return "NonMaxSuppression", inputs, {}


def top_k(shape, k, axis):
    return "TopK", lambda random: ([normal(random, shape)], [np.int64([k])]), {"axis": axis}


def roi_align(count, **attributes):
    def inputs(random):
        regions = boxes(random, count, 800, 400), np.zeros(count, np.int64)
        return [normal(random, (1, 256, 50, 68)), *regions], []

    bins = {"output_height": 7, "output_width": 7, "spatial_scale": 1 / 16}
    return "RoiAlign", inputs, bins | attributes


def non_zero(shape, share):
    return "NonZero", lambda random: ([random.random(shape) < share], []), {}


def compress(shape, share):
    def inputs(random):
        return [normal(random, shape), random.random(shape[0]) < share], []

    return "Compress", inputs, {"axis": 0}


def einsum(equation, *shapes):
    return (
        "Einsum",
        lambda random: ([normal(random, s) for s in shapes], []),
        {"equation": equation},
    )


NODES = {
    "suppression/yolo": suppression(8400, 80, 100, 0.25, 400),
    "suppression/crowded": suppression(8400, 80, 100, 0.25, 8),
    "suppression/proposals": suppression(4000, 1, 2**62, None, 1),
    "suppression/few": suppression(1000, 1, 100, 0.25, 1),
    "topk/channels": top_k((1, 80, 8400), 5, 1),
    "topk/pixels": top_k((1, 21, 256, 256), 1, 1),
    "topk/rows": top_k((8400, 80), 3, -1),
    "topk/queries": top_k((1, 24_000), 300, -1),
    "topk/proposals": top_k((1, 160_000), 1000, -1),
    "roialign/default": roi_align(300),
    "roialign/two-samples": roi_align(300, sampling_ratio=2),
    "roialign/few": roi_align(4),
    "nonzero/sparse": non_zero((8400, 80), 0.002),
    "nonzero/dense": non_zero((1, 512, 512), 0.5),
    "compress/rows": compress((25_200, 85), 0.1),
    "einsum/classes": einsum("bchw,bkc->bkhw", (1, 512, 40, 40), (1, 80, 512)),
    "einsum/heads": einsum("bhqd,bhkd->bhqk", (1, 8, 300, 32), (1, 8, 300, 32)),
}
CASES = nodes.timed_cases(NODES, LIMIT, COUNT)

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
