"""Where a sliding window finds its input."""

from __future__ import annotations

from typing import NamedTuple

from moorage.plugins.compiler import Convolution, Pool
from moorage.plugins.sizes import known


class Geometry(NamedTuple):
    """Sizes count pixels, and pitches count elements of the input."""

    height: int
    width: int
    image_pitch: int
    channel_pitch: int
    row_pitch: int
    pixel_pitch: int
    out_height: int
    out_width: int
    taps_y: int
    taps_x: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int

    @classmethod
    def of(cls, task: Convolution | Pool) -> Geometry:
        window, source = task.window, task.input
        return cls(
            *source.shape[2:],
            *source.strides,
            *task.output.shape[2:],
            *window.kernel,
            *window.strides,
            *window.dilations,
            *window.before,
        )

    @property
    def reach_y(self) -> int:
        """How many rows the windows span together, padding included."""
        return (self.out_height - 1) * self.stride_y + (self.taps_y - 1) * self.dilation_y + 1

    @property
    def reach_x(self) -> int:
        return (self.out_width - 1) * self.stride_x + (self.taps_x - 1) * self.dilation_x + 1

    @property
    def pointwise(self) -> bool:
        """Whether each window is known to be just the pixel at its output's place."""
        steps = (self.taps_y, self.taps_x, self.stride_y, self.stride_x)
        spare = (self.height - self.out_height, self.width - self.out_width, self.top, self.left)
        return steps == (1, 1, 1, 1) and all(known(size == 0) for size in spare)

    @property
    def padded(self) -> bool:
        """Whether a window may meet any padding."""
        within = (self.reach_y <= self.height) & (self.reach_x <= self.width)
        return not known(within & (self.top == 0) & (self.left == 0))


def output_pitch(task: Convolution | Pool) -> int:
    """How far apart the pixels of a channels-last output are."""
    _, channels, _, _ = task.output.shape
    image, _, row, pixel = task.output.strides
    return pixel or row or image or channels
