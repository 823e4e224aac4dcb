"""Linear quantisation, and products of quantised tensors. Those are summed in int32."""

from __future__ import annotations

import numpy as np

from moorage.graph.operators.builder import Builder, Operand, Reader, Shape, narrowed, replaced
from moorage.graph.operators.convolution import convolved
from moorage.graph.operators.definition import DTYPES, operator
from moorage.graph.operators.matrices import multiplied
from moorage.graph.operators.terms import (
    FLOAT32,
    INT32,
    UINT8,
    DType,
    Index,
    Term,
    call,
    const,
    maximum,
    minimum,
    saturated,
    where,
    wide,
)
from moorage.graph.operators.windows import AUTO_PADS
from moorage.graph.values import Array

_INTEGERS = (0, 2, 3, 4, 5)
_FLOATS = (0, 1, 10)


def _along(op: Builder, position: int, shape: Shape, axis: int, block: int = 0) -> Reader:
    """Reads the scale or zero point of an element: one for all, for each slice, or for a block."""
    given = op.optional(position)
    if given is None:
        return lambda index: const(0, INT32)
    if given.count == 1:
        return lambda index: given.item()
    axis = op.axis(axis, len(shape))
    if block > 0:
        op.shaped(position, replaced(shape, axis, -(-shape[axis] // block)))
        return lambda index: given[replaced(index, axis, index[axis] // block)]
    op.shaped(position, (shape[axis],))
    return lambda index: given[index[axis]]


def _parameters(op: Builder, x: Operand) -> tuple[Reader, Reader]:
    axis, block = op.integer("axis", 1), op.integer("block_size", 0)
    return _along(op, 1, x.shape, axis, block), _along(op, 2, x.shape, axis, block)


def quantised(ratio: Term, zero: Term, dtype: DType) -> Term:
    return saturated(call("round", ratio) + zero.to(ratio.dtype), dtype)


@operator("QuantizeLinear", "N N2 I?", choices={"output_dtype": _INTEGERS, "precision": _FLOATS})
def quantize_linear(op: Builder) -> None:
    x, given, stated = op.input(0), op.optional(2), op.integer("output_dtype", 0)
    dtype = given.dtype if given else DTYPES.get(stated, UINT8)
    precision = DTYPES.get(op.integer("precision", 0), op.input(1).dtype)
    precision = precision if precision.kind == "f" else FLOAT32
    scale, zero = _parameters(op, x)

    def element(index: Index) -> Term:
        ratio = x[index].to(wide(precision)) / scale(index).to(wide(precision))
        return quantised(ratio.to(precision).to(wide(precision)), zero(index), dtype)

    op.output(dtype, x.shape, element)


@operator("DequantizeLinear", "I F I?", choices={"output_dtype": _FLOATS})
def dequantize_linear(op: Builder) -> None:
    x = op.input(0)
    dtype = DTYPES.get(op.integer("output_dtype", 0), op.input(1).dtype)
    scale, zero = _parameters(op, x)

    def element(index: Index) -> Term:
        return _centred(x, zero)(index).to(wide(dtype)) * scale(index).to(wide(dtype))

    def in_numpy(levels: Array, scales: Array, zeros: Array | None = None) -> object:
        axis, block = op.integer("axis", 1), op.integer("block_size", 0)
        if zeros is not None:
            levels = levels.astype(np.int32) - _spread(zeros, levels.shape, axis, block)
        return levels.astype(wide(dtype)) * _spread(scales, levels.shape, axis, block).astype(
            wide(dtype), copy=False
        )

    op.output(dtype, x.shape, element)
    op.shortcut = in_numpy


def _spread(given: Array, shape: Shape, axis: int, block: int) -> Array:
    """`_along`, as an array that broadcasts to `shape`."""
    if given.size == 1:
        return given.reshape(())
    axis %= len(shape)
    if block <= 0:
        return given.reshape(shape[axis], *[1] * (len(shape) - axis - 1))
    repeated = np.repeat(given, min(block, shape[axis]), axis)
    return repeated[(*[slice(None)] * axis, slice(shape[axis]))]


@operator("DynamicQuantizeLinear", "F", outputs=3)
def dynamic_quantize_linear(op: Builder) -> None:
    x = op.input(0)

    def scale_of(_: Index) -> Term:
        span = maximum(op.reduce("max", x.shape, x.__getitem__), 0) - low.item()
        return where(span.eq(0), 1, span / 255)

    def zero() -> Term:
        return saturated(call("round", -low.item() / scale.item()), UINT8)

    def low_of(_: Index) -> Term:
        return minimum(op.reduce("min", x.shape, x.__getitem__), 0)

    low = op.temporary("low", wide(x.dtype), (), low_of)
    scale = op.temporary("scale", wide(x.dtype), (), scale_of)
    op.output(UINT8, x.shape, lambda index: quantised(x[index] / scale.item(), zero(), UINT8))
    op.output(FLOAT32, (), lambda _: scale.item(), position=1)
    op.output(UINT8, (), lambda _: zero(), position=2)


def _centred(x: Operand, zero: Reader) -> Reader:
    return lambda index: x[index].to(INT32) - zero(index).to(INT32)


def _by_line(op: Builder, position: int, shape: Shape, axis: int) -> Reader:
    """Reads a parameter for each row (axis -2) or column (-1) of a stack of matrices."""
    given = op.optional(position)
    if given is None or given.rank < 2:
        return _along(op, position, shape, axis)
    op.require_broadcast(given, shape)
    return lambda index: given[narrowed(index, shape, given.shape)]


def _product(op: Builder, left: tuple[int, int], right: tuple[int, int]) -> tuple[Shape, Reader]:
    """The integer matrix product, given the positions of each matrix and of its zero point."""
    a, b = op.input(left[0]), op.input(right[0])
    zero_a, zero_b = _by_line(op, left[1], a.shape, -2), _by_line(op, right[1], b.shape, -1)
    return multiplied(op, a, b, _centred(a, zero_a), _centred(b, zero_b))


def _filtered(op: Builder, left: tuple[int, int], right: tuple[int, int]) -> tuple[Shape, Reader]:
    """The same for a convolution."""
    x, weights = op.input(left[0]), op.input(right[0])
    op.scalar(left[1])
    zero_x, zero_w = _along(op, left[1], x.shape, 1), _along(op, right[1], weights.shape, 0)
    return convolved(op, x, weights, _centred(x, zero_x), _centred(weights, zero_w))


def _requantise(op: Builder, shape: Shape, sums: Reader, scale: Reader) -> None:
    divisor, zero = op.input(6), op.input(7)
    op.require(divisor.count == zero.count == 1, "its result needs one scale and one zero point")

    def element(index: Index) -> Term:
        factor = scale(index) / divisor.item()
        return quantised(sums(index).to(factor.dtype) * factor, zero.item(), zero.dtype)

    op.output(zero.dtype, shape, element)


@operator("MatMulInteger", "I I2 I? I2?")
def matmul_integer(op: Builder) -> None:
    op.output(INT32, *_product(op, (0, 2), (1, 3)))


@operator("ConvInteger", "I I2 I? I2?", choices=AUTO_PADS)
def conv_integer(op: Builder) -> None:
    op.output(INT32, *_filtered(op, (0, 2), (1, 3)))


@operator("QLinearMatMul", "I F I I2 F I2 F I3")
def qlinear_matmul(op: Builder) -> None:
    shape, sums = _product(op, (0, 2), (3, 5))
    rows, columns = _by_line(op, 1, shape, -2), _by_line(op, 4, shape, -1)
    _requantise(op, shape, sums, lambda index: rows(index) * columns(index))


@operator("QLinearConv", "I F I I2 F I2 F I3 X?", choices=AUTO_PADS)
def qlinear_conv(op: Builder) -> None:
    shape, sums = _filtered(op, (0, 2), (3, 5))
    pixels, filters, bias = (_along(op, position, shape, 1) for position in (1, 4, 8))
    op.scalar(1)

    def biased(index: Index) -> Term:
        return sums(index) + bias(index).to(INT32)

    _requantise(op, shape, biased, lambda index: pixels(index) * filters(index))
