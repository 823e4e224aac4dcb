"""A padded 1280x720 NV12 frame to YuNet's outputs, beside OpenCV followed by onnxruntime.

    python -m benchmarks.camera [--json] [--threads N] [--model YUNET.onnx]

The figure is a ratio of medians, Moorage's over the fastest of four OpenCV pipelines. The exit
status is 1 if it is over its limit.
"""

import argparse
import json
import os
import sys
from functools import partial
from itertools import product

import cv2
import numpy as np
import onnxruntime
from skimage.data import astronaut

import moorage
from benchmarks.cpu import PUBLIC, difference, interleaved

WIDTH, HEIGHT, STRIDE = 1280, 720, 1344
SIZE = (320, 320)
LIMIT = 0.8
TOLERANCE = 0.05
"""OpenCV rounds to bytes after each step, and the network magnifies that."""


def nv12_frame():
    planar = cv2.cvtColor(cv2.resize(astronaut(), (WIDTH, HEIGHT)), cv2.COLOR_RGB2YUV_I420)
    rows = np.zeros((HEIGHT * 3 // 2, STRIDE), np.uint8)
    rows[:HEIGHT, :WIDTH] = planar[:HEIGHT]
    rows[HEIGHT:, :WIDTH] = planar[HEIGHT:].reshape(2, -1).T.reshape(-1, WIDTH)
    return rows


def by_blob(picture):
    return cv2.dnn.blobFromImage(picture, size=SIZE)


def by_numpy(picture):
    return cv2.resize(picture, SIZE).transpose(2, 0, 1)[None].astype(np.float32, order="C")


def peer(session, rows, to_tensor, threads):
    if cv2.getNumThreads() != threads:
        cv2.setNumThreads(threads)
    picture = cv2.cvtColor(rows[:, :WIDTH], cv2.COLOR_YUV2BGR_NV12)
    return session.run(None, {"input": to_tensor(picture)})


def measure(model, threads, rounds):
    """The seconds of Moorage and of its peer, and how far apart their outputs are."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    rows = nv12_frame()
    # OpenCV may do better on one thread, where it does not compete with onnxruntime's.
    ways = product((by_blob, by_numpy), {1, threads})
    peers = [partial(peer, session, rows, *way) for way in ways]
    frame = moorage.Frame("nv12", WIDTH, HEIGHT, stride=STRIDE, order="bgr")
    with moorage.Runtime(options={"cpu": {"threads": threads}}) as runtime:
        network = runtime.load(model, backends=["cpu"], frames={"input": frame}, strict=True)
        binding = network.bind({"input": rows.ravel()}, copy=False)
        ours, *theirs = interleaved([binding.run, *peers], rounds)
        error = difference(map(np.asarray, binding.outputs.values()), peers[-1]())
    return ours, min(theirs), error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--model", default=PUBLIC / "yunet.onnx")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    ours, theirs, error = measure(arguments.model, arguments.threads, arguments.rounds)
    missed = ours / theirs > LIMIT or not error < TOLERANCE
    figures = {"moorage_ms": 1e3 * ours, "peer_ms": 1e3 * theirs, "ratio": ours / theirs}
    line = (
        f"Moorage {1e3 * ours:.2f} ms, OpenCV and onnxruntime {1e3 * theirs:.2f} ms: "
        f"{ours / theirs:.2f}× of at most {LIMIT}, error {error:.0e}" + "  MISSED" * missed
    )
    print(json.dumps(figures | {"limit": LIMIT, "error": error}) if arguments.json else line)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
