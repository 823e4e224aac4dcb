"""Normalisations."""

from __future__ import annotations

from moorage.graph.operators import attributes
from moorage.graph.operators.builder import Builder, Operand, Reader, replaced
from moorage.graph.operators.definition import DTYPES, operator
from moorage.graph.operators.slices import Slices
from moorage.graph.operators.terms import (
    FLOAT32,
    DType,
    Index,
    Term,
    call,
    inside,
    nearest,
    size,
    sqrt,
    where,
    wide,
)
from moorage.graph.values import Node

_STASH = {"stash_type": (1, 10, 11)}


def _moments(slices: Slices, dtype: DType, value: Reader) -> tuple[Operand, Reader]:
    """Each slice's mean, and the way to its variance. Two passes, so that nothing cancels."""
    mean = slices.each("mean", dtype, lambda key: slices.mean(key, value))

    def variance(key: Index) -> Term:
        def square(index: Index) -> Term:
            deviation = value(index) - mean[key]
            return deviation * deviation

        return slices.mean(key, square)

    return mean, variance


def _standardised(
    op: Builder, slices: Slices, dtype: DType, value: Reader
) -> tuple[Reader, Operand, Operand]:
    """The standardised elements, each slice's mean, and the inverse of its deviation."""
    epsilon = attributes.epsilon(op.node)
    mean, variance = _moments(slices, dtype, value)
    inverse = slices.each("inverse", dtype, lambda key: 1 / sqrt(variance(key) + epsilon))

    def element(index: Index) -> Term:
        return (value(index) - mean[slices.key(index)]) * inverse[slices.key(index)]

    return element, mean, inverse


def _image(op: Builder) -> Operand:
    x = op.input(0)
    op.require(x.rank >= 2, "its input must have at least 2 dimensions")
    return x


def _old_training(node: Node) -> str | None:
    if any(node.outputs[1:]) and not node.attributes.get("training_mode"):
        return "BatchNormalization has more outputs only with training_mode"
    return None


@operator(
    "BatchNormalization",
    "F F2 F2 F3 F3",
    outputs=3,
    choices={"spatial": (1,)},
    refusal=_old_training,
)
def batch_normalisation(op: Builder) -> None:
    x, epsilon = op.input(0), attributes.epsilon(op.node)
    op.require(x.rank, "its input is a scalar")
    channels, dtype = x.shape[1:2] or (1,), wide(x.dtype)
    scale, bias, mean, variance = (op.shaped(position, channels) for position in range(1, 5))
    if op.integer("training_mode", 0):
        mean, variance = _batch_statistics(op, mean, variance)

    def element(index: Index) -> Term:
        own = (tensor[index[1:2] or 0].to(dtype) for tensor in (scale, bias, mean, variance))
        gain, shift, centre, spread = own
        return (x[index] - centre) * (gain / sqrt(spread + epsilon)) + shift

    op.output(x.dtype, x.shape, element)


def _batch_statistics(op: Builder, *running: Operand) -> tuple[Operand, Operand]:
    x, momentum = _image(op), op.number("momentum", 0.9)
    slices, dtype = Slices(op, x.shape, [0, *range(2, x.rank)]), wide(x.dtype)
    mean, variance_of = _moments(slices, dtype, x.__getitem__)
    variance = slices.each("variance", dtype, variance_of)

    def update(position: int, old: Operand, new: Operand) -> None:
        def element(index: Index) -> Term:
            return old[index].to(dtype) * momentum + new[index] * (1 - momentum)

        op.output(old.dtype, old.shape, element, position)

    update(1, running[0], mean)
    update(2, running[1], variance)
    return mean, variance


@operator("InstanceNormalization", "F F F")
def instance_normalisation(op: Builder) -> None:
    x = _image(op)
    scale, bias = op.shaped(1, x.shape[1:2]), op.shaped(2, x.shape[1:2])
    slices = Slices(op, x.shape, range(2, x.rank))
    standard, _, _ = _standardised(op, slices, wide(x.dtype), x.__getitem__)
    op.output(x.dtype, x.shape, lambda index: standard(index) * scale[index[1]] + bias[index[1]])


@operator("GroupNormalization", "F F F", choices=_STASH)
def group_normalisation(op: Builder) -> None:
    x, groups = _image(op), op.integer("num_groups")
    op.require(groups > 0 and x.shape[1] % groups == 0, "the channels do not fill the groups")
    members, by_group = x.shape[1] // groups, op.node.opset < 21
    scale, bias = (op.shaped(place, (groups,) if by_group else x.shape[1:2]) for place in (1, 2))
    grouped = (x.shape[0], groups, members, *x.shape[2:])

    def merged(point: Index) -> Index:
        return (point[0], point[1] * size(members) + point[2], *point[3:])

    def assign(point: Index) -> tuple[Index, Term]:
        own = point[1] if by_group else merged(point)[1]
        return merged(point), standard(point) * scale[own] + bias[own]

    slices = Slices(op, grouped, range(2, len(grouped)))
    standard, _, _ = _standardised(op, slices, wide(x.dtype), lambda point: x[merged(point)])
    op.write(op.output(x.dtype, x.shape), grouped, assign)


def _trailing(op: Builder, x: Operand) -> Slices:
    return Slices(op, x.shape, range(op.axis(op.integer("axis", -1), x.rank), x.rank))


@operator("LayerNormalization", "F F F?", outputs=3, choices=_STASH)
def layer_normalisation(op: Builder) -> None:
    x, scale, bias = op.input(0), op.input(1), op.optional(2)
    op.require_broadcast(scale, x.shape)
    op.require_broadcast(bias, x.shape)
    slices = _trailing(op, x)
    standard, mean, inverse = _standardised(op, slices, wide(x.dtype), x.__getitem__)

    def element(index: Index) -> Term:
        shift = bias.broadcast(index, x.shape) if bias else 0
        return standard(index) * scale.broadcast(index, x.shape) + shift

    op.output(x.dtype, x.shape, element)
    if len(op.outputs) > 1:
        stash = DTYPES.get(op.integer("stash_type", 1), FLOAT32)
        op.output(stash, slices.kept, lambda index: mean[slices.key(index)], position=1)
        op.output(stash, slices.kept, lambda index: inverse[slices.key(index)], position=2)


@operator("RMSNormalization", "F F2", choices=_STASH)
def rms_normalisation(op: Builder) -> None:
    x, scale, epsilon = op.input(0), op.input(1), attributes.epsilon(op.node)
    op.require_broadcast(scale, x.shape)
    slices = _trailing(op, x)

    def inverse_of(key: Index) -> Term:
        return 1 / sqrt(slices.mean(key, lambda index: x[index] * x[index]) + epsilon)

    def element(index: Index) -> Term:
        unit = x[index] * inverse[slices.key(index)]
        return unit.to(wide(scale.dtype)) * scale.broadcast(index, x.shape)

    inverse = slices.each("inverse", wide(x.dtype), inverse_of)
    op.output(scale.dtype, x.shape, element)


@operator("MeanVarianceNormalization", "F")
def mean_variance_normalisation(op: Builder) -> None:
    x, epsilon = op.input(0), op.number("epsilon", 1e-9)
    named = op.ints("axes") if "axes" in op.node.attributes else (0, 2, 3)
    slices = Slices(op, x.shape, op.axes(named or range(x.rank), x.rank))
    mean, variance = _moments(slices, wide(x.dtype), x.__getitem__)
    spread = slices.each("spread", wide(x.dtype), lambda key: sqrt(variance(key)) + epsilon)
    op.output(x.dtype, x.shape, lambda i: (x[i] - mean[slices.key(i)]) / spread[slices.key(i)])


@operator("LpNormalization", "F", choices={"p": (1, 2)})
def lp_normalisation(op: Builder) -> None:
    x = op.input(0)
    slices = Slices(op, x.shape, [op.axis(op.integer("axis", -1), x.rank)])

    def norm_of(key: Index) -> Term:
        if op.integer("p", 2) == 1:
            return slices.reduce("add", key, lambda index: abs(x[index]))
        return sqrt(slices.reduce("add", key, lambda index: x[index] * x[index]))

    def element(index: Index) -> Term:
        norm = norms[slices.key(index)]
        return where(norm.eq(0), 0, x[index] / norm)

    norms = slices.each("norm", wide(x.dtype), norm_of)
    op.output(x.dtype, x.shape, element)


@operator("LRN", "F")
def local_response_normalisation(op: Builder) -> None:
    x, width = _image(op), op.integer("size")
    op.require(0 < width <= 2**16, "its size is out of range")
    alpha, beta, bias = op.number("alpha", 1e-4), op.number("beta", 0.75), op.number("bias", 1.0)

    def element(index: Index) -> Term:
        def square(tap: Index) -> Term:
            channel = index[1] + tap[0] - (width - 1) // 2
            value = x[replaced(index, 1, nearest(channel, x.shape[1]))]
            return where(inside(channel, x.shape[1]), value * value, 0)

        base = op.sum((width,), square) * (alpha / width) + bias
        # Nearly every model has this beta, and roots are much quicker than `pow`.
        return x[index] / (
            sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else call("pow", base, beta)
        )

    op.output(x.dtype, x.shape, element)
