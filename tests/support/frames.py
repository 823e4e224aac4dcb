"""Camera frames of random pixels, and what OpenCV makes of them."""

import cv2
import numpy as np

from moorage.graph.frames import Frame

_PACKED = {
    "yuyv422": (2, cv2.COLOR_YUV2RGB_YUYV),
    "rgb24": (3, None),
    "bgr24": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "gray": (1, cv2.COLOR_GRAY2RGB),
}
_PLANAR = {"nv12": cv2.COLOR_YUV2RGB_NV12, "yuv420p": cv2.COLOR_YUV2RGB_I420}


def random_planes(name, width, height):
    """Each plane as rows of bytes. The YUV formats need even sizes, as OpenCV does."""
    if name in _PACKED:
        shapes = [(height, width * _PACKED[name][0])]
    elif name == "nv12":
        shapes = [(height, width), (height // 2, width)]
    else:
        shapes = [(height, width), *[(height // 2, width // 2)] * 2]
    random = np.random.default_rng(0)
    return [random.integers(0, 256, shape, np.uint8) for shape in shapes]


def padded_frame(name, width, planes, **options):
    """A `Frame` and its buffer, with odd padding after each row and before each plane."""
    parts, strides, offsets = [], [], []
    for plane in planes:
        rows = np.pad(plane, ((0, 0), (0, 5 + 2 * len(strides))), constant_values=255)
        parts.append(np.full(3, 255, np.uint8))
        offsets.append(sum(map(len, parts)))
        strides.append(rows.shape[1])
        parts.append(rows.ravel())
    frame = Frame(name, width, len(planes[0]), stride=strides, offsets=offsets, **options)
    return frame, np.concatenate(parts)


def opencv_rgb(name, width, planes):
    """The picture as [height, width, 3] bytes."""
    dense = np.concatenate([plane.ravel() for plane in planes])
    if name in _PLANAR:
        return cv2.cvtColor(dense.reshape(-1, width), _PLANAR[name])
    depth, conversion = _PACKED[name]
    pixels = dense.reshape(-1, width, depth)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
