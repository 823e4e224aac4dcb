"""Products of 8-bit tensors that no integer kernel takes.

They become float32 tasks, which hold whole numbers up to 2²⁴ exactly.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from moorage.graph.formula import Load
from moorage.graph.operators.terms import FLOAT32, INT32, Term
from moorage.graph.values import Array, Node, Tensor
from moorage.plugins.compiler._chains import RESULT, ChainBuilder
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._factors import Factors
from moorage.plugins.compiler._images import ConvolutionPattern
from moorage.plugins.compiler._patterns import Pattern, ProductPattern, TaskSite, dims
from moorage.plugins.compiler._quantisers import BYTES, is_per_tensor, requantised
from moorage.plugins.compiler._storage import Weights
from moorage.plugins.compiler._strides import Order, StridedView

_EXACT_SUM = 2**24 // 255
"""Weights of one sign that add up to this keep every partial sum exact, whatever the input."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Centred(Pattern):
    """The base of products of levels that are computed in floats.

    Each factor less its zero point. That of the first, if there is one, is the third input.
    """

    zero: Array
    """The weights' zero points, shaped so as to broadcast."""

    rearranges: ClassVar[bool] = True

    def weights(self, value: Array) -> Array:
        return super().weights(value - self.zero)

    def rearrangement(self) -> object:
        return self.zero.tolist()

    def stored_weights(self, dtypes: Collection[str]) -> Weights | None:
        levels = self.inputs[1]
        zeros = Tensor.of(repr(self.zero.tolist()), self.zero.reshape(-1).astype(levels.dtype))
        axis = 0 if isinstance(self, ConvolutionPattern) else 1
        found = Weights.quantised(levels, axis, Tensor.of("1", np.ones(1, FLOAT32)), zeros)
        return found if found.storage.dtype in dtypes else None

    def source(self, site: TaskSite) -> StridedView:
        return _centred(site, super().source(site), self.inputs[2:], self.reads(site.claim))


def _centred(
    site: TaskSite, levels: StridedView, zeros: Sequence[Tensor], order: Order | None
) -> StridedView:
    places, value = {"levels": levels}, Term(Load("levels", (), levels.dtype)).to(FLOAT32)
    for zero in map(site.builder.place, zeros):
        places["zero"] = zero
        value -= Term(Load("zero", (), zero.dtype)).to(FLOAT32)
    centred = site.builder.temporary(levels.buffer, FLOAT32, levels.shape, order)
    site.builder.map(centred, value.expr, places, "centre")
    return centred


@dataclass(frozen=True, kw_only=True, eq=False)
class _WholeConvolution(_Centred, ConvolutionPattern):
    """A convolution of 8-bit levels, in floats."""

    def anchor(self) -> Anchor:
        return replace(super().anchor(), exact=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _WholeProduct(_Centred, ProductPattern):
    """A matrix product of 8-bit levels, in floats."""

    def anchor(self) -> Anchor:
        return replace(super().anchor(), exact=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _RunTimeProduct(ProductPattern):
    """A product of two 8-bit activations.

    Both factors are centred in each run, as in a quantised attention.
    """

    zeros: tuple[tuple[Tensor, ...], ...]
    """For each factor, its zero point if it has one."""

    def anchor(self) -> Anchor:
        return replace(super().anchor(), constant=False, exact=True)

    def source(self, site: TaskSite) -> StridedView:
        return _centred(site, super().source(site), self.zeros[0], None)

    def right(self, site: TaskSite) -> StridedView:
        levels = super().right(site)
        return _centred(site, levels, self.zeros[1], levels.order)


def run_time_product(node: Node) -> Pattern | None:
    """For a MatMulInteger or QLinearMatMul that has one scale and zero point for each tensor."""
    if node.op not in ("MatMulInteger", "QLinearMatMul"):
        return None
    links, output, scaled = ChainBuilder(), next(node.writes), node.op == "QLinearMatMul"
    a, b = (cast("Tensor", node.input(at)) for at in ((0, 3) if scaled else (0, 1)))
    zeros = tuple(tuple(filter(None, [node.input(at)])) for at in ((2, 5) if scaled else (2, 3)))
    given = [t for at, t in enumerate(node.inputs) if t and at not in (0, 3 if scaled else 1)]
    if min(len(dims(a)), len(dims(b))) < 2 or not all(is_per_tensor(tensor, a) for tensor in given):
        return None
    if scaled:
        a_scale, _, b_scale, _, scale, zero = map(links.read, given)
        if {a_scale.dtype, b_scale.dtype, scale.dtype} != {FLOAT32} or zero.dtype not in BYTES:
            return None
        value = requantised(Term(RESULT) * (a_scale * b_scale), scale, zero, zero.dtype)
    elif isinstance(depth := dims(a)[-1], int) and depth * 255 <= _EXACT_SUM:
        value = Term(RESULT).to(INT32)
    else:
        return None
    if a.dtype not in BYTES or b.dtype not in BYTES:
        return None
    inputs, own = (a, b, *zeros[0], *zeros[1]), links.chain(value)
    return _RunTimeProduct(nodes=(node,), inputs=inputs, output=output, own=own, zeros=zeros)


def in_floats(factors: Factors) -> Pattern | None:
    # Requantising rounds a sum to float32 in any case. An int32 result must be right to the unit.
    if factors.output.dtype == INT32 and not _sums_are_exact(factors):
        return None
    kind = _WholeConvolution if factors.convolves else _WholeProduct
    return kind(zero=factors.zeros.astype(FLOAT32), **factors.parts(Term(RESULT).to(INT32)))


def _sums_are_exact(factors: Factors) -> bool:
    weights, axis = factors.weights, factors.axis
    if math.prod(weights.dims) // weights.dims[axis] * 255 <= _EXACT_SUM:
        return True
    centred = np.moveaxis(weights.value() - factors.zeros, axis, 0)
    rows = centred.reshape(len(centred), -1)
    return all(np.maximum(side, 0).sum(1).max() <= _EXACT_SUM for side in (rows, -rows))
