"""Finds patterns: single nodes, and the forms in which exporters spell out larger ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from moorage.graph.operators import attributes
from moorage.graph.operators.terms import FLOAT16, FLOAT32, Term
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.plugins.compiler import _factors
from moorage.plugins.compiler._chains import RESULT, Links, dtype_of
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._flow import Flow, scalar
from moorage.plugins.compiler._images import (
    ConvolutionPattern,
    PoolPattern,
    TransposedPattern,
    is_sound,
)
from moorage.plugins.compiler._integers import in_integers, pool_of_levels, reads_levels
from moorage.plugins.compiler._patterns import (
    AttentionPattern,
    NormPattern,
    Pattern,
    ProductPattern,
    SoftmaxPattern,
    dims,
)
from moorage.plugins.compiler._shelf import Shelf
from moorage.plugins.compiler._volumes import VolumePattern
from moorage.plugins.compiler._whole_floats import in_floats, run_time_product


def patterns(
    node: Node, flow: Flow, dtypes: Collection[str] = (), *, compound: bool
) -> Iterator[Pattern]:
    """The patterns that end in this node, the best first. Tasks may have these `dtypes`."""
    if node.domain or len(list(node.writes)) != 1 or not node.outputs[0]:
        return
    yield from filter(None, _quantised(node, flow, dtypes))
    for table in (_COMPOUND, _SINGLE) if compound else (_SINGLE,):
        pattern = table[node.op](node, flow) if node.op in table else None
        if pattern and all(map(_is_plain, (*pattern.inputs, pattern.output))):
            yield pattern


def anchors(subgraph: Subgraph, op: str, weight_dtypes: Collection[str] = ()) -> Iterator[Anchor]:
    """What `claim` will be shown for the nodes of one operator, for a choice among them all."""
    flow = Flow(subgraph.nodes, {tensor.name for tensor in subgraph.outputs})
    for node in (node for node in flow.nodes if node.op == op):
        found = patterns(node, flow, compound=False)
        yield from (Shelf(weight_dtypes).offer(pattern)[0] for pattern in found)


def _quantised(node: Node, flow: Flow, dtypes: Collection[str]) -> Iterator[Pattern | None]:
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


def _parts(
    nodes: tuple[Node, ...], *inputs: Tensor, finish: Callable[[Links, Term], Term] | None = None
) -> dict[str, Any]:
    """The fields that every pattern has. `finish` is what the nodes do to the task's result."""
    links, output = Links(), next(nodes[-1].writes)
    value = finish(links, Term(RESULT)) if finish else Term(RESULT)
    own = links.chain(value.to(dtype_of(output)))
    return {"nodes": nodes, "inputs": inputs, "output": output, "own": own}


def _convolution(node: Node, flow: Flow) -> Pattern | None:
    image, weights, *bias = node.reads
    rank = len(dims(image))
    if rank not in (3, 4, 5) or not is_sound(node, image, weights):
        return None

    def biased(links: Links, value: Term) -> Term:
        return value + links.read(bias[0], rank - 2).to(FLOAT32) if bias else value

    parts = _parts((node,), image, weights, finish=biased)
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


def _pool(node: Node, flow: Flow) -> Pattern | None:
    (image,) = node.reads
    planar = len(dims(image)) in (3, 4)
    return PoolPattern(function=_function(node), **_parts((node,), image)) if planar else None


def _function(pool: Node) -> Literal["max", "mean", "padded_mean"]:
    if "Average" not in pool.op:
        return "max"
    return "padded_mean" if attributes.counts_padding(pool) else "mean"


def _product(node: Node, flow: Flow) -> Pattern | None:
    left, right, *added = node.reads
    alpha, beta, turned = attributes.Product.of(node)

    def scaled(links: Links, value: Term) -> Term:
        if added and beta:
            return value * alpha + links.read(added[0]).to(FLOAT32) * beta
        return value * alpha

    if min(len(dims(left)), len(dims(right))) < 2 or (turned[0] and len(dims(left)) > 2):
        return None
    return ProductPattern(turned=turned, **_parts((node,), left, right, finish=scaled))


def _softmax_axes(node: Node) -> tuple[int, ...]:
    return attributes.softmax_axes(node, len(dims(next(node.reads))))


def _softmax(node: Node, flow: Flow) -> Pattern | None:
    # ONNX's definition rounds each step to float16, and so do the formulas.
    axes = _softmax_axes(node) if next(node.reads).dtype == FLOAT32 else ()
    return SoftmaxPattern(axes=axes, **_parts((node,), *node.reads)) if axes else None


def _layer_norm(node: Node, flow: Flow) -> Pattern | None:
    source, gain, *shift = node.reads

    def scaled(links: Links, value: Term) -> Term:
        value *= links.read(gain).to(FLOAT32)
        return value + links.read(shift[0]).to(FLOAT32) if shift else value

    if not dims(source) or node.attributes.get("axis", -1) not in (-1, len(dims(source)) - 1):
        return None
    epsilon = attributes.epsilon(node)
    return NormPattern(epsilon=epsilon, **_parts((node,), source, finish=scaled))


def _row_mean(flow: Flow, tensor: Tensor | None) -> Node | None:
    """The node that makes this tensor as the mean of each row of another."""
    node = flow.maker(tensor, "ReduceMean")
    if node is None or not node.attributes.get("keepdims", 1):
        return None
    source, *given = node.reads
    axes = [scalar(given[0])] if given else list(node.attributes.get("axes", ()))
    return node if dims(source) and axes in ([-1], [len(dims(source)) - 1]) else None


def _centring(flow: Flow, tensor: Tensor | None) -> tuple[Node, Node] | None:
    """The mean and the subtraction of `x - mean(x)`."""
    difference = flow.maker(tensor, "Sub")
    mean = _row_mean(flow, difference.input(1)) if difference else None
    if difference and mean and next(mean.reads).name == next(difference.reads).name:
        return mean, difference
    return None


def _with_scalar(node: Node | None) -> tuple[Tensor, float] | None:
    """The two sides of a node that has a lone constant, which adds no axis, on one of them."""
    if node is None:
        return None
    left, right = node.reads
    for other, number in ((left, right), (right, left))[: 2 if node.op in ("Add", "Mul") else 1]:
        if (value := scalar(number)) is not None and len(number.dims) <= len(dims(other)):
            return other, value
    return None


def _squared(node: Node) -> Tensor | None:
    left, right = node.reads
    if node.op == "Mul":
        return left if left.name == right.name else None
    sides = _with_scalar(node)
    return left if sides and sides[1] == 2 else None


def _spelt_layer_norm(node: Node, flow: Flow) -> Pattern | None:
    """`d / sqrt(mean(d ** 2) + epsilon)`, where `d` is `x - mean(x)`, made once or twice."""
    root = flow.maker(node.input(1), "Sqrt")
    total = flow.maker(root.input(0), "Add") if root else None
    if not (root and total and (sides := _with_scalar(total))):
        return None
    variance = _row_mean(flow, sides[0])
    square = flow.maker(variance.input(0), "Pow", "Mul") if variance else None
    if not (variance and square):
        return None
    above, below = _centring(flow, node.input(0)), _centring(flow, _squared(square))
    if not (above and below) or next(above[0].reads).name != next(below[0].reads).name:
        return None
    nodes = flow.in_order((*above, *below, square, variance, total, root, node))
    if not flow.closed(nodes, next(node.writes)):
        return None
    return NormPattern(epsilon=sides[1], **_parts(nodes, next(above[0].reads)))


def _unscaled(flow: Flow, tensor: Tensor) -> tuple[Tensor, float, list[Node]]:
    """What a tensor was before constants multiplied it, their product, and those nodes."""
    scale, nodes = 1.0, []
    while (node := flow.maker(tensor, "Mul", "Div")) and len(flow.readers[tensor.name]) == 1:
        sides = _with_scalar(node)
        if sides is None or not 1e-6 < sides[1] < 1e6 or tensor.name in flow.outputs:
            break
        tensor, scale = sides[0], scale * sides[1] ** (1 if node.op == "Mul" else -1)
        nodes.append(node)
    return tensor, scale, nodes


def _attention(node: Node, flow: Flow) -> Pattern | None:
    """`softmax(query @ key * scale + mask) @ value`, with the scale on any of the first three."""
    weights, value = node.reads
    softmax, rank = flow.maker(weights, "Softmax"), len(dims(weights))
    if softmax is None or rank not in (3, 4) or _softmax_axes(softmax) != (rank - 1,):
        return None
    masking = flow.maker(softmax.input(0), "Add")
    sides = list((masking or softmax).reads)
    for scores, *mask in (sides, sides[::-1]):
        scores, scale, scaling = _unscaled(flow, scores)
        if product := flow.maker(scores, "MatMul"):
            (query, early, left), (key, late, right) = (_unscaled(flow, t) for t in product.reads)
            found = (*left, *right, product, *scaling, masking or softmax, softmax, node)
            nodes, inputs = flow.in_order(found), (query, key, value, *mask)
            made = {tensor.name for each in nodes for tensor in each.writes}
            fed = all(t.name not in made for t in inputs)
            ranked = all(len(dims(t)) == rank for t in (query, key, value))
            if fed and ranked and flow.closed(nodes, next(node.writes)):
                return AttentionPattern(scale=scale * early * late, **_parts(nodes, *inputs))
    return None


_Matcher = Callable[[Node, Flow], Pattern | None]
_COMPOUND: Mapping[str, _Matcher] = {"Div": _spelt_layer_norm, "MatMul": _attention}
_SINGLE: Mapping[str, _Matcher] = {
    "AveragePool": _pool,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Gemm": _product,
    "GlobalAveragePool": _pool,
    "GlobalMaxPool": _pool,
    "LayerNormalization": _layer_norm,
    "MatMul": _product,
    "MaxPool": _pool,
    "Softmax": _softmax,
}
