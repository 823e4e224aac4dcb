"""Products of 8-bit tensors as float32 tasks, which hold whole numbers up to 2²⁴ exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from moorage.graph.formula import Load
from moorage.graph.operators.quantisation import quantised
from moorage.graph.operators.terms import FLOAT32, INT32, Term
from moorage.graph.values import Array, Node, Tensor
from moorage.plugins.compiler._chains import RESULT, Links
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._images import ConvolutionPattern, is_sound
from moorage.plugins.compiler._patterns import Pattern, ProductPattern, Site, dims
from moorage.plugins.compiler._strides import StridedView

_BYTES = (np.int8, np.uint8)
_EXACT_SUM = 2**24 // 255
"""Weights of one sign that add up to this keep every partial sum exact, whatever the input."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Centred(Pattern):
    """Each factor less its zero point. That of the first, if there is one, is the third input."""

    zero: Array
    """The weights' zero points, shaped so as to broadcast."""

    rearranges: ClassVar[bool] = True

    def weights(self, value: Array) -> Array:
        return super().weights(value - self.zero)

    def rearrangement(self) -> object:
        return self.zero.tolist()

    def source(self, site: Site) -> StridedView:
        builder, levels = site.builder, super().source(site)
        places, value = {"levels": levels}, Term(Load("levels", (), levels.dtype)).to(FLOAT32)
        for zero in map(builder.place, self.inputs[2:]):
            places["zero"] = zero
            value -= Term(Load("zero", (), zero.dtype)).to(FLOAT32)
        centred = builder.spare(levels.buffer, FLOAT32, levels.shape, self.reads(site.claim))
        builder.map(centred, value.expr, places, "centre")
        return centred


@dataclass(frozen=True, kw_only=True, eq=False)
class _IntegerConvolution(_Centred, ConvolutionPattern):
    def anchor(self) -> Anchor:
        return replace(super().anchor(), exact=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _IntegerProduct(_Centred, ProductPattern):
    pass


class _Operands(NamedTuple):
    """A node's inputs. Scales come only with a result that is quantised again."""

    x: Tensor
    weights: Tensor
    x_zero: Tensor | None
    weight_zero: Tensor | None
    scales: tuple[Tensor, ...] = ()
    """Those of the input, the weights and the result, and then the result's zero point."""
    bias: Tensor | None = None

    @classmethod
    def of(cls, node: Node) -> _Operands:
        if not node.op.startswith("QLinear"):
            x, weights, *_ = node.reads
            return cls(x, weights, node.input(2), node.input(3))
        x, x_scale, x_zero, weights, scale, zero, y_scale, y_zero, *_ = node.reads
        return cls(x, weights, x_zero, zero, (x_scale, scale, y_scale, y_zero), node.input(8))

    def fit(self, filters: int) -> bool:
        """Whether the weights are constant, and only their parameters vary, by filter."""
        lone = (self.x_zero, *self.scales[:1], *self.scales[2:])
        each = (self.weight_zero, *self.scales[1:2], self.bias)
        return (
            all(t.dtype in _BYTES for t in (self.x, self.weights))
            and all(t.dtype == FLOAT32 for t in self.scales[:3])
            and all(t.constant for t in (self.weights, self.weight_zero) if t)
            and all(t.shape in ((), (1,)) for t in lone if t)
            and all(t.shape in ((), (1,), (filters,)) for t in each if t)
        )


def integer_pattern(node: Node) -> Pattern | None:
    operands, output, convolves = _Operands.of(node), next(node.writes), "Conv" in node.op
    x, weights = operands.x, operands.weights
    if convolves:
        shaped = len(dims(x)) in (3, 4) and is_sound(node, x, weights)
    else:
        shaped = len(dims(x)) >= 2 and len(dims(weights)) == 2 and 0 not in dims(weights)
    axis = 0 if convolves else 1
    if not (shaped and weights.sized and output.shape and operands.fit(weights.dims[axis])):
        return None
    zero = np.float32(operands.weight_zero.value() if operands.weight_zero else 0)
    zeros = np.reshape(zero, (-1, *[1] * (len(weights.dims) - axis - 1)))
    # Requantising rounds a sum to float32 in any case. An int32 result must be right to the unit.
    if not operands.scales and not _sums_are_exact(weights, zeros, axis):
        return None
    links = Links()
    value = _finished(links, operands, len(dims(x)) - 2 if convolves else 0)
    inputs = (x, weights, *filter(None, [operands.x_zero]))
    parts: dict[str, Any] = {"nodes": (node,), "inputs": inputs, "output": output}
    kind = _IntegerConvolution if convolves else _IntegerProduct
    return kind(zero=zeros, own=links.chain(value), **parts)


def _sums_are_exact(weights: Tensor, zeros: Array, axis: int) -> bool:
    if math.prod(weights.dims) // weights.dims[axis] * 255 <= _EXACT_SUM:
        return True
    centred = np.moveaxis(weights.value() - zeros.astype(np.int16), axis, 0)
    rows = centred.reshape(len(centred), -1)
    return all(np.maximum(side, 0).sum(1).max() <= _EXACT_SUM for side in (rows, -rows))


def _finished(links: Links, operands: _Operands, trailing: int) -> Term:
    sums = Term(RESULT).to(INT32)
    if operands.bias:
        sums += links.read(operands.bias, trailing).to(INT32)
    if not operands.scales:
        return sums
    x_scale, scale, y_scale, y_zero = operands.scales
    factor = links.read(x_scale) * links.read(scale, trailing) / links.read(y_scale)
    zero = links.read(y_zero)
    return quantised(sums.to(FLOAT32) * factor, zero, zero.dtype)
