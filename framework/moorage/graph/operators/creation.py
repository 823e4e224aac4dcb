"""Operators that make a tensor from shapes and attributes."""

from __future__ import annotations

import math

import numpy as np

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder
from moorage.graph.operators.definition import DTYPES, operator
from moorage.graph.operators.terms import Index, Term, const, size, where, wide
from moorage.graph.values import Node
from moorage.symbolic import floating


@operator("Shape", "T")
def shape(op: Builder) -> None:
    x = op.input(0)
    dims = x.shape[op.integer("start", 0) : op.integer("end", x.rank)]

    def element(index: Index) -> Term:
        value = size(dims[-1])
        for position, dim in enumerate(dims[:-1]):
            value = where(index[0].eq(position), size(dim), value)
        return value

    op.output(INDEX, (len(dims),), element)
    op.shortcut = lambda _: dims


@operator("Size", "T")
def count(op: Builder) -> None:
    elements = math.prod(op.input(0).shape)
    op.output(INDEX, (), lambda index: size(elements))
    op.shortcut = lambda _: elements


def _unsupported_value(node: Node) -> str | None:
    value = node.attributes.get("value", np.zeros(1))
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype in DTYPES.values():
        return None
    return "ConstantOfShape is defined only for one value of a plain dtype"


@operator("ConstantOfShape", "X!", refusal=_unsupported_value)
def constant_of_shape(op: Builder) -> None:
    value, dims = op.node.attributes.get("value", np.float32(0)), op.static(0) or ()
    op.output(value.dtype, dims, lambda index: value.item())
    op.shortcut = lambda _: np.full(dims, value.item(), value.dtype)


@operator("Range", "N! N! N!")
def arange(op: Builder) -> None:
    dtype = op.input(0).dtype
    start, limit, step = op.static_scalar(0), op.static_scalar(1, pin=False), op.static_scalar(2)
    op.require(step != 0, "its step is 0")
    if dtype.kind == "f":
        below = floating("floor", floating("fdiv", floating("fadd", limit, -start), -step))
        op.require(below is not None, "its bounds are not finite")
        length, first = -below if below < 0 else 0, const(start, wide(dtype))
        op.output(dtype, (length,), lambda i: i[0].to(first.dtype) * step + first)
    else:
        op.require(all(each < 2**63 for each in (start, limit, step)), "its bounds are past int64")
        length = -((start - limit) // step)
        length = length if length >= 0 else 0
        op.output(dtype, (length,), lambda i: i[0] * step + size(start))
        op.shortcut = lambda *_: np.arange(length) * step + start


@operator("EyeLike", "T", choices={"dtype": DTYPES})
def eye_like(op: Builder) -> None:
    x, shift = op.input(0, rank=2), op.integer("k", 0)
    dtype = DTYPES.get(op.integer("dtype", 0), x.dtype)
    op.output(dtype, x.shape, lambda index: (index[1] - index[0]).eq(shift))
