"""A bar chart of ratios to a peer, as an SVG."""

from html import escape

WIDTH, LABELS, ROW, MARGIN = 760, 250, 22, 14
FASTER, SLOWER, INK, PAPER = "#1f6f8b", "#c8553d", "#222", "#fff"


def chart(groups):
    """`groups` maps a heading to rows of a label and a ratio. The line at 1 is the peer."""
    longest = max(1.0, *(ratio for rows in groups.values() for _, ratio in rows))
    scale = (WIDTH - LABELS - 4 * MARGIN) / longest
    shapes, y = [], MARGIN
    for heading, rows in groups.items():
        shapes.append(_text(MARGIN, y + 14, heading, 'font-weight="bold"'))
        top = y = y + ROW + 2
        for label, ratio in rows:
            colour, length = FASTER if ratio <= 1 else SLOWER, ratio * scale
            shapes += [
                _text(LABELS - 8, y + 13, label, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="17" fill="{colour}"/>',
                _text(
                    LABELS + length - 5,
                    y + 13,
                    f"{ratio:.2f}×",
                    f'text-anchor="end" fill="{PAPER}"',
                ),
            ]
            y += ROW
        x = LABELS + scale
        shapes.append(f'<path d="M{x:.1f} {top - 4}V{y}" stroke="{INK}" stroke-dasharray="3 3"/>')
        shapes.append(_text(x, top - 9, "peer", 'text-anchor="middle"'))
        y += MARGIN
    size = f'width="{WIDTH}" height="{y}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>',
        f'<rect {size} fill="{PAPER}"/>',
    ]
    return "\n".join([*lines, *shapes, "</svg>\n"])


def _text(x, y, text, attributes):
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
