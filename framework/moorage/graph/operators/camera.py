"""The operator that converts, resizes and normalises a camera's frame.

Pixels are rounded to bytes after the conversion and after the resizing, as they are in the OpenCV
pipelines that models are trained with.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moorage.errors import InputError
from moorage.graph.formula import INDEX
from moorage.graph.frames import FORMATS, LUMA_WEIGHTS, Component, Frame, explicit, listed
from moorage.graph.operators.builder import Builder, Operand
from moorage.graph.operators.definition import DTYPES, operator
from moorage.graph.operators.resize import between
from moorage.graph.operators.terms import (
    FLOAT32,
    INT32,
    Index,
    Term,
    call,
    clamp,
    const,
    maximum,
    saturated,
    total,
    where,
)
from moorage.graph.values import PRIVATE_DOMAIN


class Tap(NamedTuple):
    """The source position `step * at + offset`, kept apart so that halving it can stay affine."""

    at: Term
    step: int = 1
    offset: int = 0

    def within(self, share: int) -> Term:
        """The position in a plane where `share` pixels, 1 or 2, have one sample."""
        if self.step % share:
            return call("shr", self.at * self.step + self.offset, 1)
        return self.at * (self.step // share) + self.offset // share


Colour = Sequence[Term]
Sampler = Callable[[Term, Callable[[Tap], Colour]], Colour]
"""From an output position, and the colour at any source position, to the blended colour."""

_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}
_BITS = 20
"""Colours are converted in fixed point, so that every device gives the same bytes."""


def _frame(op: Builder) -> Frame:
    given = op.node.attributes
    fields = {field.name: given.get(field.name) for field in dataclasses.fields(Frame)}
    fields["separate"] = bool(fields["separate"])
    try:
        return explicit(Frame(**fields))  # type: ignore[arg-type]
    except InputError as error:
        op.refuse(str(error).rstrip("."))


def _sample(raw: Sequence[Operand], frame: Frame, part: Component, row: Tap, column: Tap) -> Term:
    line = row.within(FORMATS[frame.format].planes[part.plane].down)
    start = line * listed(frame.stride)[part.plane] + listed(frame.offsets)[part.plane] + part.first
    buffer = raw[part.plane if frame.separate else 0]
    return buffer[start + column.within(part.across) * part.step].to(INT32)


def _coefficients(frame: Frame) -> tuple[float, float, float, float, float]:
    """Y's gain; then V's share in red and in green, and U's in green and in blue."""
    if (frame.matrix, frame.range) == ("bt601", "limited"):
        return 1.164, 1.596, -0.813, -0.391, 2.018  # The customary roundings, which OpenCV has.
    luma, chroma = (255 / 219, 255 / 224) if frame.range == "limited" else (1, 1)
    red, blue = LUMA_WEIGHTS[frame.matrix]
    to_red, to_blue, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    return luma, to_red, -to_red * red / green, -to_blue * blue / green, to_blue


def _fixed(numbers: Sequence[float]) -> list[int]:
    return [int(number * 2**_BITS) for number in numbers]


def _byte(value: Term) -> Term:
    """The byte that is nearest to a fixed-point number."""
    return call("shr", clamp(value + 2 ** (_BITS - 1), 0, 255 << _BITS), _BITS)


def _from_yuv(frame: Frame, y: Term, u: Term, v: Term) -> tuple[Term, Colour]:
    """Brightness, and R, G and B, in fixed point."""
    gain, v_red, v_green, u_green, u_blue = _fixed(_coefficients(frame))
    y = (maximum(y - 16, 0) if frame.range == "limited" else y) * gain
    u, v = u - 128, v - 128
    return y, (y + v * v_red, y + v * v_green + u * u_green, y + u * u_blue)


def _colour(raw: Sequence[Operand], frame: Frame, channels: int, row: Tap, column: Tap) -> Colour:
    """One pixel of the frame: R, G and B, or brightness."""
    layout = FORMATS[frame.format]
    colour = [_sample(raw, frame, part, row, column) for part in layout.components]
    if layout.yuv:
        brightness, primaries = _from_yuv(frame, *colour)
        colour = [_byte(value) for value in (primaries if channels == 3 else [brightness])]
    elif len(colour) > channels:
        red, blue = LUMA_WEIGHTS[frame.matrix]
        colour = [_byte(total(map(Term.__mul__, colour, _fixed((red, 1 - red - blue, blue)))))]
    return [value.to(FLOAT32) for value in colour]


def _regular(ratio: int) -> Sampler:
    """At a whole ratio, each output lies on one source position or midway between two."""

    def blend(position: Term, colour: Callable[[Tap], Colour]) -> Colour:
        middle = colour(Tap(position, ratio, ratio // 2))
        if ratio % 2:
            return middle
        before = colour(Tap(position, ratio, ratio // 2 - 1))
        return [(a + b) * 0.5 for a, b in zip(before, middle, strict=True)]

    return blend


def _sampler(op: Builder, label: str, source: int, target: int) -> Sampler:
    if target and source % target == 0:
        return _regular(source // target)

    def taps(index: Index) -> tuple[Term, Term, Term]:
        return between((index[0].to(FLOAT32) + 0.5) * (source / target) - 0.5, source)

    # Tables, so that the loop over pixels does no arithmetic on coordinates.
    lows = op.temporary(f"{label}.low", INT32, (target,), lambda index: taps(index)[0])
    highs = op.temporary(f"{label}.high", INT32, (target,), lambda index: taps(index)[1])
    weights = op.temporary(f"{label}.weight", FLOAT32, (target,), lambda index: taps(index)[2])

    def blend(position: Term, colour: Callable[[Tap], Colour]) -> Colour:
        low, high = (colour(Tap(table[position].to(INDEX))) for table in (lows, highs))
        return [a + (b - a) * weights[position] for a, b in zip(low, high, strict=True)]

    return blend


def _for_channel(channel: Term, values: Sequence[float]) -> Term:
    result = const(values[0], FLOAT32)
    for position, value in enumerate(values[1:], 1):
        result = where(channel.eq(position), value, result)
    return result


@operator("ReadFrame", "I*", domain=PRIVATE_DOMAIN, choices={"dtype": _DTYPES, "axis": (-3, -1)})
def read_frame(op: Builder) -> None:
    frame, shape, last = _frame(op), op.ints("shape"), op.integer("axis") == -1
    sizes, dtype = frame.buffer_sizes, _DTYPES[op.text("dtype")]
    op.require(len(op.node.inputs) == len(sizes), f"it must have {len(sizes)} input(s)")
    raw = [op.shaped(position, (size,)) for position, size in enumerate(sizes)]
    op.require(len(shape) >= 3 and dtype.kind != "b", "its result is not an image")
    height, width, channels = shape[-3:] if last else (*shape[-2:], shape[-3])
    op.require(channels in (1, 3), "its result must have 1 or 3 channels")
    rows = _sampler(op, "rows", frame.height, height)
    columns = _sampler(op, "columns", frame.width, width)

    def packed(index: Index) -> Term:
        """A formula stores one number, so a pixel's channels travel as the bytes of one."""

        def along(row: Tap) -> Colour:
            return columns(index[1], lambda column: _colour(raw, frame, channels, row, column))

        colour = [(value + 0.5).to(INT32) for value in rows(index[0], along)]
        ordered = colour[::-1] if frame.order == "bgr" else colour
        return total(value * 256**place for place, value in enumerate(ordered))

    def element(index: Index) -> Term:
        row, column, channel = index[-3:] if last else (*index[-2:], index[-3])
        pixel = pixels[row, column]
        if channels == 3 and frame.format != "gray":
            pixel = call("shr", pixel, channel.to(INT32) * 8) & 255
        mean, scale = (_for_channel(channel, listed(each)) for each in (frame.mean, frame.scale))
        value = (pixel.to(FLOAT32) - mean) * scale
        return value if dtype.kind == "f" else saturated(call("round", value), dtype)

    pixels = op.temporary("pixels", INT32, (height, width), packed)
    op.output(dtype, shape, element)
