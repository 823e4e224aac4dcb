"""Finds the caches that a graph extends, and stores them so that extending one moves nothing.

A *cache* is an input that comes out again with more tokens at its end. Its *stored* form has the
axis of the tokens first. The past is then the first bytes of the present, whatever their lengths,
so both can lie at one address. The model's nodes read it through a Transpose, a mere view.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moorage.graph.edit import (
    Names,
    bodies,
    map_bodies,
    substitute,
    walk,
    with_bodies,
    without_dead_code,
)
from moorage.graph.values import PRIVATE_DOMAIN, Node, Subgraph, Tensor

_OPSET = 17
_Item = TypeVar("_Item")


class Append(NamedTuple):
    """How a node makes the present of the past."""

    axis: int
    new: tuple[Tensor, ...]
    placing: tuple[Tensor, ...] = ()
    """Where the tokens are scattered and not joined on: each sequence's start, and the pads."""


@dataclass(frozen=True, slots=True)
class Cache:
    """An input, the name of the output that extends it, and the axis along which it does."""

    past: Tensor
    present: str
    axis: int


def tokens_first(items: Sequence[_Item], axis: int) -> tuple[_Item, ...]:
    """Something for each axis of a cache, in the order in which the axes are stored."""
    return (items[axis], *items[:axis], *items[axis + 1 :])


def model_order(rank: int, axis: int) -> tuple[int, ...]:
    """The permutation that gives a stored cache the model's layout again."""
    return (*range(1, axis + 1), 0, *range(axis + 1, rank))


class Producers:
    """The node that makes each tensor of a graph, and of the graphs inside it."""

    def __init__(self, graph: Subgraph) -> None:
        self._nodes = {tensor.name: node for node in walk(graph) for tensor in node.writes}

    def extension(self, present: str, past: Tensor) -> Append | None:
        """How `present` extends `past`, at least on one side of each `If` that it comes out of."""
        node = self._nodes.get(present)
        if node is None or node.domain or not past.shape:
            return None
        if node.op == "If":
            found = (self.extension(inner.name, past) for inner in _results(node, present))
            return next(filter(None, found), None)
        axis = node.attributes.get("axis", -2) % len(past.shape)
        first, rest = node.input(0), [*node.reads][1:]
        if node.op == "Concat" and first and first.name == past.name:
            return Append(axis, tuple(rest))
        if node.op == "TensorScatter" and first and len(rest) == 2:
            pads = self._open_pads(first, past)
            if pads and node.attributes.get("mode", "linear") == "linear":
                return Append(axis, (rest[0],), (rest[1], pads))
        return None

    def is_computed_from(self, result: str, source: str) -> bool:
        """Whether some of the result's elements may be. Passing the source on does not count."""
        waiting, seen = [(result, True)], set[tuple[str, bool]]()
        while waiting:
            name, unchanged = step = waiting.pop()
            if name == source and not unchanged:
                return True
            if step in seen or (node := self._nodes.get(name)) is None:
                continue
            seen.add(step)
            if node.op not in ("Shape", "Size"):
                reads = _results(node, name) if node.op == "If" else node.reads
                waiting += ((t.name, unchanged and node.op in ("If", "Identity")) for t in reads)
        return False

    def _open_pads(self, padded: Tensor, past: Tensor) -> Tensor | None:
        """The pads, if zeros are added to the past by an amount that each run decides."""
        node = self._nodes.get(padded.name)
        if node is None or (node.domain, node.op) != ("", "Pad") or len([*node.reads]) != 2:
            return None
        source, pads = node.reads
        zeros = node.attributes.get("mode", "constant") == "constant"
        return pads if zeros and source.name == past.name and not pads.constant else None


def _results(branching: Node, output: str) -> list[Tensor]:
    """What each side of an `If` gives for one of its outputs."""
    position = [tensor and tensor.name for tensor in branching.outputs].index(output)
    return [side.outputs[position] for side in bodies(branching).values()]


def with_stored_caches(graph: Subgraph, caches: Sequence[Cache]) -> Subgraph:
    """The graph with these inputs and outputs in their stored form, under the same names."""
    rewriter = _Rewriter(graph)
    stored = {cache.past.name: cache for cache in caches}
    inputs = tuple(
        _stored(stored[t.name].past, stored[t.name]) if t.name in stored else t
        for t in graph.inputs
    )
    return replace(rewriter.graph(graph, stored, {c.present: c for c in caches}), inputs=inputs)


def _stored(tensor: Tensor, cache: Cache) -> Tensor:
    """Its sizes are the past's, but for the number of tokens."""
    sizes = tokens_first(cache.past.shape or (), cache.axis)
    length = sizes[0] if tensor.name == cache.past.name else None
    return Tensor(tensor.name, tensor.dtype, (length, *sizes[1:]))


class _Rewriter:
    """One pass over a graph, which puts the tokens of its caches along their first axis."""

    def __init__(self, graph: Subgraph) -> None:
        nodes = list(walk(graph))
        tensors = (tensor for node in nodes for tensor in (*node.reads, *node.writes))
        self._names = Names(tensor.name for tensor in (*graph.inputs, *tensors))
        self._node_names, self._producers = Names(node.name for node in nodes), Producers(graph)

    def graph(
        self, graph: Subgraph, outer: Mapping[str, Cache], wanted: Mapping[str, Cache]
    ) -> Subgraph:
        """`outer` names the tensors that come in stored, and `wanted` the outputs that must be."""
        stored, views, nodes = dict(outer), dict[str, Tensor](), list[Node]()
        for node in graph.nodes:
            own = {t.name: wanted[t.name] for t in node.writes if t.name in wanted}
            if (node.domain, node.op) == ("", "If"):
                nodes.append(self._branching(node, stored, own))
            elif not node.domain and node.op == "Shape" and next(node.reads).name in stored:
                self._measure(node, stored[next(node.reads).name], nodes)
            else:
                for tensor in (t for t in node.reads if t.name in stored and t.name not in views):
                    views[tensor.name] = self._view(tensor, stored[tensor.name], nodes)
                self._add(node, views, own, nodes)
            stored |= own
        outputs = (_stored(t, wanted[t.name]) if t.name in wanted else t for t in graph.outputs)
        return without_dead_code(Subgraph(tuple(nodes), graph.inputs, tuple(outputs)))

    def _branching(self, node: Node, stored: Mapping[str, Cache], own: Mapping[str, Cache]) -> Node:
        def side(graph: Subgraph) -> Subgraph:
            pairs = zip(node.outputs, graph.outputs, strict=True)
            wanted = {inner.name: own[t.name] for t, inner in pairs if t and t.name in own}
            return self.graph(graph, stored, wanted)

        node = with_bodies(node, {name: side(graph) for name, graph in bodies(node).items()})
        outputs = (t and (_stored(t, own[t.name]) if t.name in own else t) for t in node.outputs)
        return replace(node, outputs=tuple(outputs))

    def _measure(self, node: Node, cache: Cache, nodes: list[Node]) -> None:
        """A view that only `Shape` read would have to be made, as the output of its part."""
        rank = len(cache.past.shape or ())
        order = model_order(rank, cache.axis)[
            node.attributes.get("start", 0) : node.attributes.get("end")
        ]
        sizes = self._like(Tensor(node.name, np.dtype(np.int64), (rank,)))
        picks = Tensor.of(self._names.fresh(f"{node.name}/order"), np.array(order, np.int64))
        nodes.append(self._node("Shape", [_stored(next(node.reads), cache)], sizes))
        nodes.append(self._node("Gather", [sizes, picks], next(node.writes), axis=0))

    def _view(self, tensor: Tensor, cache: Cache, nodes: list[Node]) -> Tensor:
        view, order = self._like(tensor), model_order(len(cache.past.shape or ()), cache.axis)
        nodes.append(self._node("Transpose", [_stored(tensor, cache)], view, perm=order))
        return view

    def _add(
        self, node: Node, views: Mapping[str, Tensor], own: Mapping[str, Cache], nodes: list[Node]
    ) -> None:
        for name, cache in own.items():
            extension = self._producers.extension(name, cache.past)
            if extension and extension.axis == cache.axis:
                self._extend(node, extension, cache, views, nodes)
                return
        plain = {t.name: self._like(t) for t in node.writes if t.name in own}
        inner = map_bodies(node, lambda body: substitute(body, views))
        nodes.append(inner.with_tensors({**views, **plain}))
        for tensor in (t for t in node.writes if t.name in own):
            cache = own[tensor.name]
            nodes.append(self._to_stored(plain[tensor.name], _stored(tensor, cache), cache))

    def _extend(
        self,
        node: Node,
        extension: Append,
        cache: Cache,
        views: Mapping[str, Tensor],
        nodes: list[Node],
    ) -> None:
        inputs = [_stored(cache.past, cache)]
        for tensor in (views.get(t.name, t) for t in extension.new):
            inputs.append(_stored(self._like(tensor), cache))
            nodes.append(self._to_stored(tensor, inputs[-1], cache))
        present = _stored(next(node.writes), cache)
        if extension.placing:
            scatter = self._node("Append", [*inputs, *extension.placing], present, axis=cache.axis)
            nodes.append(replace(scatter, name=node.name, domain=PRIVATE_DOMAIN, opset=1))
        else:
            nodes.append(replace(self._node("Concat", inputs, present, axis=0), name=node.name))

    def _to_stored(self, source: Tensor, result: Tensor, cache: Cache) -> Node:
        order = tokens_first(range(len(cache.past.shape or ())), cache.axis)
        return self._node("Transpose", [source], result, perm=order)

    def _like(self, tensor: Tensor) -> Tensor:
        return Tensor(self._names.fresh(tensor.name), tensor.dtype, tensor.shape)

    def _node(self, op: str, inputs: Sequence[Tensor], output: Tensor, **given: Any) -> Node:
        name = self._node_names.fresh(f"{output.name}/{op}")
        return Node(name, op, tuple(inputs), (output,), given, _OPSET)
