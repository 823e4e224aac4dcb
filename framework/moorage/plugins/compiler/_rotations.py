"""Finds rotary embeddings that are spelt out, and makes one node, and so one nest, of each.

A rotation turns each element of a head's low half with its partner in the high half.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from moorage.graph.operators.terms import FLOAT32
from moorage.graph.values import PRIVATE_DOMAIN, Node, Tensor
from moorage.plugins.compiler._data_flow import DataFlow, scalar
from moorage.plugins.compiler._patterns import dims


class _Rotation(NamedTuple):
    """The nodes that spell out one rotary embedding."""

    nodes: Sequence[Node]
    inputs: tuple[Tensor, Tensor, Tensor]
    """The heads, the cosines and the sines."""
    halved: bool
    """Whether both halves share the angles, which are then half as wide as a head."""


class _Product(NamedTuple):
    """A Mul, and its two inputs."""

    node: Node
    factor: Tensor
    other: Tensor


def with_rotations(nodes: Sequence[Node], outputs: Collection[str]) -> list[Node]:
    """The nodes, with the last of each rotation replaced. Its others are then dead."""
    flow = DataFlow(nodes, outputs)

    def fused(node: Node) -> Node:
        find = {"Add": _with_swapped_halves, "Concat": _half_by_half}.get(node.op)
        if find is None or node.domain or len(node.inputs) != 2:
            return node
        for found in find(node, flow):
            plain = all(t.dtype == FLOAT32 and t.shape for t in found.inputs)
            if plain and flow.is_self_contained((*found.nodes, node), next(node.writes)):
                settings = {"halved": int(found.halved)}
                return Node(
                    node.name, "Rotate", found.inputs, node.outputs, settings, 1, PRIVATE_DOMAIN
                )
        return node

    return list(map(fused, nodes))


def _with_swapped_halves(total: Node, flow: DataFlow) -> Iterator[_Rotation]:
    """As Hugging Face writes it: `x * cos + concat(-high, low) * sin`."""
    for straight, crossed in _pairs_of_products(total, flow):
        join = flow.producer(crossed.factor, "Concat")
        minus = flow.producer(join.input(0), "Neg") if join and len(join.inputs) == 2 else None
        if join and minus and _is_on_last_axis(join, crossed.factor):
            whole = _whole_of(flow, join.input(1), minus.input(0))
            if whole and whole.name == straight.factor.name:
                nodes = (straight.node, crossed.node, join, minus)
                yield _Rotation(nodes, (whole, straight.other, crossed.other), halved=False)


def _half_by_half(join: Node, flow: DataFlow) -> Iterator[_Rotation]:
    """As the standard defines it: `concat(cos * low - sin * high, sin * low + cos * high)`."""
    real, imaginary = flow.producer(join.input(0), "Sub"), flow.producer(join.input(1), "Add")
    if not (real and imaginary and _is_on_last_axis(join, next(join.writes))):
        return
    terms = {
        frozenset((p.factor.name, p.other.name)): p.node
        for t in imaginary.reads
        for p in _products(flow, t)
    }
    for low in _products(flow, real.input(0)):
        for high in _products(flow, real.input(1)):
            crossed = [
                frozenset((a.factor.name, b.other.name)) for a, b in ((low, high), (high, low))
            ]
            whole = _whole_of(flow, low.factor, high.factor)
            if whole and terms.keys() == set(crossed):
                nodes = (real, imaginary, low.node, high.node, *terms.values())
                yield _Rotation(nodes, (whole, low.other, high.other), halved=True)


def _products(flow: DataFlow, tensor: Tensor | None) -> Iterator[_Product]:
    """The Mul that makes a tensor, with its sides in each order."""
    if node := flow.producer(tensor, "Mul"):
        left, right = node.reads
        yield from (_Product(node, left, right), _Product(node, right, left))


def _pairs_of_products(total: Node, flow: DataFlow) -> Iterator[tuple[_Product, _Product]]:
    for left in _products(flow, total.input(0)):
        for right in _products(flow, total.input(1)):
            yield from ((left, right), (right, left))


def _is_on_last_axis(node: Node, tensor: Tensor) -> bool:
    return node.attributes.get("axis", 0) in (-1, len(dims(tensor)) - 1)


def _whole_of(flow: DataFlow, low: Tensor | None, high: Tensor | None) -> Tensor | None:
    """The tensor whose two halves, along its last axis, these are."""
    first, second = flow.producer(low, "Slice", "Split"), flow.producer(high, "Slice", "Split")
    if not (low and high and first and second):
        return None
    whole = next(first.reads)
    width = dims(whole)[-1] if dims(whole) else None
    if type(width) is not int or not width or width % 2 or next(second.reads).name != whole.name:
        return None
    if any(dims(half)[-1:] != (width // 2,) for half in (low, high)):
        return None
    if first.op == "Split":
        halves = [tensor.name for tensor in first.writes] == [low.name, high.name]
        return whole if halves and _is_on_last_axis(first, whole) else None
    starts = [_start(node, len(dims(whole))) for node in (first, second)]
    return whole if starts[0] == 0 and starts[1] in (width // 2, -width // 2) else None


def _start(node: Node, rank: int) -> float | None:
    """Where a Slice begins, if it takes neighbours along the last axis alone."""
    if node.op != "Slice" or scalar(node.input(3)) not in (-1, rank - 1):
        return None
    return scalar(node.input(1)) if node.input(4) is None or scalar(node.input(4)) == 1 else None
