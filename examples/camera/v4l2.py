"""Run a model on a V4L2 camera's frames, straight from the driver's buffers.

    python examples/camera/v4l2.py /dev/video0 MODEL.onnx [FOURCC [BACKEND]]

The structs are those of linux/videodev2.h.
"""

import ctypes
import fcntl
import itertools
import os
import select
import sys
from ctypes import POINTER, Structure, Union, c_int32, c_long, c_uint8, c_uint16, c_uint32, c_ulong

import numpy as np

import moorage
from moorage.memory import Block, MemorySource

FORMATS = {
    "NV12": "nv12",
    "NM12": "nv12",  # V4L2_PIX_FMT_NV12M: each plane has a buffer of its own
    "YU12": "yuv420p",
    "YM12": "yuv420p",  # and so in V4L2_PIX_FMT_YUV420M
    "YUYV": "yuyv422",
    "RGB3": "rgb24",
    "BGR3": "bgr24",
    "GREY": "gray",
}
CAPTURE, CAPTURE_MPLANE, MEMORY_MMAP, MAX_PLANES = 1, 9, 1, 8
CAN_CAPTURE_MPLANE, HAS_DEVICE_CAPS, SPOILT = 0x1000, 0x80000000, 0x40
COLORSPACE_REC709, COLORSPACE_JPEG, ENCODING_709, FULL_RANGE = 3, 7, 2, 1


def words(names):
    return [(name, c_uint32) for name in names.split()]


class Capability(Structure):
    _fields_ = (("names", c_uint8 * 80), *words("version capabilities device_caps r0 r1 r2"))


class PixFormat(Structure):
    _fields_ = words(
        "width height pixelformat field bytesperline sizeimage colorspace priv flags ycbcr_enc "
        "quantization xfer_func"
    )


class PlaneFormat(Structure):
    _fields_ = (*words("sizeimage bytesperline"), ("reserved", c_uint16 * 6))


class PixFormatMplane(Structure):
    _fields_ = (
        *words("width height pixelformat field colorspace"),
        ("plane_fmt", PlaneFormat * MAX_PLANES),
        *((name, c_uint8) for name in ("num_planes", "flags", "ycbcr_enc", "quantization")),
    )


class AnyFormat(Union):
    _fields_ = (
        ("pix", PixFormat),
        ("pix_mp", PixFormatMplane),
        ("raw_data", c_uint8 * 200),
        ("alignment", c_ulong),
    )


class Format(Structure):
    _fields_ = (("type", c_uint32), ("fmt", AnyFormat))


class RequestBuffers(Structure):
    _fields_ = words("count type memory capabilities flags")


class ExportBuffer(Structure):
    _fields_ = (*words("type index plane flags"), ("fd", c_int32), ("reserved", c_uint32 * 11))


class Plane(Structure):
    _fields_ = (
        *words("bytesused length"),
        ("m", c_ulong),
        ("data_offset", c_uint32),
        ("reserved", c_uint32 * 11),
    )


class Buffer(Structure):
    _fields_ = (
        *words("index type bytesused flags field"),
        ("timestamp", c_long * 2),
        ("timecode", c_uint32 * 4),
        *words("sequence memory"),
        ("planes", POINTER(Plane)),
        *words("length reserved2 request_fd"),
    )


WRITE, READ = 1, 2
QUERYCAP, STREAMON = (0, READ), (18, WRITE)
S_FMT, REQBUFS, QBUF, EXPBUF, DQBUF = ((number, READ | WRITE) for number in (5, 8, 15, 16, 17))


class Camera:
    """A capture device, single-planar or multi-planar, whose buffers are exported as dma-bufs."""

    def __init__(self, path, fourcc, width, height, count=4):
        self._fd, self._ring, self._blocks = os.open(path, os.O_RDWR), [], {}
        try:
            can = self._ask(QUERYCAP, Capability())
            caps = can.device_caps if can.capabilities & HAS_DEVICE_CAPS else can.capabilities
            # Such a driver refuses the other type, even for a format with one plane.
            self._type = CAPTURE_MPLANE if caps & CAN_CAPTURE_MPLANE else CAPTURE
            self.layout, planes = self._set_format(fourcc, width, height)
            """The arguments of `moorage.Frame` that describe its frames."""
            granted = self._ask(REQBUFS, RequestBuffers(count, self._type, MEMORY_MMAP)).count
            for index in range(granted):
                self._ring.append([self._export(index, plane) for plane in range(planes)])
        except BaseException:
            self.close()
            raise

    def frames(self):
        """Each filled buffer, as a tuple of blocks. The driver gets it back at the next step."""
        for index in range(len(self._ring)):
            self._ask(QBUF, self._buffer(index))
        self._ask(STREAMON, c_uint32(self._type))
        while True:
            if not select.select([self._fd], [], [], 30)[0]:
                raise TimeoutError("The camera sends no frames.")
            filled = self._ask(DQBUF, self._buffer())
            if not filled.flags & SPOILT:
                yield self._blocks_of(filled)
            self._ask(QBUF, self._buffer(filled.index))

    def close(self):
        for block in itertools.chain(*self._ring, *self._blocks.values()):
            block.close()
        os.close(self._fd)

    def _set_format(self, fourcc, width, height):
        request, code = Format(self._type), int.from_bytes(fourcc.encode(), "little")
        pixels = request.fmt.pix if self._type == CAPTURE else request.fmt.pix_mp
        pixels.width, pixels.height, pixels.pixelformat = width, height, code
        self._ask(S_FMT, request)  # the driver may choose another size, or another format
        if pixels.pixelformat != code or fourcc not in FORMATS:
            raise ValueError(f"The camera, or this example, does not have the format {fourcc}.")
        planes = [pixels] if self._type == CAPTURE else pixels.plane_fmt[: pixels.num_planes]
        # An encoding or a range of 0 follows from the colour space.
        bt709 = pixels.ycbcr_enc == ENCODING_709
        bt709 |= not pixels.ycbcr_enc and pixels.colorspace == COLORSPACE_REC709
        full = pixels.quantization == FULL_RANGE
        full |= not pixels.quantization and pixels.colorspace == COLORSPACE_JPEG
        layout = {
            "format": FORMATS[fourcc],
            "width": pixels.width,
            "height": pixels.height,
            "stride": [plane.bytesperline for plane in planes],
            "separate": len(planes) > 1,
            "matrix": "bt709" if bt709 else "bt601",
            "range": "full" if full else "limited",
        }
        return layout, len(planes)

    def _export(self, index, plane):
        fd = self._ask(EXPBUF, ExportBuffer(self._type, index, plane, os.O_CLOEXEC)).fd
        try:
            return Block.from_fd(fd, os.lseek(fd, 0, os.SEEK_END), MemorySource.DMA_BUF)
        finally:
            os.close(fd)  # the block has its own

    def _blocks_of(self, filled):
        """A multi-planar driver may put a header before the pixels, and says so only now."""
        wholes = self._ring[filled.index]
        if self._type == CAPTURE:
            return tuple(wholes)
        starts = [plane.data_offset for plane in filled.planes[: len(wholes)]]
        if (key := (filled.index, *starts)) not in self._blocks:
            self._blocks[key] = tuple(
                Block.from_fd(whole.fd, whole.size - start, whole.source, start)
                for whole, start in zip(wholes, starts, strict=True)
            )
        return self._blocks[key]

    def _buffer(self, index=0):
        buffer = Buffer(index, self._type, memory=MEMORY_MMAP)
        if self._type == CAPTURE_MPLANE:
            buffer.planes, buffer.length = (Plane * MAX_PLANES)(), MAX_PLANES
        return buffer

    def _ask(self, request, argument):
        number, direction = request
        code = direction << 30 | ctypes.sizeof(argument) << 16 | ord("V") << 8 | number
        fcntl.ioctl(self._fd, code, argument)
        return argument


def results(camera, network, name):
    """For each frame, its blocks and the network's outputs. Each buffer is bound once."""
    bindings = {}
    for blocks in camera.frames():
        if blocks not in bindings:
            frame = blocks if len(blocks) > 1 else blocks[0]
            bindings[blocks] = network.bind({name: frame}, copy=False)
        bindings[blocks].run()
        yield blocks, bindings[blocks].outputs


def main(device, model, fourcc="NV12", backend="cpu"):
    camera = Camera(device, fourcc, 640, 480)
    with moorage.Runtime() as runtime:
        with runtime.load(model, backends=[backend]) as plain:
            (name,) = plain.inputs
        frame = moorage.Frame(**camera.layout, scale=1 / 255)
        network = runtime.load(model, backends=[backend], frames={name: frame})
        for _, outputs in itertools.islice(results(camera, network, name), 10):
            print({output: int(np.asarray(scores).argmax()) for output, scores in outputs.items()})
    camera.close()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
