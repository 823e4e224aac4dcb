"""Orders nodes so that fewer bytes are alive at once.

The search is a beam over the sets of nodes that have run. What is alive depends only on that set,
so it is exact wherever a graph is narrow, as real networks mostly are.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from moorage.graph.values import Subgraph, Tensor

_BEAM = 12
_CHOICES = 6
_MAX_NODES = 5000
_NOMINAL_SIZE = 16
"""Stands in for a size that is not known yet."""

# What backends commonly compute in place, as a view, or as part of the node before.
_OVERWRITING = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Sum", "Pow", "Sqrt", "Exp", "Erf", "Neg", "Abs"),
        *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh", "Gelu", "HardSigmoid"),
        *("HardSwish", "BatchNormalization", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    }
)

_Trail: TypeAlias = "tuple[int, _Trail] | None"


class _State(NamedTuple):
    """A partial order of the nodes, and the most bytes that it has had alive."""

    peak: int
    live: int
    done: int
    """A bit for each node that has run."""
    ready: tuple[int, ...]
    trail: _Trail


def lower_peak(graph: Subgraph) -> Subgraph:
    """The graph in an order with a lower peak, or as it is if none is found."""
    if len(graph.nodes) > _MAX_NODES:
        return graph
    costs, given = _Costs(graph), range(len(graph.nodes))
    if costs.peak(given, in_place=True) <= costs.floor:
        return graph
    order = costs.search()
    lower = costs.peak(order, in_place=True) < costs.peak(given, in_place=True)
    # A backend need not work in place, and must not be worse off for that.
    if not lower or costs.peak(order, in_place=False) > costs.peak(given, in_place=False):
        return graph
    return replace(graph, nodes=tuple(graph.nodes[index] for index in order))


def _bytes(tensor: Tensor) -> int:
    sizes = (dim if isinstance(dim, int) else _NOMINAL_SIZE for dim in tensor.shape or ())
    return math.prod(sizes) * (tensor.dtype.itemsize if tensor.dtype is not None else 1)


class _Costs:
    """What each node allocates and frees. Nodes are numbers here, and sets of them bit masks."""

    def __init__(self, graph: Subgraph) -> None:
        nodes = graph.nodes
        writers = {tensor.name: i for i, node in enumerate(nodes) for tensor in node.writes}
        reads = [{t.name: t for t in node.reads if t.name in writers} for node in nodes]
        readers: defaultdict[str, int] = defaultdict(int)
        self._followers: list[set[int]] = [set() for _ in nodes]
        for index, names in enumerate(reads):
            for name in names:
                readers[name] |= 1 << index
                self._followers[writers[name]].add(index)
        for tensor in graph.outputs:
            readers[tensor.name] |= 1 << len(nodes)  # A reader that never runs.
        self._awaited = [sum({1 << writers[name] for name in names}) for names in reads]
        self._inputs = [[(readers[n], _bytes(t)) for n, t in read.items()] for read in reads]
        self._written = [sum(map(_bytes, node.writes)) for node in nodes]
        self._unread = [sum(_bytes(t) for t in n.writes if not readers[t.name]) for n in nodes]
        self._overwrites = [not node.domain and node.op in _OVERWRITING for node in nodes]
        self.floor = max(map(self._footprint, range(len(nodes))), default=0)
        """No order has a lower peak."""

    def _footprint(self, node: int) -> int:
        read, written = sum(size for _, size in self._inputs[node]), self._written[node]
        return max(read, written) if self._overwrites[node] else read + written

    def _step(self, node: int, done: int, live: int, *, in_place: bool) -> tuple[int, int]:
        """The bytes alive while `node` runs, and after. `done` includes it."""
        freed = [size for readers, size in self._inputs[node] if readers & done == readers]
        written = self._written[node]
        reused = in_place and self._overwrites[node] and written in freed
        return live + (0 if reused else written), live + written - sum(freed) - self._unread[node]

    def peak(self, order: Sequence[int], *, in_place: bool) -> int:
        peak = live = done = 0
        for node in order:
            done |= 1 << node
            during, live = self._step(node, done, live, in_place=in_place)
            peak = max(peak, during)
        return peak

    def search(self) -> list[int]:
        ready = tuple(node for node, awaited in enumerate(self._awaited) if not awaited)
        beam = [_State(self.floor, 0, 0, ready, None)]
        for _ in self._awaited:
            reached = [after for state in beam for after in self._successors(state)]
            best: dict[int, _State] = {}
            for state in sorted(reached, key=lambda state: (state.peak, state.live)):
                best.setdefault(state.done, state)
            beam = list(best.values())[:_BEAM]
        return list(_unwind(beam[0].trail))[::-1]

    def _successors(self, state: _State) -> list[_State]:
        found = []
        for node in state.ready[:_CHOICES]:
            after = self._after(state, node)
            if after.peak == state.peak and after.live <= state.live:
                return [after]  # A step that costs nothing is never worth putting off.
            found.append(after)
        return found

    def _after(self, state: _State, node: int) -> _State:
        done = state.done | 1 << node
        during, live = self._step(node, done, state.live, in_place=True)
        woken = [n for n in self._followers[node] if self._awaited[n] & done == self._awaited[n]]
        ready = (*sorted(woken), *(other for other in state.ready if other != node))
        return _State(max(state.peak, during), live, done, ready, (node, state.trail))


def _unwind(trail: _Trail) -> Iterator[int]:
    while trail:
        node, trail = trail
        yield node
