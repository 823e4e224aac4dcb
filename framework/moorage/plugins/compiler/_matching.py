"""Finds patterns: single nodes, and the forms in which exporters spell out larger ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from typing import Literal

import numpy as np

from moorage.graph.operators import attributes
from moorage.graph.operators.terms import FLOAT16, FLOAT32, Term
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.plugins.compiler import _factors
from moorage.plugins.compiler._attention import attention
from moorage.plugins.compiler._chains import ChainBuilder
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._data_flow import DataFlow
from moorage.plugins.compiler._images import (
    ConvolutionPattern,
    PoolPattern,
    TransposedPattern,
    is_valid_convolution,
)
from moorage.plugins.compiler._integers import in_integers, pool_of_levels, reads_levels
from moorage.plugins.compiler._norms import norm, spelt_layer_norm, spelt_rms_norm
from moorage.plugins.compiler._panel_constants import PanelConstants
from moorage.plugins.compiler._patterns import (
    Pattern,
    ProductPattern,
    SoftmaxPattern,
    dims,
    pattern_fields,
)
from moorage.plugins.compiler._volumes import VolumePattern
from moorage.plugins.compiler._whole_floats import in_floats, run_time_product


def patterns(
    node: Node, flow: DataFlow, dtypes: Collection[str] = (), *, compound: bool
) -> Iterator[Pattern]:
    """The patterns that end in this node, the best first. Tasks may have these `dtypes`."""
    if node.domain or len(list(node.writes)) != 1 or not node.outputs[0]:
        return
    yield from filter(None, _quantised(node, flow, dtypes))
    matchers = (*(_COMPOUND.get(node.op, ()) if compound else ()), _SINGLE.get(node.op))
    found = (match(node, flow) for match in matchers if match)
    attentions = attention(node, flow) if compound and node.op == "MatMul" else ()
    for pattern in chain(attentions, found):
        if pattern and all(map(_is_plain, (*pattern.inputs, pattern.output))):
            yield pattern


def anchors(subgraph: Subgraph, op: str, weight_dtypes: Collection[str] = ()) -> Iterator[Anchor]:
    """What `claim` will be shown for the nodes of one operator, for a choice among them all."""
    flow = DataFlow(subgraph.nodes, {tensor.name for tensor in subgraph.outputs})
    for node in (node for node in flow.nodes if node.op == op):
        found = patterns(node, flow, compound=False)
        yield from (PanelConstants(weight_dtypes).offer(pattern)[0] for pattern in found)


def _quantised(node: Node, flow: DataFlow, dtypes: Collection[str]) -> Iterator[Pattern | None]:
    factors = _factors.of_integers(node)
    if "int32" in dtypes:
        found = factors or _factors.of_floats(node, flow)
        if found and reads_levels(dtypes, found.x):
            yield in_integers(found)
        if _SINGLE.get(node.op) is _pool and (pool := pool_of_levels(node, flow, _function(node))):
            yield pool if reads_levels(dtypes, pool.inputs[0]) else None
    yield in_floats(factors) if factors else run_time_product(node)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype in (FLOAT32, FLOAT16) and tensor.shape is not None


def _convolution(node: Node, flow: DataFlow) -> Pattern | None:
    image, weights, *bias = node.reads
    rank = len(dims(image))
    if rank not in (3, 4, 5) or not is_valid_convolution(node, image, weights):
        return None

    def biased(links: ChainBuilder, value: Term) -> Term:
        return value + links.read(bias[0], rank - 2).to(FLOAT32) if bias else value

    parts = pattern_fields((node,), image, weights, finish=biased)
    if node.op == "Conv":
        return VolumePattern(**parts) if rank == 5 else ConvolutionPattern(**parts)
    if rank == 5 or not _has_phases(node, weights):
        return None
    return TransposedPattern(finite=bool(np.isfinite(weights.value()).all()), **parts)


def _has_phases(node: Node, weights: Tensor) -> bool:
    steps = attributes.Steps.of(node)
    plain = steps.group == 1 and set(steps.dilations) <= {1}
    axes = zip(weights.dims[2:], steps.strides, strict=False)
    return weights.constant and plain and all(taps >= stride for taps, stride in axes)


def _pool(node: Node, flow: DataFlow) -> Pattern | None:
    (image,) = node.reads
    planar = len(dims(image)) in (3, 4)
    return (
        PoolPattern(function=_function(node), **pattern_fields((node,), image)) if planar else None
    )


def _function(pool: Node) -> Literal["max", "mean", "padded_mean"]:
    if "Average" not in pool.op:
        return "max"
    return "padded_mean" if attributes.counts_padding(pool) else "mean"


def _product(node: Node, flow: DataFlow) -> Pattern | None:
    left, right, *added = node.reads
    alpha, beta, transposed = attributes.Product.of(node)

    def scaled(links: ChainBuilder, value: Term) -> Term:
        if added and beta:
            return value * alpha + links.read(added[0]).to(FLOAT32) * beta
        return value * alpha

    if min(len(dims(left)), len(dims(right))) < 2 or (transposed[0] and len(dims(left)) > 2):
        return None
    return ProductPattern(
        transposed=transposed, **pattern_fields((node,), left, right, finish=scaled)
    )


def _softmax_axes(node: Node) -> tuple[int, ...]:
    return attributes.softmax_axes(node, len(dims(next(node.reads))))


def _softmax(node: Node, flow: DataFlow) -> Pattern | None:
    # ONNX's definition rounds each step to float16, and so do the formulas.
    axes = _softmax_axes(node) if next(node.reads).dtype == FLOAT32 else ()
    return SoftmaxPattern(axes=axes, **pattern_fields((node,), *node.reads)) if axes else None


_Matcher = Callable[[Node, DataFlow], Pattern | None]
_COMPOUND: Mapping[str, tuple[_Matcher, ...]] = {
    "Div": (spelt_layer_norm, spelt_rms_norm),
    "Mul": (spelt_rms_norm,),
}
_SINGLE: Mapping[str, _Matcher] = {
    "AveragePool": _pool,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Gemm": _product,
    "GlobalAveragePool": _pool,
    "GlobalMaxPool": _pool,
    "LayerNormalization": norm,
    "MatMul": _product,
    "MaxPool": _pool,
    "RMSNormalization": norm,
    "Softmax": _softmax,
}
