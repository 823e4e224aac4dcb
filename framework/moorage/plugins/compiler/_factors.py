"""Finds convolutions and products of 8-bit tensors, in each form that quantising tools write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moorage.graph.operators import attributes
from moorage.graph.operators.terms import FLOAT32, INT32, Term, const
from moorage.graph.values import Array, Node, Tensor
from moorage.plugins.compiler._chains import ChainBuilder
from moorage.plugins.compiler._data_flow import DataFlow
from moorage.plugins.compiler._images import is_valid_convolution
from moorage.plugins.compiler._patterns import dims
from moorage.plugins.compiler._quantisers import BYTES, Quantiser, is_per_tensor, requantised


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Factors:
    """Levels with one zero point, by constant levels with at most one for each output channel."""

    node: Node
    x: Tensor
    x_zero: Tensor | None
    weights: Tensor
    weight_zero: Tensor | None
    axis: int
    """That of the weights' output channels."""
    finish: Callable[[ChainBuilder, Term], Term]
    """What the node makes of the int32 sums."""
    bypassed: tuple[Node, ...] = ()
    """The DequantizeLinear between `x` and the node, if there is one."""

    @property
    def output(self) -> Tensor:
        return next(self.node.writes)

    @property
    def convolves(self) -> bool:
        return "Conv" in self.node.op

    @property
    def zeros(self) -> Array:
        """The weights' zero points as int16, shaped so as to broadcast."""
        zeros = np.asarray(self.weight_zero.value() if self.weight_zero else 0, np.int16)
        return zeros.reshape(-1, *[1] * (len(self.weights.dims) - self.axis - 1))

    def parts(self, sums: Term) -> dict[str, Any]:
        """The fields that every pattern has."""
        links, inputs = ChainBuilder(), (self.x, self.weights, *filter(None, [self.x_zero]))
        own = links.chain(self.finish(links, sums))
        parts = {"nodes": (self.node,), "inputs": inputs, "output": self.output, "own": own}
        return parts | {"bypassed": self.bypassed}

    def fit(self, *by_channel: Tensor | None) -> bool:
        """Whether they are as this class says, and these others vary by output channel at most."""
        x, weights = self.x, self.weights
        if self.convolves:
            shaped = len(dims(x)) in (3, 4) and is_valid_convolution(self.node, x, weights)
        else:
            shaped = len(dims(x)) >= 2 and len(dims(weights)) == 2 and 0 not in dims(weights)
        if not (shaped and weights.sized and self.output.shape):
            return False
        channels = weights.dims[self.axis]
        return (
            all(t.dtype in BYTES for t in (x, weights))
            and all(t.constant for t in (weights, self.weight_zero) if t)
            and (self.x_zero is None or is_per_tensor(self.x_zero, x))
            and all(
                t.shape in ((), (1,), (channels,)) for t in (self.weight_zero, *by_channel) if t
            )
        )


def of_integers(node: Node) -> Factors | None:
    """From ConvInteger, MatMulInteger, QLinearConv or QLinearMatMul."""
    axis = 0 if "Conv" in node.op else 1
    if node.op in ("ConvInteger", "MatMulInteger"):
        x, weights, *_ = node.reads
        found = Factors(
            node=node,
            x=x,
            x_zero=node.input(2),
            weights=weights,
            weight_zero=node.input(3),
            axis=axis,
            finish=lambda _, sums: sums,
        )
        return found if found.fit() else None
    if node.op not in ("QLinearConv", "QLinearMatMul"):
        return None
    (x, x_scale, x_zero, weights, scale, zero, y_scale, y_zero, *_), bias = (
        node.reads,
        node.input(8),
    )

    def finish(links: ChainBuilder, sums: Term) -> Term:
        trailing = _trailing(node)
        if bias:
            sums += links.read(bias, trailing).to(INT32)
        value = sums.to(FLOAT32) * (links.read(x_scale) * links.read(scale, trailing))
        offset = links.read(y_zero)
        return requantised(value, links.read(y_scale), offset, offset.dtype)

    found = Factors(
        node=node, x=x, x_zero=x_zero, weights=weights, weight_zero=zero, axis=axis, finish=finish
    )
    lone = all(is_per_tensor(tensor, x) for tensor in (x_scale, y_scale, y_zero))
    typed = y_zero.dtype in BYTES and all(t.dtype == FLOAT32 for t in (x_scale, scale, y_scale))
    return found if lone and typed and found.fit(scale, bias) else None


def of_floats(node: Node, flow: DataFlow) -> Factors | None:
    """From a Conv, Gemm or MatMul of two DequantizeLinears: the QDQ form."""
    if node.op not in ("Conv", "Gemm", "MatMul"):
        return None
    (real, weights, *_), bias = node.reads, node.input(2)
    alpha, beta, transposed = attributes.Product.of(node)
    axis = 0 if node.op == "Conv" or transposed[1] else 1
    origin = weights.origin
    if origin and (origin.domain, origin.op, len(weights.dims)) == ("", "Transpose", 2):
        axis, origin = (origin.attributes.get("perm") or (1, 0))[axis], next(origin.reads).origin
    left = Quantiser.of(flow.producer(real, "DequantizeLinear"))
    if left is None or origin is None or transposed[0] or not _is_by_channel(origin, axis):
        return None
    levels, scale, *_ = origin.reads
    whole_bias = _integer_bias(bias, left.scale, scale) if bias and alpha == beta == 1 else None

    def finish(links: ChainBuilder, sums: Term) -> Term:
        trailing = _trailing(node)
        if whole_bias:
            sums += links.read(whole_bias, trailing)
        value = sums.to(FLOAT32) * (links.read(left.scale) * links.read(scale, trailing) * alpha)
        if bias and beta and not whole_bias:
            value += links.read(bias, trailing) * const(beta, FLOAT32)
        return value

    found = Factors(
        node=node,
        x=left.source,
        x_zero=left.zero,
        weights=levels,
        weight_zero=origin.input(2),
        axis=axis,
        finish=finish,
        bypassed=(left.node,),
    )
    return found if found.fit(scale, bias if node.op == "Conv" else None) else None


def _trailing(node: Node) -> int:
    """How many axes of the result follow its channels."""
    return len(dims(next(node.reads))) - 2 if "Conv" in node.op else 0


def _is_by_channel(origin: Node, axis: int) -> bool:
    """Whether a node dequantises to float32, with one scale in all or for each of this axis."""
    if (origin.domain, origin.op) != ("", "DequantizeLinear") or origin.attributes.get(
        "block_size"
    ):
        return False
    levels, *parameters = origin.reads
    along = origin.attributes.get("axis", 1) in (axis, axis - len(levels.dims))
    typed = parameters[0].dtype == next(origin.writes).dtype == FLOAT32
    return typed and (along or all(is_per_tensor(tensor, levels) for tensor in parameters))


def _integer_bias(bias: Tensor, x_scale: Tensor, scale: Tensor) -> Tensor | None:
    """A bias as the file stores it, if that is int32 in the same steps as the sums."""
    origin = bias.origin
    if origin is None or len(bias.dims) != 1 or not _is_by_channel(origin, 0):
        return None
    levels, own, *zero = origin.reads
    if levels.dtype != INT32 or not x_scale.constant or any(t.value().any() for t in zero):
        return None
    steps, stored = np.ravel(x_scale.value() * scale.value()), np.ravel(own.value())
    alike = steps.size == stored.size or 1 in (steps.size, stored.size)
    # A sum could overflow beside a bias near the limit, which tools write for a dead channel.
    modest = np.abs(levels.value().astype(np.int64)).max(initial=0) < 2**30
    return levels if alike and modest and np.allclose(stored, steps, 1e-6, 0) else None
