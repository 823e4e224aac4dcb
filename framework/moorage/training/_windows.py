"""The gradients of convolutions and pools.

Convolutions' are written as Conv and MatMul, so that they run on a backend's tuned kernels.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from moorage.graph import meaning
from moorage.graph.meaning import Window
from moorage.graph.operators.attributes import counts_padding
from moorage.graph.values import Array, Node, Tensor
from moorage.training._tape import Tape

_PATCH_BYTES = 4 << 20
"""Images are unfolded a few at a time, into about this much memory."""
_MAX_ROUNDS = 32


def attributes_of(window: Window) -> dict[str, Any]:
    """A window, with nothing left implicit."""
    places = zip(window.output, window.strides, window.kernel, strict=True)
    # A lone window has no stride to speak of, and a long one keeps it from seeming to overlap.
    strides = tuple(max(stride, taps) if count == 1 else stride for count, stride, taps in places)
    return {
        "kernel_shape": window.kernel,
        "strides": strides,
        "dilations": window.dilations,
        "pads": window.before + window.after,
        "group": window.group,
    }


def convolution(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    image, filters, *_ = node.reads
    window = meaning.window(node)
    if position == 0:
        return _for_image(tape, gradient, tape.recompute(filters), window, image.dims)
    if position == 1:
        contributions = _by_products if window.group == 1 else _by_sums
        stored, rank = contributions(tape, image, gradient, window), len(filters.dims)
        stored = tape.reshape(stored, (*window.kernel, *filters.dims[1::-1]))
        return tape.transpose(stored, (rank - 1, rank - 2, *range(rank - 2)))
    channels = gradient.dims[1:2]
    return tape.reshape(tape.sum_to(gradient, channels + (1,) * len(window.kernel)), channels)


def transposed_convolution(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    """It is the gradient of a convolution by the same filters, and so that is its gradient."""
    if position == 2:
        return convolution(tape, node, gradient, position)
    (image, filters, *_), window = node.reads, meaning.window(node)
    ends = zip(gradient.dims[2:], window.after, strict=True)  # no tap reaches an output's padding
    reached = {axis: range(length + min(pad, 0)) for axis, (length, pad) in enumerate(ends, 2)}
    pads = window.before + tuple(max(pad, 0) for pad in window.after)
    steps = {"strides": window.strides, "dilations": window.dilations, "group": window.group}
    contribution = tape("Conv", tape.slice(gradient, reached), filters, pads=pads, **steps)
    return convolution(tape, tape.nodes[-1], image, 1) if position else contribution


def _by_products(tape: Tape, image: Tensor, gradient: Tensor, window: Window) -> Tensor:
    """[taps × channels, filters]: the transposed patches, by the gradient at each patch."""
    (count, filters, *_), depth = gradient.dims, math.prod(window.kernel) * image.dims[1]
    room = max(_PATCH_BYTES // (4 * depth), filters)
    each = max(room // math.prod(window.output), -(-count // _MAX_ROUNDS))
    pixels = tape.transpose(gradient, (0, *range(2, len(gradient.dims)), 1))
    total = None
    for first in range(0, count, each):
        some = {0: range(count)[first : first + each]}
        patches = _patches(tape, tape.slice(image, some), window)
        left = tape.matrix_transpose(tape.reshape(patches, (-1, depth)))
        contribution = tape("MatMul", left, tape.reshape(tape.slice(pixels, some), (-1, filters)))
        total = tape("Add", total, contribution) if total else contribution
    assert total is not None
    return total


def _patches(tape: Tape, image: Tensor, window: Window) -> Tensor:
    if set(window.kernel + window.strides) == {1} and not window.padded:
        return tape.transpose(image, (0, *range(2, len(image.dims)), 1))
    return tape("Patches", image, **attributes_of(window))


def _by_sums(tape: Tape, image: Tensor, gradient: Tensor, window: Window) -> Tensor:
    contributions = tape("FilterGradient", image, gradient, **attributes_of(window))
    return tape.sum_to(contributions, contributions.dims[1:])


class _Phase(NamedTuple):
    """Along one axis: the convolution that gives the gradient of every stride-th pixel."""

    start: int
    taps: range
    places: range
    """The part of the result's gradient that it reads."""
    dilation: int
    before: int
    after: int


def _phases(window: Window, axis: int, length: int) -> list[_Phase]:
    stride, gap, pad = window.strides[axis], window.dilations[axis], window.before[axis]
    common, count, found = math.gcd(stride, gap), window.output[axis], []
    for start in range(min(stride, length)):
        taps = [
            tap for tap in range(window.kernel[axis]) if (tap * gap - pad - start) % stride == 0
        ]
        if not taps:
            continue
        # Pixel `i` of the phase meets tap `t` in the window at `i - lag(t)`.
        least, most = ((tap * gap - pad - start) // stride for tap in (taps[0], taps[-1]))
        before, after = most, len(range(start, length, stride)) - count - least
        if places := range(max(-before, 0), count + min(after, 0)):
            flipped = range(taps[-1], -1, -stride // common)
            found.append(
                _Phase(start, flipped, places, gap // common, max(before, 0), max(after, 0))
            )
    return found


def _for_image(
    tape: Tape, gradient: Tensor, filters: Tensor, window: Window, shape: tuple[int, ...]
) -> Tensor:
    """One convolution with flipped filters for each phase of the stride, so none is wasted."""
    filters, parts, numbers = _swapped(tape, filters, window.group), [], []
    by_axis = [_phases(window, axis, length) for axis, length in enumerate(shape[2:])]
    for phase in itertools.product(*by_axis):
        starts, taps, places, dilations, before, after = zip(*phase, strict=True)
        source = tape.slice(gradient, dict(enumerate(places, 2)))
        flipped = tape.slice(filters, dict(enumerate(taps, 2)))
        geometry = {"dilations": dilations, "pads": before + after, "group": window.group}
        parts.append(tape("Conv", source, flipped, **geometry))
        numbers.append(int(np.ravel_multi_index(starts, window.strides)))
    if not parts:
        return tape.zeros(shape)
    if parts[0].dims == shape:
        return parts[0]
    return tape("Interleave", *parts, shape=shape, strides=window.strides, phases=tuple(numbers))


def _swapped(tape: Tape, filters: Tensor, groups: int) -> Tensor:
    """Filters with their input and output channels exchanged, within each group."""
    count, depth, *taps = filters.dims
    grouped = tape.reshape(filters, (groups, count // groups, depth, *taps))
    exchanged = tape.transpose(grouped, (0, 2, 1, *range(3, len(grouped.dims))))
    return tape.reshape(exchanged, (groups * depth, count // groups, *taps))


def max_pool(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    choices, geometry = tape.choices[next(node.writes).name], attributes_of(meaning.window(node))
    return tape("Unpool", gradient, choices, shape=next(node.reads).dims, **geometry)


def average_pool(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    window, shape = meaning.window(node), next(node.reads).dims
    padded = counts_padding(node)
    counts = (_counted(window, axis, length, padded) for axis, length in enumerate(shape[2:]))
    divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1).astype(np.float32)
    contributions = tape("Div", gradient, divisors)
    if node.op == "GlobalAveragePool":
        return tape("Expand", contributions, shape)
    return tape("Unpool", contributions, shape=shape, **attributes_of(window))


def _counted(window: Window, axis: int, length: int, padded: bool) -> Array:
    """Along one axis, how many taps of each window an average counts."""
    starts = np.arange(window.output[axis]) * window.strides[axis] - window.before[axis]
    positions = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
    low = -window.before[axis] * padded
    high = length + (window.after[axis] - window.overhang[axis]) * padded
    return np.asarray(((positions >= low) & (positions < high)).sum(axis=1))
