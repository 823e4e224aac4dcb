"""Who makes and who reads each tensor of a subgraph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from moorage.graph.loops import is_loop
from moorage.graph.meaning import static_inputs
from moorage.graph.values import Node, Tensor


def data_inputs(node: Node) -> list[Tensor]:
    """The inputs whose elements a node reads when it runs."""
    if node.op in ("Shape", "Size") and not node.domain:
        return []
    if is_loop(node):
        return [*filter(None, node.inputs[1:]), *node.captures]
    static = static_inputs(node)
    return [t for position, t in enumerate(node.inputs) if t and position not in static]


def scalar(tensor: Tensor | None) -> float | None:
    """The value of a constant with one element."""
    if tensor is None or not tensor.constant or math.prod(tensor.dims) != 1:
        return None
    value: float = tensor.value().item()
    return value


def with_scalar(node: Node | None) -> tuple[Tensor, float] | None:
    """The two sides of a node that has a lone constant, which adds no axis, on one of them."""
    if node is None:
        return None
    left, right = node.reads
    for other, number in ((left, right), (right, left))[: 2 if node.op in ("Add", "Mul") else 1]:
        if (value := scalar(number)) is not None and len(number.dims) <= len(other.shape or ()):
            return other, value
    return None


class DataFlow:
    """The nodes whose results reach `outputs` as data. What only decides shapes never runs."""

    def __init__(self, nodes: Sequence[Node], outputs: Collection[str]) -> None:
        self.outputs = outputs
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.nodes: list[Node] = []
        for node in reversed(nodes):
            if any(t.name in outputs or t.name in self.readers for t in node.writes):
                self.nodes.append(node)
                for tensor in data_inputs(node):
                    self.readers[tensor.name].append(node)
        self.nodes.reverse()
        self._producers = {tensor.name: node for node in self.nodes for tensor in node.writes}

    def producer(self, tensor: Tensor | None, *ops: str) -> Node | None:
        """The node that makes a tensor, if it is one of these standard operators."""
        node = self._producers.get(tensor.name) if tensor else None
        return node if node and node.op in ops and not node.domain else None

    def needs(self, node: Node) -> bool:
        """Whether anything reads the node's results."""
        return any(t.name in self.outputs or self.readers.get(t.name) for t in node.writes)

    def bypass(self, node: Node, reader: Node) -> None:
        """Note that `reader` takes this node's inputs, and does its work itself."""
        self._forget(reader, node.writes)
        for tensor in data_inputs(node):
            self.readers[tensor.name].append(reader)
        if not self.needs(node):
            self._forget(node, data_inputs(node))

    def _forget(self, reader: Node, tensors: Iterable[Tensor]) -> None:
        for name in (tensor.name for tensor in tensors):
            self.readers[name] = [node for node in self.readers[name] if node is not reader]

    def only_read_by(self, tensor: Tensor, nodes: Collection[Node]) -> bool:
        """Whether nothing needs the tensor but these nodes."""
        readers = self.readers.get(tensor.name, ())
        return tensor.name not in self.outputs and all(reader in nodes for reader in readers)

    def is_self_contained(self, nodes: Iterable[Node], result: Tensor) -> bool:
        """Whether `result` is all that others need of these nodes."""
        inside = set(nodes)
        made = (tensor for node in inside for tensor in node.writes)
        return all(t.name == result.name or self.only_read_by(t, inside) for t in made)

    def in_order(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        inside = set(nodes)
        return tuple(node for node in self.nodes if node in inside)
