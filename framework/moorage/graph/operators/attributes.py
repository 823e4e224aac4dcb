"""The attributes that fusion, simplification and training need too, with their defaults.

These take any node, sized or not. The operators' definitions check the values.
"""

from __future__ import annotations

from typing import NamedTuple

from moorage.graph.operators.builder import Builder, Shape
from moorage.graph.values import Node


class Product(NamedTuple):
    """Gemm is `alpha * A @ B + beta * C`. MatMul has the defaults."""

    alpha: float
    beta: float
    transposed: tuple[bool, bool]
    """Whether A and B are transposed first."""

    @classmethod
    def of(cls, node: Node) -> Product:
        op = Builder(node)
        transposed = bool(op.integer("transA", 0)), bool(op.integer("transB", 0))
        return cls(float(op.number("alpha", 1.0)), float(op.number("beta", 1.0)), transposed)


class Steps(NamedTuple):
    """How a convolution or a pool moves. An empty tuple stands for 1 along every axis."""

    strides: Shape
    dilations: Shape
    group: int

    @classmethod
    def of(cls, node: Node) -> Steps:
        op = Builder(node)
        return cls(op.ints("strides"), op.ints("dilations"), op.integer("group", 1))


def counts_padding(node: Node) -> bool:
    """Whether an average pool divides by the taps on its padding too."""
    return bool(Builder(node).integer("count_include_pad", 0))


def epsilon(node: Node) -> float:
    """What a normalisation adds to the variance."""
    return Builder(node).number("epsilon", 1e-5)


def softmax_axes(node: Node, rank: int) -> Shape:
    """One axis; before opset 13, all from that one on. Nothing if it is out of range."""
    axis = Builder(node).integer("axis", -1 if node.opset >= 13 else 1)
    if not -rank <= axis < rank:
        return ()
    return (axis % rank,) if node.opset >= 13 else tuple(range(axis % rank, rank))
