"""A stand-in for a camera: it pans over a portrait, and lends each frame as a file descriptor.

    python examples/camera/producer.py SOCKET [FRAMES]

The first message describes the frames and carries the ring's fds. After it, one byte names a
buffer: from here, "this one holds a new frame"; from the consumer, "I am done with this one".
"""

import json
import socket
import sys
from pathlib import Path

import numpy as np
from skimage.data import astronaut

from moorage.errors import AllocatorError
from moorage.memory import DmaHeapAllocator, HostRegion, MemfdAllocator

WIDTH, HEIGHT = 800, 600
STRIDE, ROWS = 832, 608  # as a driver pads them: rows to 64 bytes, and the plane to 16 rows
CHROMA = STRIDE * ROWS
RING = 4
PAN = 16
"""Pixels from one frame to the next."""

BT601 = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]])


def ring_allocator():
    try:
        return DmaHeapAllocator()
    except AllocatorError:  # this kernel has no dma-buf heap
        return MemfdAllocator()


def expose(block, portrait, left):
    """Draw the portrait, which is YUV, into an NV12 buffer."""
    scene = np.full((HEIGHT, WIDTH, 3), 128, np.uint8)
    scene[: len(portrait), left : left + portrait.shape[1]] = portrait
    planes = np.zeros((ROWS + HEIGHT // 2, STRIDE), np.uint8)
    planes[:HEIGHT, :WIDTH] = scene[..., 0]
    planes[ROWS:, :WIDTH] = scene[::2, ::2, 1:].reshape(-1, WIDTH)
    HostRegion(block).write(0, planes.ravel())


def serve(consumer, frames):
    allocator = ring_allocator()
    ring = [allocator.allocate(CHROMA + STRIDE * HEIGHT // 2, 64) for _ in range(RING)]
    layout = {"width": WIDTH, "height": HEIGHT, "stride": STRIDE, "offsets": [0, CHROMA]}
    hello = {"layout": layout, "source": allocator.source.name}
    socket.send_fds(consumer, [json.dumps(hello).encode()], [block.fd for block in ring])

    portrait = (astronaut() @ BT601.T / 255 + [16, 128, 128]).round().astype(np.uint8)
    for number in range(frames):
        free = bytes([number]) if number < RING else consumer.recv(1)
        if not free:
            return
        expose(ring[free[0]], portrait, number * PAN % (WIDTH - portrait.shape[1]))
        consumer.send(free)
    consumer.shutdown(socket.SHUT_WR)
    while consumer.recv(1):  # the buffers that are still out
        pass


def main(path, frames=12):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        try:
            listener.listen()
            print(f"Waiting for a consumer at {path}", flush=True)
            with listener.accept()[0] as consumer:
                serve(consumer, int(frames))
        finally:
            Path(path).unlink()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
