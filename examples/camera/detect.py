"""Find a face in each frame that producer.py lends, without copying the frame.

    python examples/camera/detect.py SOCKET YUNET.onnx [BACKEND]

The model is onnx/yunet_n_320_320.onnx of github.com/ShiqiYu/libfacedetection.train.
"""

import json
import os
import socket
import sys

import numpy as np

import moorage
from moorage.memory import Block, MemorySource

SIDE = 320
CELLS = (8, 16, 32)
"""YuNet looks through three grids, whose cells have this many pixels of its input."""


def best_face(outputs, frame):
    """The score of the likeliest face, and its left, top, right and bottom in the frame."""
    return max(best_on_grid(outputs, cell, frame) for cell in CELLS)


def best_on_grid(outputs, cell, frame):
    with (
        outputs[f"cls_{cell}"].map() as is_face,
        outputs[f"obj_{cell}"].map() as is_object,
        outputs[f"bbox_{cell}"].map() as boxes,
    ):
        scores = np.sqrt(is_face * is_object).ravel()
        best = scores.argmax()
        row, column = divmod(best, SIDE // cell)
        centre, size = boxes[0, best, :2] + (column, row), np.exp(boxes[0, best, 2:])
    corners = np.array([centre - size / 2, centre + size / 2]) * cell / SIDE
    return float(scores[best]), (corners * (frame.width, frame.height)).round().ravel().tolist()


def receive_ring(camera):
    message, fds, _, _ = socket.recv_fds(camera, 4096, 64)
    hello = json.loads(message)
    frame = moorage.Frame("nv12", **hello["layout"], order="bgr")
    blocks = [Block.from_fd(fd, frame.nbytes, MemorySource[hello["source"]]) for fd in fds]
    for fd in fds:
        os.close(fd)  # each block has its own
    return frame, blocks


def main(path, model, backend="cpu"):
    camera = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with camera, moorage.Runtime() as runtime:
        camera.connect(path)
        frame, ring = receive_ring(camera)
        network = runtime.load(model, backends=[backend], frames={"input": frame}, strict=True)
        bindings = [network.bind({"input": block}, copy=False) for block in ring]
        while index := camera.recv(1):
            binding = bindings[index[0]]
            binding.run()
            camera.send(index)
            score, box = best_face(binding.outputs, frame)
            print(json.dumps({"buffer": index[0], "score": round(score, 3), "box": box}))
        print(network.report(), file=sys.stderr)
        print(f"The frames were {ring[0].source.name} memory.", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
