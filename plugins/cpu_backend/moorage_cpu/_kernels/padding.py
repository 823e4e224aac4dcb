"""Copies an image into scratch with a border of zeros, for a kernel that cannot skip padding."""

from dataclasses import dataclass
from typing import NamedTuple

from moorage.plugins.compiler import Launch, View
from moorage_cpu._jit.builder import Builder
from moorage_cpu._kernels.geometry import Geometry
from moorage_cpu._kernels.work import Machine, Spread, arguments, launch, share

PADDED = "padded"


class _Planes(NamedTuple):
    """Lengths count elements, so that the channels of a channels-last pixel are part of its row."""

    rows: int
    length: int
    padded_rows: int
    padded_length: int
    top: int
    left: int


@dataclass(frozen=True, slots=True)
class Pad:
    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, _Planes)
        with share(k, a, a.padded_rows) as (plane, row):
            target = k.buffer(1) + (plane * a.padded_rows + row) * a.padded_length
            for column, mask in k.strips(0, a.padded_length):
                (target + column).store(k.filled(0), mask)
            with k.when((row - a.top).within(a.rows)):
                source = k.buffer(0) + (plane * a.rows + row - a.top) * a.length
                for column, mask in k.strips(0, a.length):
                    (target + a.left + column).store((source + column).load(k.lanes, mask), mask)


def pad(image: View, old: Geometry, machine: Machine) -> tuple[Launch, Geometry]:
    """The launch that pads a dense image, and the geometry of the copy, in the same layout."""
    images, channels = image.shape[:2]
    height = max(old.reach_y, old.top + old.height)
    width = max(old.reach_x, old.left + old.width)
    pixel = channels if old.channel_pitch == 1 else 1
    new = old._replace(
        height=height,
        width=width,
        image_pitch=channels * height * width,
        channel_pitch=1 if old.channel_pitch == 1 else height * width,
        row_pitch=width * pixel,
        pixel_pitch=pixel,
        top=0,
        left=0,
    )
    planes = _Planes(
        old.height, old.width * pixel, height, width * pixel, old.top, old.left * pixel
    )
    size = images * new.image_pitch
    work, spread = machine.spread(size // new.row_pitch, size // 3)
    buffers = (image.buffer, PADDED)
    return launch(Pad(), work, buffers, spread, planes, temporaries={PADDED: 4 * size}), new
