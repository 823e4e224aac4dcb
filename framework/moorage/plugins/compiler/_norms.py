"""Layer and RMS normalisation of rows: single nodes, and the ways that exporters spell them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from moorage.graph.operators import attributes
from moorage.graph.operators.terms import FLOAT32, Term
from moorage.graph.values import Node, Tensor
from moorage.plugins.compiler._chains import ChainBuilder
from moorage.plugins.compiler._claims import Anchor
from moorage.plugins.compiler._data_flow import DataFlow, scalar, with_scalar
from moorage.plugins.compiler._patterns import Pattern, TaskSite, dims, pattern_fields
from moorage.plugins.compiler._tasks import LayerNorm, Task


@dataclass(frozen=True, kw_only=True, eq=False)
class NormPattern(Pattern):
    """The nodes of one layer or RMS normalisation."""

    epsilon: float
    centred: bool = True

    def anchor(self) -> Anchor:
        features = frozenset(() if self.centred else ("rms",))
        shape = dims(self.inputs[0])
        return Anchor(kind=LayerNorm, input=shape, output=dims(self.output), features=features)

    def task(self, site: TaskSite) -> Task:
        source = site.dense(site.builder.place(self.inputs[0]))
        shape = (source.size // source.shape[-1], source.shape[-1])
        return LayerNorm(
            input=site.view("input", source.reshaped(shape)),
            epsilon=self.epsilon,
            centred=self.centred,
            **site.common(site.output.reshaped(shape)),
        )


def norm(node: Node, flow: DataFlow) -> Pattern | None:
    """LayerNormalization or RMSNormalization, on the last axis."""
    source, gain, *shift = node.reads

    def scaled(links: ChainBuilder, value: Term) -> Term:
        value *= links.read(gain).to(FLOAT32)
        return value + links.read(shift[0]).to(FLOAT32) if shift else value

    if not dims(source) or node.attributes.get("axis", -1) not in (-1, len(dims(source)) - 1):
        return None
    return NormPattern(
        epsilon=attributes.epsilon(node),
        centred=node.op == "LayerNormalization",
        **pattern_fields((node,), source, finish=scaled),
    )


class _Root(NamedTuple):
    """`sqrt(mean(source ** 2) + epsilon)`, for each row."""

    nodes: tuple[Node, ...]
    source: Tensor
    epsilon: float


def spelt_layer_norm(node: Node, flow: DataFlow) -> Pattern | None:
    """`d / sqrt(mean(d ** 2) + epsilon)`, where `d` is `x - mean(x)`, made once or twice."""
    if (root := _root(flow, node.input(1))) is None:
        return None
    above, below = _centring(flow, node.input(0)), _centring(flow, root.source)
    if not (above and below) or next(above[0].reads).name != next(below[0].reads).name:
        return None
    nodes = flow.in_order((*above, *below, *root.nodes, node))
    if not flow.is_self_contained(nodes, next(node.writes)):
        return None
    return NormPattern(epsilon=root.epsilon, **pattern_fields(nodes, next(above[0].reads)))


def spelt_rms_norm(node: Node, flow: DataFlow) -> Pattern | None:
    """`x / sqrt(mean(x ** 2) + epsilon)`, or `x` times the inverse of that root."""
    left, right = node.reads
    if node.op == "Div":
        choices = [(left, _root(flow, right))]
    else:
        choices = [(left, _inverse_root(flow, right)), (right, _inverse_root(flow, left))]
    for source, root in choices:
        if root and root.source.name == source.name:
            nodes = flow.in_order((*root.nodes, node))
            if flow.is_self_contained(nodes, next(node.writes)):
                return NormPattern(
                    epsilon=root.epsilon, centred=False, **pattern_fields(nodes, source)
                )
    return None


def _inverse_root(flow: DataFlow, tensor: Tensor) -> _Root | None:
    if (node := flow.producer(tensor, "Reciprocal", "Div")) is None:
        return None
    *one, divisor = node.reads
    if one and (scalar(one[0]) != 1 or len(one[0].dims) > len(dims(divisor))):
        return None
    root = _root(flow, divisor)
    return root and root._replace(nodes=(*root.nodes, node))


def _root(flow: DataFlow, tensor: Tensor | None) -> _Root | None:
    root = flow.producer(tensor, "Sqrt")
    total = flow.producer(root.input(0), "Add") if root else None
    if not (root and total and (sides := with_scalar(total))):
        return None
    mean = _row_mean(flow, sides[0])
    square = flow.producer(mean.input(0), "Pow", "Mul") if mean else None
    if not (mean and square and (source := _squared(square))):
        return None
    return _Root((square, mean, total, root), source, sides[1])


def _row_mean(flow: DataFlow, tensor: Tensor | None) -> Node | None:
    """The node that makes this tensor as the mean of each row of another."""
    node = flow.producer(tensor, "ReduceMean")
    if node is None or not node.attributes.get("keepdims", 1):
        return None
    source, *given = node.reads
    axes = [scalar(given[0])] if given else list(node.attributes.get("axes", ()))
    return node if dims(source) and axes in ([-1], [len(dims(source)) - 1]) else None


def _centring(flow: DataFlow, tensor: Tensor | None) -> tuple[Node, Node] | None:
    """The mean and the subtraction of `x - mean(x)`."""
    difference = flow.producer(tensor, "Sub")
    mean = _row_mean(flow, difference.input(1)) if difference else None
    if difference and mean and next(mean.reads).name == next(difference.reads).name:
        return mean, difference
    return None


def _squared(node: Node) -> Tensor | None:
    left, right = node.reads
    if node.op == "Mul":
        return left if left.name == right.name else None
    sides = with_scalar(node)
    return left if sides and sides[1] == 2 else None
