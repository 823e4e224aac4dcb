"""The private operators of a training step: what standard ones cannot say, or say too slowly.

Those about windows take a convolution's or a pool's attributes, with `kernel_shape`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from moorage.graph.operators.activations import softplus
from moorage.graph.operators.builder import Builder, Operand, Shape
from moorage.graph.operators.convolution import sources_of, taps_to_try
from moorage.graph.operators.definition import operator
from moorage.graph.operators.elementwise import elementwise
from moorage.graph.operators.terms import (
    INT32,
    UINT8,
    Index,
    Term,
    call,
    const,
    exp,
    ravel,
    sigmoid,
    size,
    sqrt,
    tanh,
    where,
)
from moorage.graph.operators.windows import AUTO_PADS, Window, sliding
from moorage.graph.values import PRIVATE_DOMAIN

_WINDOWED = {"domain": PRIVATE_DOMAIN, "choices": AUTO_PADS}


def _gelu_slope(op: Builder, x: Term) -> Term:
    if op.text("approximate", "none") == "tanh":
        gain = math.sqrt(2 / math.pi)
        step = tanh(gain * (x + 0.044715 * x * x * x))
        return 0.5 * (1 + step + x * (1 - step * step) * gain * (1 + 3 * 0.044715 * x * x))
    density = exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return 0.5 * (1 + call("erf", x * math.sqrt(0.5))) + x * density


def _mish_slope(op: Builder, x: Term) -> Term:
    gate = tanh(softplus(x))
    return gate + x * sigmoid(x) * (1 - gate * gate)


def _between(low: Term | float, x: Term, high: Term | float, slope: Term | float) -> Term:
    return where((x > low) & (x < high), slope, const(0, x.dtype))


Slope = Callable[[Builder, Term], Term]

BY_OUTPUT: Mapping[str, Slope] = {
    "Clip": lambda op, y: _between(op.number("min"), y, op.number("max"), 1),
    "Exp": lambda op, y: y,
    "HardSigmoid": lambda op, y: _between(0, y, 1, op.number("alpha", 0.2)),
    "Relu": lambda op, y: (y > 0).to(y.dtype),
    "Sigmoid": lambda op, y: y * (1 - y),
    "Sqrt": lambda op, y: 0.5 / y,
    "Tanh": lambda op, y: 1 - y * y,
}
"""The slopes that follow from a function's result, so that its input need not be kept."""

BY_INPUT: Mapping[str, Slope] = {
    "Abs": lambda op, x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "Elu": lambda op, x: where(x > 0, 1, op.number("alpha", 1.0) * exp(x)),
    "Erf": lambda op, x: 2 / math.sqrt(math.pi) * exp(-x * x),
    "Gelu": _gelu_slope,
    "HardSwish": lambda op, x: where(x >= 3, 1, _between(-3, x, 3, x / 3 + 0.5)),
    "LeakyRelu": lambda op, x: where(x > 0, 1, const(op.number("alpha", 0.01), x.dtype)),
    "Log": lambda op, x: 1 / x,
    "Mish": _mish_slope,
    "Softplus": lambda op, x: sigmoid(x),
}


def _chain_rule(slope: Slope) -> Callable[[Builder, Term, Term], Term]:
    return lambda op, gradient, kept: gradient * slope(op, kept)


TABLE = tuple(
    elementwise(f"{name}Gradient", "F F", _chain_rule(slope), domain=PRIVATE_DOMAIN)
    for name, slope in {**BY_OUTPUT, **BY_INPUT}.items()
)


def _window(op: Builder, shape: Shape, result: Operand | None = None) -> Window:
    """The window over an image of this shape. `result` has an element for each of its places."""
    op.require(len(shape) >= 3, "its image must have at least 3 dimensions")
    window = sliding(op, shape[2:], op.ints("kernel_shape"))
    if result and (result.shape[:1], result.shape[2:]) != (shape[:1], window.output):
        op.refuse("its inputs do not fit its window")
    return window


@operator("Patches", "F", **_WINDOWED)
def patches(op: Builder) -> None:
    """What each window of [N, C, ...] covers, as [N, *places, *taps, C]."""
    x = op.input(0)
    window, rank = _window(op, x.shape), x.rank - 2

    def element(index: Index) -> Term:
        place, lands = window.reach(index[1 : 1 + rank], index[1 + rank : -1], x.shape[2:])
        return where(lands, x[index[0], index[-1], *place], 0)

    op.output(x.dtype, (x.shape[0], *window.output, *window.kernel, x.shape[1]), element)


@operator("FilterGradient", "F F", **_WINDOWED)
def filter_gradient(op: Builder) -> None:
    """From a convolution's input and its result's gradient, [N, *taps, C / group, M].

    Each image has its own share, so that there is work for many threads.
    """
    x, gradient = op.input(0), op.input(1)
    window = _window(op, x.shape, gradient)
    filters, groups = gradient.shape[1], window.group
    op.require(groups > 0 and x.shape[1] % groups == filters % groups == 0, "its groups do not fit")
    depth, members = x.shape[1] // groups, filters // groups

    def element(index: Index) -> Term:
        image, *tap, channel, filter_ = index
        group = filter_ if members == 1 else filter_ // size(members)

        def product(point: Index) -> Term:
            place, lands = window.reach(point, tuple(tap), x.shape[2:])
            pixel = where(lands, x[image, group * size(depth) + channel, *place], 0)
            return pixel * gradient[image, filter_, *point]

        return op.sum(window.output, product)

    op.output(x.dtype, (x.shape[0], *window.kernel, depth, filters), element)


@operator("Interleave", "F*", domain=PRIVATE_DOMAIN)
def interleave(op: Builder) -> None:
    """Input `i` fills every `strides`-th pixel from the `phases[i]`-th one on. Others are 0."""
    parts, shape = op.inputs(), op.ints("shape")
    strides, phases = op.ints("strides"), op.ints("phases")
    sound = len(strides) == len(shape) - 2 and min(strides, default=0) > 0
    count = math.prod(strides)
    op.require(sound and len(parts) == len({p for p in phases if 0 <= p < count}), "bad phases")
    result = op.output(parts[0].dtype, shape, None if len(parts) == count else lambda index: 0)

    def deal(part: Operand, phase: int) -> None:
        starts = [phase // math.prod(strides[a + 1 :]) % s for a, s in enumerate(strides)]
        lengths = map(len, map(range, starts, shape[2:], strides))
        op.require(part.shape == (*shape[:2], *lengths), "an input does not fit its phase")

        def assign(index: Index) -> tuple[Index, Term]:
            axes = zip(index[2:], strides, starts, strict=True)
            return (*index[:2], *(at * step + size(start) for at, step, start in axes)), part[index]

        op.write(result, part.shape, assign)

    op.require(len(parts) == len(phases), "it needs a phase for each input")
    for part, phase in zip(parts, phases, strict=True):
        deal(part, phase)


@operator("PoolChoice", "F F", **_WINDOWED)
def pool_choice(op: Builder) -> None:
    """From a max pool's input and result, the first tap of each window that has its maximum."""
    x, peaks = op.input(0), op.input(1)
    window = _window(op, x.shape, peaks)
    op.require(peaks.shape[1] == x.shape[1], "its inputs differ in channels")
    taps = math.prod(window.kernel)

    def element(index: Index) -> Term:
        def number(tap: Index) -> Term:
            place, lands = window.reach(index[2:], tap, x.shape[2:])
            hit = lands & x[(*index[:2], *place)].eq(peaks[index])
            return where(hit, ravel(tap, window.kernel).to(INT32), size(taps, INT32))

        return op.reduce("min", window.kernel, number)

    op.output(UINT8 if taps < 256 else INT32, peaks.shape, element)


@operator("Unpool", "F I?", **_WINDOWED)
def unpool(op: Builder) -> None:
    """Gives each window's value to all that it covers, or only to the tap that input 1 chose."""
    values, shape = op.input(0), op.ints("shape")
    choices = op.optional(1) and op.shaped(1, values.shape)
    window = _window(op, shape, values)
    op.require(values.shape[1] == shape[1], "its input differs in channels")
    axes, steps = taps_to_try(window, window.output)

    def element(index: Index) -> Term:
        def share(step: Index) -> Term:
            point, tap, chosen = sources_of(window, axes, index[2:], step)
            place = (*index[:2], *point)
            if choices:
                chosen &= choices[place].to(INT32).eq(ravel(tap, window.kernel).to(INT32))
            return where(chosen, values[place], 0)

        return op.sum(steps, share)

    op.output(values.dtype, shape, element)


def _alike(op: Builder) -> list[Operand]:
    """An optimiser's inputs after the first, which holds its rates."""
    return [op.shaped(position, op.input(1).shape) for position in range(1, len(op.node.inputs))]


def _update(op: Builder, position: int, element: Callable[[Index], Term]) -> Operand:
    """Each formula reads a variable only where it writes it, so outputs may lie on inputs."""
    op.require(op.wants(position), f"output {position} is missing")
    return op.output(op.input(1).dtype, op.input(1).shape, element, position)


@operator("SGDStep", "F F F F?", domain=PRIVATE_DOMAIN, outputs=2)
def sgd_step(op: Builder) -> None:
    """From [lr], a gradient, weights and perhaps their velocity, the last two anew."""
    rates, (direction, weights, *velocity) = op.shaped(0, (1,)), _alike(op)
    if velocity:
        gradient, momentum = direction, op.number("momentum")
        direction = _update(op, 1, lambda i: velocity[0][i] * momentum + gradient[i])
    _update(op, 0, lambda i: weights[i] - rates[0] * direction[i])


@operator("AdamStep", "F F F F F", domain=PRIVATE_DOMAIN, outputs=3)
def adam_step(op: Builder) -> None:
    """From two rates, a gradient, weights and their two moments, the last three anew.

    The rates are the step size and the factor of the second moment's root, corrected for bias.
    """
    rates, (gradient, weights, mean, square) = op.shaped(0, (2,)), _alike(op)
    fast, slow, epsilon = map(op.number, ("beta1", "beta2", "epsilon"))
    first = _update(op, 1, lambda i: mean[i] * fast + gradient[i] * (1 - fast))
    second = _update(op, 2, lambda i: square[i] * slow + gradient[i] * gradient[i] * (1 - slow))

    def moved(index: Index) -> Term:
        spread = sqrt(second[index]) * rates[1] + epsilon
        return weights[index] - rates[0] * first[index] / spread

    _update(op, 0, moved)
