"""Operators that have no kernel of their own, beside onnxruntime on two threads.

    python -m benchmarks.untuned [CASE...] [--count N] [--backend ID] [--json]

Each is one node, which runs as a generated loop nest or as a few other operators. There is no goal.
"""

import sys

import numpy as np

from benchmarks import cases, nodes
from benchmarks.nodes import normal

COUNT = 30
VOLUME, IMAGE = (1, 32, 16, 48, 48), (1, 64, 128, 128)


def node(op, *shapes, constants=(), dtype=np.float32, **attributes):
    def inputs(random):
        return [normal(random, shape).astype(dtype) for shape in shapes], list(constants)

    return op, inputs, attributes


def weights(*shape):
    return [normal(np.random.default_rng(1), shape)]


CUBE = {"kernel_shape": [2] * 3, "strides": [2] * 3}
DOUBLED = np.float32([]), np.float32([1, 1, 2, 2])
FRAMES = np.array(160), np.hanning(400).astype(np.float32)
NODES = {
    "conv/3×3×3": node("Conv", VOLUME, constants=weights(32, 32, 3, 3, 3), pads=[1] * 6),
    "transposed/2×2×2": node("ConvTranspose", VOLUME, constants=weights(32, 16, 2, 2, 2), **CUBE),
    "pool/2×2×2": node("MaxPool", VOLUME, **CUBE),
    "resize/cubic": node("Resize", IMAGE, constants=DOUBLED, mode="cubic"),
    "grid/bilinear": node("GridSample", IMAGE, (1, 128, 128, 2)),
    "lrn/5 channels": node("LRN", IMAGE, size=5),
    "cumsum/rows": node("CumSum", IMAGE, constants=[np.array(3)]),
    "stft/400 samples": node("STFT", (1, 160_000, 1), constants=FRAMES),
    "product/float64": node("MatMul", (512, 512), (512, 512), dtype=np.float64),
}
CASES = nodes.timed_cases(NODES, None, COUNT)

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
