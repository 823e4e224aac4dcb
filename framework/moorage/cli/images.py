"""A picture as a model's input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moorage.errors import InputError
from moorage.graph.values import Array, Tensor


@dataclass(frozen=True)
class Preparation:
    """The flags as they were typed. A value is `(pixel - mean) * scale`, pixels being 0 to 255."""

    resize: str | None = None
    mean: str = "0"
    scale: str = "1"
    order: str = "rgb"


def read_image(path: Path, tensor: Tensor, preparation: Preparation) -> Array:
    from moorage.cli.pixels import read_pixels

    channels, first, size = _geometry(tensor, preparation)
    pixels = read_pixels(path, channels, size)
    if preparation.order not in ("rgb", "bgr"):
        raise InputError(f"--order is rgb or bgr, not {preparation.order!r}.")
    pixels = pixels[..., ::-1] if preparation.order == "bgr" else pixels
    mean = _numbers("--mean", preparation.mean, channels)
    values = (pixels - mean) * _numbers("--scale", preparation.scale, channels)
    return _converted((values.transpose(2, 0, 1) if first else values)[None], tensor)


def _converted(values: Array, tensor: Tensor) -> Array:
    """In the input's dtype. An integer is rounded, and never wraps round."""
    if tensor.dtype is not None and tensor.dtype.kind in "iu":
        values, limits = np.rint(values), np.iinfo(tensor.dtype)
        if not limits.min <= values.min() <= values.max() <= limits.max:
            raise InputError(
                f"The image comes to values from {values.min():g} to {values.max():g}, and input "
                f"{tensor.name!r} is {tensor.dtype}. Bring them into range with --mean and --scale."
            )
    return np.asarray(values, tensor.dtype)


def _geometry(tensor: Tensor, preparation: Preparation) -> tuple[int, bool, tuple[int, int] | None]:
    """The channels, whether they come first, and the width and height if those are known."""
    match tensor.shape:
        case (_, 1 | 3 as channels, height, width):
            first = True
        case (_, height, width, 1 | 3 as channels):
            first = False
        case _:
            raise InputError(f"Input {tensor.name!r} is not an image: its shape is {tensor.shape}.")
    if preparation.resize is not None:
        sizes = preparation.resize.lower().split("x")
        if len(sizes) != 2 or not all(s.isdecimal() and 0 < int(s) <= 1 << 14 for s in sizes):
            raise InputError(f"--resize takes WIDTHxHEIGHT, not {preparation.resize!r}.")
        return channels, first, (int(sizes[0]), int(sizes[1]))
    known = type(width) is int and type(height) is int
    return channels, first, (width, height) if known else None  # type: ignore[return-value]


def _numbers(flag: str, text: str, channels: int) -> Array:
    try:
        fractions = (word.partition("/") for word in text.split(","))
        numbers = [float(above) / float(below or 1) for above, _, below in fractions]
    except (ValueError, ZeroDivisionError):
        numbers = []
    if len(numbers) not in (1, channels):
        raise InputError(f"{flag} takes one number or {channels}, such as 1/255, not {text!r}.")
    return np.array(numbers)
