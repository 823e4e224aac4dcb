"""Gives random nodes a key, so that they have formulas. See `graph.operators.noise`.

A node's `seed` becomes a constant key. Any other node reads an `Entropy` node of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from moorage.compilation.placement import Target, why_not
from moorage.compilation.shape_values import is_if
from moorage.graph.edit import Names, map_bodies, walk
from moorage.graph.formula import INDEX
from moorage.graph.values import PRIVATE_DOMAIN, Node, Subgraph, Tensor

_DISTRIBUTIONS = ("RandomNormal", "RandomUniform")
_RANDOM = {"Bernoulli", "Multinomial", *_DISTRIBUTIONS, *(f"{op}Like" for op in _DISTRIBUTIONS)}


def with_keys(graph: Subgraph, targets: Sequence[Target]) -> Subgraph:
    """A node stays as it is if the first backend that can run it takes it so.

    So does one in a loop, where one key for the run would give each turn the same numbers.
    """
    nodes = list(walk(graph))
    if not any(map(_is_random, nodes)):
        return graph
    tensors = (tensor for node in nodes for tensor in (*node.reads, *node.writes))
    names = Names(tensor.name for tensor in (*tensors, *graph.inputs))
    names.reserve(node.name for node in nodes)

    def rewritten(body: Subgraph) -> Subgraph:
        return replace(body, nodes=tuple(new for node in body.nodes for new in parts(node)))

    def parts(node: Node) -> Sequence[Node]:
        if _is_random(node):
            keyed = list(_keyed(node, names.fresh(f"{node.name}/key")))
            return keyed if _prefers(targets, keyed[-1], node) else [node]
        return [map_bodies(node, rewritten) if is_if(node) else node]

    return rewritten(graph)


def _is_random(node: Node) -> bool:
    return node.op in _RANDOM and not node.domain and node.definition is None


def _keyed(node: Node, name: str) -> Iterator[Node]:
    if (seed := node.attributes.get("seed")) is None:
        key = Tensor(name, INDEX, ())
        yield Node(name, "Entropy", (), (key,), domain=PRIVATE_DOMAIN)
    else:
        key = Tensor.of(name, np.array(seed, np.float64).view(INDEX))
    yield replace(node, inputs=(key, *node.inputs), domain=PRIVATE_DOMAIN, opset=1)


def _prefers(targets: Sequence[Target], keyed: Node, plain: Node) -> bool:
    for target in targets:
        for node in (plain, keyed) if target.available else ():
            if why_not(target, node) is None:
                return node is keyed
    return False
