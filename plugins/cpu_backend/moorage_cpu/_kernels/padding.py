"""Copies an image into scratch with a border of zeros, for a kernel that cannot skip padding."""

from dataclasses import dataclass
from typing import NamedTuple

from moorage.plugins.compiler import Launch, View
from moorage.plugins.sizes import known, maximum
from moorage_cpu._jit import gathers
from moorage_cpu._jit.builder import Builder
from moorage_cpu._kernels.geometry import Geometry
from moorage_cpu._kernels.work import Processor, Spread, arguments, launch, share

PADDED = "padded"


class _Planes(NamedTuple):
    """The arguments of `Pad`.

    Lengths count elements, so that the channels of a channels-last pixel are part of its row.
    """

    planes: int
    rows: int
    length: int
    image_pitch: int
    plane_pitch: int
    row_pitch: int
    stride: int
    padded_rows: int
    padded_length: int
    top: int
    left: int


@dataclass(frozen=True, slots=True)
class Pad:
    """The kernel that makes the padded copy."""

    adjacent: bool
    """Whether the elements of a row are."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, _Planes)
        stride = 1 if self.adjacent else a.stride
        with share(k, a, a.planes, a.padded_rows) as (image, plane, row):
            number = (image * a.planes + plane) * a.padded_rows + row
            target = k.buffer(1) + number * a.padded_length
            for column, mask in k.strips(0, a.padded_length):
                (target + column).store(k.filled(0), mask)
            with k.when((row - a.top).within(a.rows)):
                start = image * a.image_pitch + plane * a.plane_pitch + (row - a.top) * a.row_pitch
                for column, mask in k.strips(0, a.length):
                    values = gathers.strided(k.buffer(0) + (start + column * stride), stride, mask)
                    (target + a.left + column).store(values, mask)


def pad(image: View, old: Geometry, processor: Processor) -> tuple[Launch, Geometry]:
    """The launch that pads an image, and the copy's geometry: channels-last if the image is."""
    images, channels = image.shape[:2]
    height = maximum(old.reach_y, old.top + old.height)
    width = maximum(old.reach_x, old.left + old.width)
    interleaved = known((old.channel_pitch == 1) & (old.pixel_pitch == channels))
    pixel, stride = (channels, 1) if interleaved else (1, old.pixel_pitch)
    new = old._replace(
        height=height,
        width=width,
        image_pitch=channels * height * width,
        channel_pitch=1 if interleaved else height * width,
        row_pitch=width * pixel,
        pixel_pitch=pixel,
        top=0,
        left=0,
    )
    planes = _Planes(
        *(channels // pixel, old.height, old.width * pixel),
        *(old.image_pitch, old.channel_pitch, old.row_pitch, stride),
        *(height, width * pixel, old.top, old.left * pixel),
    )
    size = images * new.image_pitch
    work, spread = processor.spread(images * planes.planes * height, size // 3)
    buffers, scratch = (image.buffer, PADDED), {PADDED: 4 * size}
    return launch(Pad(known(stride == 1)), work, buffers, spread, planes, temporaries=scratch), new
