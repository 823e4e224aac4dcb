"""The few ways in which passes take graphs apart and put them together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from moorage.graph.values import Node, Subgraph, Tensor


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._clashes: Counter[str] = Counter()

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, preferred: str) -> str:
        name = preferred
        while name in self._taken:
            self._clashes[preferred] += 1
            name = f"{preferred}~{self._clashes[preferred]}"
        self._taken.add(name)
        return name


def bodies(node: Node) -> dict[str, Subgraph]:
    """The graphs among a node's attributes."""
    return {name: value for name, value in node.attributes.items() if isinstance(value, Subgraph)}


def walk(graph: Subgraph) -> Iterator[Node]:
    """Every node, those of nested graphs included."""
    for node in graph.nodes:
        yield node
        for body in bodies(node).values():
            yield from walk(body)


def with_origins(constants: Iterable[Tensor]) -> dict[str, Tensor]:
    """These constants and all that they were computed from, by name."""
    found: dict[str, Tensor] = {}
    waiting = list(constants)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in found:
            found[tensor.name] = tensor
            waiting += tensor.origin.reads if tensor.origin else ()
    return found


def with_bodies(node: Node, graphs: Mapping[str, Subgraph]) -> Node:
    """The node with these nested graphs, and with what they capture. Constants count as that."""
    if not graphs:
        return node
    captured = {tensor.name: tensor for graph in graphs.values() for tensor in _free(graph)}
    attributes = {**node.attributes, **graphs}
    return replace(node, attributes=attributes, captures=tuple(captured.values()))


def map_bodies(node: Node, change: Callable[[Subgraph], Subgraph]) -> Node:
    return with_bodies(node, {name: change(body) for name, body in bodies(node).items()})


def _free(graph: Subgraph) -> Iterator[Tensor]:
    own = {tensor.name for tensor in graph.inputs}
    own.update(tensor.name for node in graph.nodes for tensor in node.writes)
    read = [*(tensor for node in graph.nodes for tensor in node.reads), *graph.outputs]
    return (tensor for tensor in read if tensor.name not in own)


def substitute(graph: Subgraph, tensors: Mapping[str, Tensor]) -> Subgraph:
    """The graph with each tensor replaced by its entry in `tensors`, nested graphs included."""
    nodes = (
        map_bodies(node.with_tensors(tensors), lambda body: substitute(body, tensors))
        for node in graph.nodes
    )
    return Subgraph(
        tuple(nodes),
        tuple(tensors.get(tensor.name, tensor) for tensor in graph.inputs),
        tuple(tensors.get(tensor.name, tensor) for tensor in graph.outputs),
    )


def without_dead_code(graph: Subgraph) -> Subgraph:
    """Only the nodes that an output depends on."""
    needed = {tensor.name for tensor in graph.outputs}
    kept = []
    for node in reversed(graph.nodes):
        if any(tensor.name in needed for tensor in node.writes):
            kept.append(node)
            needed.update(tensor.name for tensor in node.reads)
    return replace(graph, nodes=tuple(reversed(kept)))


def with_output_names(graph: Subgraph, names: Sequence[str], nodes: Names, opset: int) -> Subgraph:
    """Give the outputs these names, and let a node of the graph write each of them.

    A name is that of an input, which is then left alone, or is not used in the graph.
    """
    unclaimed = {tensor.name for node in graph.nodes for tensor in node.writes}
    renamed, copies, outputs = {}, [], []
    for name, result in zip(names, graph.outputs, strict=True):
        output = Tensor(name, result.dtype, result.shape)
        if result.name in unclaimed:
            unclaimed.remove(result.name)
            renamed[result.name] = output
        elif result.name != name:
            copies.append(Node(nodes.fresh(name), "Identity", (result,), (output,), opset=opset))
        outputs.append(output)
    return substitute(Subgraph((*graph.nodes, *copies), graph.inputs, tuple(outputs)), renamed)
