"""The operators at the end of a detector, beside onnxruntime on two threads.

    python -m benchmarks.detection [CASE...] [--count N] [--backend ID] [--json]

Each case is one node with sizes that a published detector has. Every run gets other data, so a
result's size changes from run to run. The first run, which compiles, is shown apart.
The exit status is 1 if a figure is over its limit.
"""

import functools
import sys

import numpy as np
from onnx import helper, numpy_helper

from benchmarks import cases, streams
from benchmarks.cpu import difference

LIMIT = 1.2
COUNT = 200
SAMPLES = 4
"""How many different inputs the runs take turns with."""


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


def normal(random, shape):
    return random.standard_normal(shape, np.float32)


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


def model_of(op, fed, constants, attributes):
    def described(name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    stored = [numpy_helper.from_array(array, f"c{at}") for at, array in enumerate(constants)]
    inputs = [described(f"x{at}", array) for at, array in enumerate(fed)]
    results = ["y", "indices"] if op == "TopK" else ["y"]
    node = helper.make_node(op, [each.name for each in inputs + stored], results, **attributes)
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph([node], op, inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def timed(name, runtime, given):
    (op, inputs, attributes), random = NODES[name], np.random.default_rng(0)
    samples = [inputs(random) for _ in range(SAMPLES)]
    model = model_of(op, *samples[0], attributes).SerializeToString()
    feeds = [{f"x{at}": array for at, array in enumerate(fed)} for fed, _ in samples]

    def work(run):
        return (run(feeds[turn % SAMPLES]) for turn in range(given.count or COUNT))

    with runtime.load(model, backends=[given.backend]) as network:
        ours, theirs = streams.Side(network.run), streams.peer(model)
        pairs = streams.in_turns((ours, theirs), work)
        error = max(difference(a.values(), b.values()) for a, b in pairs)
    shapes = " and ".join("×".join(map(str, array.shape)) for array in samples[0][0][:2])
    title = f"{op} of {shapes} ({name.partition('/')[2]})"
    return streams.row(title, ours.times, theirs.times, LIMIT, error)


CASES = {name: functools.partial(timed, name) for name in NODES}

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
