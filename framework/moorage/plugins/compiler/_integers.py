"""Patterns whose tasks read 8-bit levels, for a generator that declares such types."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from moorage.graph.formula import Load
from moorage.graph.operators.terms import FLOAT32, Term, lowest, maximum
from moorage.graph.values import Array, Node, Tensor
from moorage.plugins.compiler._chains import RESULT, SUMS, ChainBuilder, dtype_of
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._data_flow import DataFlow, scalar
from moorage.plugins.compiler._factors import Factors
from moorage.plugins.compiler._images import ConvolutionPattern, PoolPattern
from moorage.plugins.compiler._patterns import Pattern, ProductPattern, TaskSite, dims
from moorage.plugins.compiler._quantisers import BYTES, Quantiser
from moorage.plugins.compiler._tasks import Convolution, MatMul, Task


def reads_levels(dtypes: Collection[str], tensor: Tensor) -> bool:
    """Whether a generator with these `task_dtypes` may be shown this tensor as a task's input."""
    return tensor.dtype in BYTES and {"int32", str(tensor.dtype)} <= set(dtypes)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Integer(Pattern):
    """A product of levels. The input's zero point, if there is one, is the third input."""

    zeros: Array
    """The weights' zero points, shaped so as to broadcast."""
    weight_range: tuple[int, int]

    raw: ClassVar[Load] = SUMS
    needs_packing: ClassVar[bool] = True

    def widened(self, value: Array) -> Array:
        return np.subtract(value, self.zeros, dtype=np.int16)

    def rearrangement(self) -> object:
        return super().rearrangement(), self.zeros.tolist()

    def _with_range(self, anchor: Anchor) -> Anchor:
        return replace(anchor, dtype=self.dtype, weight_range=self.weight_range)

    def _with_zero(self, task: Task, site: TaskSite) -> Task:
        assert isinstance(task, Convolution | MatMul)
        zeros = [site.view("zero", site.builder.place(zero)) for zero in self.inputs[2:]]
        return replace(task, zero=next(iter(zeros), None))


@dataclass(frozen=True, kw_only=True, eq=False)
class _IntegerConvolution(_Integer, ConvolutionPattern):
    """A convolution of 8-bit levels."""

    def anchor(self) -> Anchor:
        return self._with_range(super().anchor())

    def task(self, site: TaskSite) -> Task:
        return self._with_zero(super().task(site), site)


@dataclass(frozen=True, kw_only=True, eq=False)
class _IntegerProduct(_Integer, ProductPattern):
    """A matrix product of 8-bit levels."""

    def anchor(self) -> Anchor:
        return self._with_range(super().anchor())

    def task(self, site: TaskSite) -> Task:
        return self._with_zero(super().task(site), site)


def in_integers(factors: Factors) -> Pattern:
    parts = factors.parts(Term(SUMS))
    parts |= {"dtype": factors.x.dtype, "zeros": factors.zeros, "weight_range": _range(factors)}
    if factors.convolves:
        return _IntegerConvolution(**parts)
    return _IntegerProduct(transposed=(False, factors.axis == 0), **parts)


def _range(factors: Factors) -> tuple[int, int]:
    levels, zeros = factors.weights.value(), factors.zeros
    if (zeros == zeros.flat[0]).all():
        return int(levels.min()) - int(zeros.flat[0]), int(levels.max()) - int(zeros.flat[0])
    centred = np.subtract(levels, zeros, dtype=np.int16)
    return int(centred.min()), int(centred.max())


def pool_of_levels(
    node: Node, flow: DataFlow, function: Literal["max", "mean", "padded_mean"]
) -> Pattern | None:
    """A MaxPool of levels, or a pool that may come before its DequantizeLinear instead of after."""
    image, output, links = next(node.reads), next(node.writes), ChainBuilder()
    bypassed: tuple[Node, ...] = ()
    if image.dtype in BYTES:
        value = maximum(Term(RESULT), lowest(dtype_of(image))).to(dtype_of(image))
    else:
        before = Quantiser.of(flow.producer(image, "DequantizeLinear"))
        padded = any(node.attributes.get("pads", ())) or "SAME" in node.attributes.get(
            "auto_pad", ""
        )
        if not (before and (scalar(before.scale) or 0) > 0) or (padded and "padded" in function):
            return None
        zero = links.read(before.zero).to(FLOAT32) if before.zero else 0
        value = (Term(RESULT) - zero) * links.read(before.scale)
        image, bypassed = before.source, (before.node,)
    if len(dims(image)) not in (3, 4) or output.shape is None:
        return None
    return PoolPattern(
        nodes=(node,),
        inputs=(image,),
        output=output,
        own=links.chain(value),
        bypassed=bypassed,
        dtype=dtype_of(image),
        function=function,
    )
