"""Rewriting nodes into the forms that only some backends declare, before any node is placed.

A node is *lowered* if the first backend that could run it is one that declares the form, and takes
all of its *parts*. Those then go to that backend. Every other backend sees the node as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from moorage.compilation.placement import LoweredFrom, Target, why_not
from moorage.compilation.shape_values import is_if, is_planned, units
from moorage.errors import ModelError
from moorage.graph.edit import Names, bodies, map_bodies, walk, without_dead_code
from moorage.graph.loops import is_loop
from moorage.graph.passes import counting, einsum, loops, recurrent_layers
from moorage.graph.passes.absorb import absorb_widening, has_narrow_weights
from moorage.graph.passes.rewriter import Rewriter
from moorage.graph.values import LOWERED_DOMAIN, Node, Subgraph
from moorage.plugins.compiler import Compiler


class _Rule(NamedTuple):
    """How one operator is lowered, and for which backends."""

    is_for: Callable[[Target], bool]
    write: Callable[[Rewriter], bool]
    """Writes the parts of a node, or says that it cannot."""


_LOOPS, _COUNTS = attrgetter("capabilities.loops"), attrgetter("capabilities.counts")
_RULES: Mapping[str, _Rule] = {
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _Rule(_LOOPS, recurrent_layers.looped_layer)),
    "Loop": _Rule(_LOOPS, loops.planned_loop),
    "Scan": _Rule(_LOOPS, loops.planned_scan),
    "If": _Rule(_LOOPS, loops.planned_branches),  # only in a loop: the runtime does the others
    "NonZero": _Rule(_COUNTS, counting.non_zero),
    "Compress": _Rule(_COUNTS, counting.compress),
    "NonMaxSuppression": _Rule(_COUNTS, counting.suppression),
    "RoiAlign": _Rule(_COUNTS, counting.roi_align),
    # Its parts are all standard, so they need no declaration.
    "Einsum": _Rule(lambda target: isinstance(target.backend, Compiler), einsum.product),
}


def lowered(graph: Subgraph, targets: Sequence[Target]) -> tuple[Subgraph, dict[str, LoweredFrom]]:
    """The graph, and by the name of each part, what it is a part of."""
    nodes = list(walk(graph))
    for node in nodes:
        if node.domain == LOWERED_DOMAIN:
            raise ModelError(f"{node} has the domain {LOWERED_DOMAIN!r}, which no file may use.")
    if any(map(has_narrow_weights, nodes)):
        graph = absorb_widening(graph, partial(_widens, targets), _names(graph))
    if not any(_rule(node) and not is_if(node) for node in nodes):
        return graph, {}
    lowering = _Lowering([target for target in targets if target.available], _names(graph))
    return lowering.graph(graph), lowering.origins


def with_shared_max_turns(
    targets: Sequence[Target], options: Mapping[str, Mapping[str, Any]]
) -> Mapping[str, Mapping[str, Any]]:
    """A `max_turns` that is set for one backend also holds for those that have none set.

    Which of them runs a loop is for lowering to decide, so the caller need not know.
    """
    limited = [target for target in targets if "max_turns" in options.get(target.id, ())]
    limits = {target.id: options[target.id]["max_turns"] for target in limited}
    unset = [t.id for t in limited if limits[t.id] == t.backend.options["max_turns"].default]
    chosen = [limit for name, limit in limits.items() if name not in unset]
    shared = {name: {**options[name], "max_turns": chosen[0]} for name in unset if chosen}
    return {**options, **shared}


def _names(graph: Subgraph) -> Names:
    nodes = list(walk(graph))
    graphs = [graph, *(body for node in nodes for body in bodies(node).values())]
    tensors = [
        *(t for n in nodes for t in (*n.reads, *n.writes)),
        *(t for g in graphs for t in g.inputs),
    ]
    return Names([*(tensor.name for tensor in tensors), *(node.name for node in nodes)])


def _widens(targets: Sequence[Target], node: Node) -> bool:
    """Whether the node would go to a backend that declares no narrow type."""
    taker = next((t for t in targets if t.available and why_not(t, node) is None), None)
    return taker is not None and taker.capabilities.native_dtypes <= {"float32", "float64"}


def _rule(node: Node) -> _Rule | None:
    return None if node.domain or node.definition else _RULES.get(node.op)


class _Lowering:
    """One pass over a graph, which remembers the node that each part came from."""

    def __init__(self, targets: Sequence[Target], names: Names) -> None:
        self._targets, self._names = targets, names
        self.origins: dict[str, LoweredFrom] = {}

    def graph(self, graph: Subgraph) -> Subgraph:
        return replace(graph, nodes=tuple(self._nodes(graph)))

    def _nodes(self, graph: Subgraph) -> Iterator[Node]:
        for node, *others in units(graph):
            if others or any(tensor.dtype is None for tensor in (*node.reads, *node.writes)):
                yield from (node, *others)
            elif is_if(node):
                yield map_bodies(node, self.graph)
            else:
                yield from self._placed(node) if _rule(node) else (node,)

    def _placed(self, node: Node) -> Sequence[Node]:
        for target in self._targets:
            if parts := self._parts(node, target):
                self.origins.update(
                    dict.fromkeys((p.name for p in parts), LoweredFrom(node, target))
                )
                return parts
            if why_not(target, node) is None:
                break
        return (node,)

    def _parts(self, node: Node, target: Target) -> Sequence[Node]:
        """Nothing, unless this backend would run them all."""
        rule, rewriter = _rule(node), Rewriter(node, self._names)
        try:
            if not (rule and rule.is_for(target) and rule.write(rewriter)):
                return ()
        except ModelError:  # it may lie in a branch that is never taken; if not, a run says so
            return ()

        def inside(body: Subgraph) -> Subgraph:
            nodes = (part for each in body.nodes for part in self._parts(each, target) or (each,))
            return replace(body, nodes=tuple(nodes))

        graph = without_dead_code(rewriter.graph((), tuple(node.writes)))
        parts = [map_bodies(part, inside) for part in graph.nodes]
        return parts if all(_takes(target, part) for part in parts) else ()


def _takes(target: Target, node: Node) -> bool:
    if not is_loop(node):
        return why_not(target, node) is None
    inner = node.attributes["body"].nodes
    return (
        is_planned(node) and why_not(target, node) is None and all(_takes(target, n) for n in inner)
    )
