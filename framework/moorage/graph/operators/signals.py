"""Windows, and the short-time Fourier transform of audio models."""

from __future__ import annotations

import math

from moorage.graph.operators.builder import Builder
from moorage.graph.operators.definition import DTYPES, BuiltIn, operator
from moorage.graph.operators.terms import FLOAT32, Index, Term, call, size, total, where, wide


def _window(name: str, *defaults: float) -> BuiltIn:
    def define(op: Builder) -> None:
        length, dtype = op.static_scalar(0), DTYPES[op.integer("output_datatype", 1)]
        period = length if op.integer("periodic", 1) else length - 1
        first, second, *rest = defaults
        weights = (op.number("alpha", first), -op.number("beta", second), *rest)

        def element(index: Index) -> Term:
            angle = index[0].to(FLOAT32) * (math.tau / size(period, FLOAT32))
            return total(call("cos", angle * k) * weight for k, weight in enumerate(weights))

        op.output(dtype, (length,), element)

    return BuiltIn(name, "X!", define, choices={"output_datatype": DTYPES})


@operator("STFT", "F X! F? X!?")
def stft(op: Builder) -> None:
    """A product with a table of sines, which suits frames of a few hundred samples."""
    x, hop, window = op.input(0), op.static_scalar(1), op.optional(2)
    op.require(x.rank in (2, 3), "its signal must have 2 or 3 dimensions")
    length = op.static_scalar(3) if op.optional(3) else window.count if window else x.shape[1]
    window = window and op.shaped(2, (length,))
    (batch, samples, parts), dtype = (*x.shape, 1)[:3], wide(x.dtype)
    op.require(hop > 0 and 0 < length <= samples and parts in (1, 2), "its frames do not fit")
    bins = length // 2 + 1 if op.integer("onesided", 1) else length

    def factor(index: Index) -> Term:
        """What a sample's real or imaginary part adds to a bin's real or imaginary part."""
        frequency, result, sample, source = index
        phase = frequency * sample % size(length)
        angle = phase.to(dtype) * (math.tau / size(length, dtype))
        sine = where((phase * 2).eq(size(length)), 0, call("sin", angle))  # Pi is not exact.
        value = where(result.eq(source), call("cos", angle), where(result < source, sine, -sine))
        return value * window[sample] if window else value

    def element(index: Index) -> Term:
        def product(point: Index) -> Term:
            place = (index[0], index[1] * size(hop) + point[0], point[1])
            return x[place[: x.rank]] * table[index[2:] + point]

        return op.sum((length, parts), product)

    table = op.temporary("table", dtype, (bins, 2, length, parts), factor)
    op.output(x.dtype, (batch, (samples - length) // hop + 1, bins, 2), element)


TABLE = (
    _window("HannWindow", 0.5, 0.5),
    _window("HammingWindow", 25 / 46, 21 / 46),
    _window("BlackmanWindow", 0.42, 0.5, 0.08),
)
