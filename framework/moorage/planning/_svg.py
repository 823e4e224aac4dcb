"""A plan as a picture: time runs to the right, addresses run up."""

import os
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from html import escape

from moorage._files import atomic_write
from moorage.planning._buffers import Buffer
from moorage.planning._check import checked_buffers
from moorage.planning._plan import Plan, offsets_in, peak

WIDTH, HEIGHT = 960, 540
LEFT, RIGHT, TOP, BOTTOM = 76, 936, 88, 488
CHARACTER = 6.7  # the width of one in a label
INK, FAINT, PAPER, UNUSED = "#1f2933", "#616e7c", "#ffffff", "#f0f2f5"
BLUES = ("#8db8e2", "#6fa3d8", "#a9cbec", "#7fb0c9", "#9db4e6")
AMBERS = ("#f5b65a", "#f0a13a", "#f8ca84")
UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def write_svg(
    path: str | os.PathLike[str], buffers: Iterable[Buffer], plan: Plan, title: str = "Memory plan"
) -> None:
    """Draw the plan. The buffers at the peak stand out, and each has a tooltip."""
    listed = checked_buffers(buffers)
    offsets = offsets_in(plan, listed)
    solid = [buffer for buffer in listed if not buffer.is_empty]
    scale = _Scale(
        start=min((buffer.lower for buffer in solid), default=0),
        stop=max((buffer.upper for buffer in solid), default=1),
        size=plan.size or 1,
    )
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{INK}">',
        _rectangle(0, 0, WIDTH, HEIGHT, PAPER),
        _rectangle(LEFT, TOP, RIGHT - LEFT, BOTTOM - TOP, UNUSED),
        *_heading(title, len(listed), plan),
        *_legend(),
        *_axes(scale),
        *_bars(solid, offsets, scale),
        _path(f"M{LEFT} {scale.y(plan.lower_bound):.2f}H{RIGHT}", INK, dashed=True),
        "</svg>\n",
    ]
    with atomic_write(path) as file:
        file.write("\n".join(elements).encode())


@dataclass(frozen=True)
class _Scale:
    """From steps and bytes to a picture's coordinates."""

    start: int
    stop: int
    size: int

    def x(self, step: int) -> float:
        return LEFT + (RIGHT - LEFT) * (step - self.start) / (self.stop - self.start)

    def y(self, address: int) -> float:
        return BOTTOM - (BOTTOM - TOP) * address / self.size


def _heading(title: str, count: int, plan: Plan) -> Iterator[str]:
    yield _text(LEFT, 32, _shortened(title, 70), 'font-size="18" font-weight="bold"')
    summary = (
        f"{count:,} buffers in {_bytes(plan.size)}; "
        f"lower bound {_bytes(plan.lower_bound)}; waste {100 * plan.waste:.1f} %"
    )
    yield _text(LEFT, 54, summary, f'font-size="13" fill="{FAINT}"')


def _legend() -> Iterator[str]:
    for x, colour, meaning in ((LEFT, BLUES[0], "buffer"), (LEFT + 80, AMBERS[0], "at the peak")):
        yield _rectangle(x, 66, 12, 12, colour)
        yield _text(x + 18, 76, meaning)
    yield _path(f"M{LEFT + 194} 72h25", INK, dashed=True)
    yield _text(LEFT + 225, 76, "lower bound")


def _axes(scale: _Scale) -> Iterator[str]:
    stride = 1 << max(scale.size.bit_length() - 3, 0)
    for address in range(0, scale.size + 1, stride):
        y = scale.y(address)
        yield _path(f"M{LEFT} {y:.2f}h-5", FAINT)
        yield _text(LEFT - 8, y + 4, _bytes(address), f'text-anchor="end" fill="{FAINT}"')
    digits = max(len(f"{step:,}") for step in (scale.start, scale.stop))
    stride = _round_stride(scale.stop - scale.start, most=min(12, 80 // digits))
    for step in range(scale.start + -scale.start % stride, scale.stop + 1, stride):
        x = scale.x(step)
        anchor = "end" if x + digits * CHARACTER / 2 > WIDTH else "middle"
        yield _path(f"M{x:.2f} {BOTTOM}v5", FAINT)
        yield _text(x, BOTTOM + 19, f"{step:,}", f'text-anchor="{anchor}" fill="{FAINT}"')
    yield _text((LEFT + RIGHT) / 2, BOTTOM + 39, "step", f'text-anchor="middle" fill="{FAINT}"')


def _round_stride(span: int, most: int) -> int:
    strides: Iterator[int] = (digit * 10**power for power in range(21) for digit in (1, 2, 5))
    return next(stride for stride in strides if span <= most * stride)


def _bars(buffers: list[Buffer], offsets: Mapping[Hashable, int], scale: _Scale) -> Iterator[str]:
    at_peak = {buffer.id for buffer in peak(buffers).buffers}
    # The peak goes last, so that slivers do not hide it.
    for index, buffer in enumerate(sorted(buffers, key=lambda buffer: buffer.id in at_peak)):
        colours = AMBERS if buffer.id in at_peak else BLUES
        yield from _bar(buffer, offsets[buffer.id], colours[index % len(colours)], scale)


def _bar(buffer: Buffer, offset: int, colour: str, scale: _Scale) -> Iterator[str]:
    x, y = scale.x(buffer.lower), scale.y(offset + buffer.size)
    width, height = max(scale.x(buffer.upper) - x, 0.5), max(scale.y(offset) - y, 0.5)
    tooltip = (
        f"{buffer.id}: {buffer.size:,} bytes at {offset:,}, steps [{buffer.lower}, {buffer.upper})"
    )
    edge = min(width / 8, height / 8, 1.0)
    yield f'<g stroke="{PAPER}" stroke-width="{edge:.2f}"><title>{_plain(tooltip)}</title>'
    yield _rectangle(x, y, width, height, colour)
    yield from _label(str(buffer.id), x + width / 2, y + height / 2, width, height)
    yield "</g>"


def _label(name: str, x: float, y: float, width: float, height: float) -> Iterator[str]:
    """The name, along whichever side shows more of it, if enough of it fits to be of use."""
    upright = height > width and _columns(name) * CHARACTER > width - 6
    length, thickness = (height, width) if upright else (width, height)
    room = int((length - 6) / CHARACTER)
    if thickness >= 13 and room >= min(_columns(name), 14):
        style = 'stroke="none" font-family="monospace" font-size="11" text-anchor="middle"'
        turn = f' transform="rotate(-90 {x:.2f} {y:.2f})"' if upright else ""
        yield _text(x, y + 4, _shortened(name, room), style + turn)


def _rectangle(x: float, y: float, width: float, height: float, colour: str) -> str:
    box = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect {box} fill="{colour}"/>'


def _path(route: str, colour: str, dashed: bool = False) -> str:
    pattern = ' stroke-dasharray="5"' if dashed else ""
    return f'<path d="{route}" fill="none" stroke="{colour}"{pattern}/>'


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.2f}" y="{y:.2f}" {style}>{_plain(content)}</text>'


def _plain(text: str) -> str:
    """Escape markup, and replace the characters that XML forbids even when escaped."""
    return escape("".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text))


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) == "W" else 1 for character in text)


def _shortened(text: str, room: int) -> str:
    """Keep the end, where names of tensors differ."""
    if _columns(text) <= room:
        return text
    text = text[-room:]
    while _columns(text) >= room:
        text = text[1:]
    return "\N{HORIZONTAL ELLIPSIS}" + text


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{round(count / 1024**power, 2):g} {UNITS[power]}"
