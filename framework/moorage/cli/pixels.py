"""The picture in an image file as a viewer shows it: upright, opaque, and from 0 to 255."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from moorage.cli.console import print_notice
from moorage.errors import InputError
from moorage.graph.values import Array

_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of TIFF's tags
_MIN_PEAK = 16
"""Floats that pass 1 and stay below this may be a bright picture in 0..1, or a dark one."""
_NEARLY_WHITE = 240


def read_pixels(path: Path, channels: int, size: tuple[int, int] | None) -> Array:
    """[height, width, channels], stretched to `size`. Deep samples keep their precision."""
    name = repr(str(path))
    try:
        with Image.open(path) as opened:
            image = _flattened(opened, name)
            if image.mode != "F":
                image = image.convert("L" if channels == 1 else "RGB")
    except InputError:
        raise
    except (OSError, EOFError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is no .npy, .npz, .pb or image file: {error}.") from None
    pixels = np.atleast_3d(np.asarray(image.resize(size or image.size, Image.Resampling.BILINEAR)))
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels))


def _flattened(opened: Image.Image, name: str) -> Image.Image:
    """An image of 8-bit samples, or of grey floats from 0 to 255."""
    if getattr(opened, "is_animated", False) and opened.format != "MPO":  # a photo and its preview
        print_notice("Note", f"{name} holds several pictures. Only the first is used.")
    tags = dict(getattr(opened, "tag_v2", {}))
    image = ImageOps.exif_transpose(opened)
    if image.mode == "L" and _SIGNED in tags.get(SAMPLEFORMAT, ()):
        _expect_bytes(np.asarray(image).view(np.int8), name)
    if image.mode == "F" or image.mode.startswith("I"):
        samples = np.asarray(image)
        grey = samples * (255 / _white(samples, opened.format, tags, name))
        if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:  # Pillow turns only 8-bit ones
            grey = 255 - grey
        if "transparency" in image.info:
            grey = _on_background(grey, samples != image.info["transparency"], name)
        return Image.fromarray(grey.clip(0, 255).astype(np.float32))
    if image.has_transparency_data:
        layers = np.asarray(image.convert("RGBA"))
        colours = _on_background(layers[..., :3], layers[..., 3:] / np.float32(255), name)
        return Image.fromarray(np.rint(colours).astype(np.uint8))
    return image


def _white(samples: Array, file_format: str | None, tags: dict[int, Any], name: str) -> float:
    """The sample that stands for full brightness."""
    if samples.dtype.kind == "u" or (samples.dtype.kind == "i" and file_format in ("PNG", "PPM")):
        bits = tags.get(BITSPERSAMPLE, (16,))[0]  # Pillow stretches a PGM's own range to 16 bits
        return float(2**bits - 1)
    if samples.dtype.kind == "f" and samples.min() >= -1e-3 and samples.max() < _MIN_PEAK:
        if samples.max() > 1 + 1e-3:
            raise _no_range(samples, name)
        return 1
    _expect_bytes(samples, name)
    return 255


def _expect_bytes(samples: Array, name: str) -> None:
    if not 0 <= samples.min() <= samples.max() <= 255:
        raise _no_range(samples, name)


def _no_range(samples: Array, name: str) -> InputError:
    return InputError(
        f"{name} has {samples.dtype.name} values from {samples.min():g} to {samples.max():g}, and "
        "does not say which are black and white. Save it with 8 or 16 bits, or as an .npy file."
    )


def _on_background(colours: Array, opacity: Array, name: str) -> Array:
    """On white, or on black if the picture would not show on white."""
    if opacity.min() == 1:
        return colours
    on_black: Array = colours * opacity
    on_white: Array = on_black + np.float32(255) * (1 - opacity)
    vanishes = on_white.min() >= _NEARLY_WHITE and on_black.max() > 255 - _NEARLY_WHITE
    print_notice(
        "Note", f"What is transparent in {name} is made {'black' if vanishes else 'white'}."
    )
    return on_black if vanishes else on_white
