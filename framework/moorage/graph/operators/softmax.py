"""The softmax family."""

from __future__ import annotations

from moorage.graph.formula import INDEX
from moorage.graph.operators.attributes import softmax_axes
from moorage.graph.operators.builder import Builder, Operand, Reader
from moorage.graph.operators.definition import operator
from moorage.graph.operators.reductions import log_of_powers, position_of
from moorage.graph.operators.slices import Slices
from moorage.graph.operators.terms import FLOAT16, Index, Term, exp, where, wide


def _rows(op: Builder, x: Operand) -> Slices:
    axes = softmax_axes(op.node, x.rank)
    op.require(axes, f"its axis is out of range for {x.rank} dimensions")
    return Slices(op, x.shape, axes)


def _below_peak(slices: Slices, x: Operand) -> Reader:
    peak = slices.each("peak", wide(x.dtype), lambda key: slices.reduce("max", key, x.__getitem__))
    return lambda index: x[index] - peak[slices.key(index)]


def log_probabilities(slices: Slices, x: Operand) -> Reader:
    shifted = _below_peak(slices, x)
    logs = slices.each("log", wide(x.dtype), lambda key: log_of_powers(slices, key, shifted))
    return lambda index: shifted(index) - logs[slices.key(index)]


def _rounded(value: Term, x: Operand) -> Term:
    """ONNX defines Softmax step by step in its input's dtype, which shows in float16."""
    if x.dtype != FLOAT16:
        return value
    return where(value < 2**15, value.to(FLOAT16).to(value.dtype), value)  # Never to infinity.


@operator("Softmax", "F")
def softmax(op: Builder) -> None:
    x = op.input(0)
    slices = _rows(op, x)
    shifted = _below_peak(slices, x)

    def power(index: Index) -> Term:
        return _rounded(exp(shifted(index)), x)

    def inverse_of(key: Index) -> Term:
        return 1 / _rounded(slices.reduce("add", key, power), x)

    inverse = slices.each("inverse", wide(x.dtype), inverse_of)
    op.output(x.dtype, x.shape, lambda index: power(index) * inverse[slices.key(index)])


@operator("LogSoftmax", "F")
def log_softmax(op: Builder) -> None:
    x = op.input(0)
    op.output(x.dtype, x.shape, log_probabilities(_rows(op, x), x))


@operator("Hardmax", "F")
def hardmax(op: Builder) -> None:
    x = op.input(0)
    slices = _rows(op, x)
    winners = slices.each("winner", INDEX, position_of(slices, x, "max"))
    op.output(x.dtype, x.shape, lambda i: winners[slices.key(i)].eq(slices.offset(i)))
