"""However a picture is stored, the model gets that picture, or the user a message."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image

from tests.support.models import Builder

RAMP = np.linspace(0, 1, 24).reshape(4, 6)
BYTES, WORDS = np.rint(255 * RAMP).astype(np.uint8), np.rint(65535 * RAMP).astype(np.uint16)
INK = RAMP > 0.5


@pytest.fixture(params=[1, 3], ids=["grey", "colour"])
def seen(request, cli):
    """Runs a model that passes its input on, and returns how that ended and what it was given."""

    def run(file, *flags, dtype=np.float32):
        graph = Builder()
        x = graph.input("x", (1, request.param, 4, 6), dtype)
        onnx.save(graph.model(y=graph.Identity(x)), "m.onnx")
        ended = cli("run", "m.onnx", "-b", "cpu", "-i", file, "-o", "o.npy", *flags)
        return ended, np.load("o.npy")[0] if ended.status == 0 else None

    return run


def pgm(file, white):
    samples = np.rint(white * RAMP).astype(">u2" if white > 255 else "u1")
    Path(file).write_bytes(b"P5 6 4 %d\n" % white + samples.tobytes())


def turned(file):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(WORDS).copy()).save(file, exif=exif)


RAMPS = {
    "16.pgm": (lambda file: pgm(file, 65535), 0.01),
    "10.pgm": (lambda file: pgm(file, 1023), 0.2),
    "6.pgm": (lambda file: pgm(file, 63), 2.5),
    "16.png": (lambda file: Image.fromarray(WORDS).save(file), 0.01),
    "turned.png": (turned, 0.01),
    "16.tif": (lambda file: tifffile.imwrite(file, WORDS), 0.01),
    "big-endian.tif": (lambda file: tifffile.imwrite(file, WORDS, byteorder=">"), 0.01),
    "inverse.tif": (lambda file: tifffile.imwrite(file, ~WORDS, photometric="miniswhite"), 0.01),
    "inverse8.tif": (lambda file: tifffile.imwrite(file, ~BYTES, photometric="miniswhite"), 0.5),
    "rgb16.tif": (
        lambda file: tifffile.imwrite(file, np.dstack([WORDS] * 3), photometric="rgb"),
        1,
    ),
    "unit.tif": (lambda file: tifffile.imwrite(file, np.float32(RAMP)), 0.01),
    "float.tif": (lambda file: tifffile.imwrite(file, np.float32(255 * RAMP)), 0.01),
    "int32.tif": (lambda file: tifffile.imwrite(file, np.int32(BYTES)), 0.5),
    "cmyk.tif": (lambda file: Image.fromarray(BYTES).convert("CMYK").save(file), 0.5),
    "palette.gif": (lambda file: Image.fromarray(BYTES).save(file), 0.5),
    "opaque.png": (lambda file: Image.fromarray(BYTES).convert("RGBA").save(file), 0.5),
}


@pytest.mark.parametrize("file", RAMPS)
def test_a_ramp_goes_from_0_to_255(seen, file):
    write, tolerance = RAMPS[file]
    write(file)
    ended, pixels = seen(file)
    assert (ended.status, "Note" in ended.err) == (0, False), ended.err
    assert np.abs(pixels - 255 * RAMP).max() <= tolerance


def palette(file):
    image = Image.fromarray(np.uint8(INK))
    image.putpalette([0, 0, 0] * 2)
    image.save(file, transparency=0)


def layers(count, ink):
    return Image.fromarray(np.dstack([np.full_like(BYTES, ink)] * count + [BYTES]))


DRAWINGS = {
    "rgba.png": (lambda file: layers(3, 0).save(file), 255 - BYTES),
    "la.png": (lambda file: layers(1, 0).save(file), 255 - BYTES),
    "rgba.tif": (lambda file: layers(3, 0).save(file), 255 - BYTES),
    "rgba.webp": (lambda file: layers(3, 0).save(file, lossless=True), 255 - BYTES),
    "white ink.png": (lambda file: layers(3, 255).save(file), BYTES),
    "palette.png": (palette, 255 * ~INK),
    "keyed.png": (
        lambda file: Image.fromarray(np.uint8(~INK)).save(file, transparency=1),
        255 * ~INK,
    ),
    "keyed16.png": (
        lambda file: Image.fromarray(np.uint16(~INK)).save(file, transparency=1),
        255 * ~INK,
    ),
}


@pytest.mark.parametrize("file", DRAWINGS)
def test_ink_on_a_transparent_ground_shows(seen, file):
    write, expected = DRAWINGS[file]
    write(file)
    ended, pixels = seen(file)
    assert "What is transparent" in ended.err
    assert (pixels == expected).all()


@pytest.mark.parametrize(
    "samples",
    [
        np.float32(RAMP - 0.5),
        np.float32(3 * RAMP),
        np.float32(4000 * RAMP),
        np.float32(np.where(INK, np.nan, RAMP)),
        np.int16(2000 * RAMP - 1000),
        np.int8(200 * RAMP - 100),
        np.int32(WORDS),
        np.uint32(RAMP * (2**32 - 1)),
    ],
    ids=lambda samples: f"{samples.dtype} to {samples.max()}",
)
def test_a_picture_with_no_known_white_is_refused(seen, samples):
    tifffile.imwrite("x.tif", samples)
    ended, _ = seen("x.tif")
    assert ended.status == 1
    assert "which are black and white" in ended.err


def test_the_first_of_several_pages_is_used_with_a_note(seen):
    Image.fromarray(BYTES).save("x.tif", save_all=True, append_images=[Image.fromarray(~BYTES)])
    ended, pixels = seen("x.tif")
    assert "several pictures" in ended.err
    assert (pixels == BYTES).all()


def test_an_input_of_integers_is_rounded_and_never_wraps(seen):
    Image.fromarray(WORDS).save("x.png")
    assert (seen("x.png", dtype=np.uint8)[1] == BYTES).all()
    assert (seen("x.png", "--mean", "128", dtype=np.int8)[1] == np.int16(BYTES) - 128).all()
    assert "Bring them into range" in seen("x.png", dtype=np.int8)[0].err
