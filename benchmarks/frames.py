"""From a 1280×720 NV12 frame to YuNet's outputs on `cpu`, beside OpenCV and onnxruntime.

    python -m benchmarks.frames [--threads N]

Both sides have the same threads. The exit status is 1 if the ratio of medians is over its limit.
"""

import argparse
import sys

import cv2
import numpy as np
import onnxruntime

import moorage
from benchmarks.cpu import PUBLIC, interleaved

WIDTH, HEIGHT, SIDE = 1280, 720, 320
LIMIT = 0.8


def peer_pipeline(model, threads):
    cv2.setNumThreads(threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would take the cores from OpenCV's, which makes the whole pipeline slower.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]

    def run(raw):
        picture = cv2.resize(cv2.cvtColor(raw, cv2.COLOR_YUV2BGR_NV12), (SIDE, SIDE))
        planes = np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32)
        return dict(zip(names, session.run(names, {"input": planes}), strict=True))

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--model", default=str(PUBLIC / "yunet.onnx"))
    arguments = parser.parse_args()
    raw = np.random.default_rng(0).integers(16, 236, (HEIGHT * 3 // 2, WIDTH), np.uint8)
    peer = peer_pipeline(arguments.model, arguments.threads)
    frames = {"input": moorage.Frame("nv12", WIDTH, HEIGHT, order="bgr")}
    with moorage.Runtime(options={"cpu": {"threads": arguments.threads}}) as runtime:
        network = runtime.load(arguments.model, backends=["cpu"], frames=frames)
        ours, theirs = network.run({"input": raw}), peer(raw)
        error = max(np.abs(ours[name] - theirs[name]).max() for name in theirs)
        contenders = [lambda: network.run({"input": raw}), lambda: peer(raw)]
        own, other = interleaved(contenders, arguments.rounds)
    print(f"Moorage {own * 1e3:.2f} ms, OpenCV and onnxruntime {other * 1e3:.2f} ms")
    print(f"ratio {own / other:.2f} (limit {LIMIT}); the outputs differ by at most {error:.3f}")
    return int(own / other > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
