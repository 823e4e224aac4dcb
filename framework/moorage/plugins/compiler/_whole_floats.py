"""Products of 8-bit tensors for a generator without integer kernels.

They become float32 tasks, which hold whole numbers up to 2²⁴ exactly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from moorage.graph.formula import Load
from moorage.graph.operators.terms import FLOAT32, INT32, Term
from moorage.graph.values import Array
from moorage.plugins.compiler._chains import RESULT
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._factors import Factors
from moorage.plugins.compiler._images import ConvolutionPattern
from moorage.plugins.compiler._patterns import Pattern, ProductPattern, Site
from moorage.plugins.compiler._strides import StridedView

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
class _WholeConvolution(_Centred, ConvolutionPattern):
    def anchor(self) -> Anchor:
        return replace(super().anchor(), exact=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _WholeProduct(_Centred, ProductPattern):
    pass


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
