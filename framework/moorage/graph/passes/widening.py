"""Computes in float32 the float16 norms that were written out step by step.

The square of 256 is already past float16's range, so a norm of ordinary activations would be
infinite, and all that it divides would be zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from moorage.graph.edit import Names
from moorage.graph.values import Node, Tensor

_SUMS = ("ReduceMean", "ReduceSum")
_SHAPING = ("Expand", "Reshape", "Unsqueeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Max", "Clip", *_SHAPING)
_HALF, _FLOAT = np.dtype(np.float16), np.dtype(np.float32)


def with_wide_norms(nodes: Sequence[Node], names: Names, node_names: Names) -> Iterator[Node]:
    """The nodes, with casts around each norm. Those that nothing reads are left for the caller."""
    norms = _Norms(nodes).nodes
    wide: dict[str, Tensor] = {}

    def cast(source: Tensor, result: Tensor, opset: int) -> Node:
        code = onnx.TensorProto.FLOAT if result.dtype == _FLOAT else onnx.TensorProto.FLOAT16
        name = node_names.fresh(f"{result.name}/Cast")
        return Node(name, "Cast", (source,), (result,), {"to": code}, opset)

    for node in nodes:
        if node not in norms:
            yield node
            continue
        (result,) = node.writes
        for tensor in (*node.reads, result):
            if tensor.dtype == _HALF and tensor.name not in wide:
                name = names.fresh(f"{tensor.name}/float32")
                if _number(tensor) is not None:
                    wide[tensor.name] = Tensor.of(name, tensor.value().astype(_FLOAT))
                else:
                    wide[tensor.name] = Tensor(name, _FLOAT, tensor.shape)
                    if tensor is not result:
                        yield cast(tensor, wide[tensor.name], node.opset)
        yield node.with_tensors(wide)
        yield cast(wide[result.name], result, node.opset)


class _Norms:
    """Follows each sum of squares through its root, to the node that applies it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        halves = [node for node in nodes if not node.domain and _gives_half(node)]
        self.nodes: set[Node] = set()
        self._writers = {next(node.writes).name: node for node in halves}
        self._squared: set[str] = set()
        self._roots: set[str] = set()
        for node in halves:
            self._follow(node)

    def _follow(self, node: Node) -> None:
        result, read = next(node.writes).name, {tensor.name for tensor in node.reads}
        if node.op in ("ReduceSumSquare", "ReduceL2"):
            self.nodes.add(node)
            (self._roots if node.op == "ReduceL2" else self._squared).add(result)
        elif node.op in _SUMS and self._add_square(next(node.reads)):
            self.nodes.add(node)
            self._squared.add(result)
        elif node.op in _ARITHMETIC and not read.isdisjoint(self._squared):
            self.nodes.add(node)
            for tensor in node.reads:  # A variance may be `mean(x * x) - mean(x) ** 2`.
                self._add_square(tensor)
            root = node.op == "Sqrt" or (node.op == "Pow" and _number(node.input(1)) in (0.5, -0.5))
            (self._roots if root else self._squared).add(result)
        elif node.op in _ARITHMETIC and not read.isdisjoint(self._roots):
            self.nodes.add(node)
            others = (tensor for tensor in node.reads if tensor.name not in self._roots)
            if node.op in _SHAPING or all(tensor.constant for tensor in others):
                self._roots.add(result)

    def _add_square(self, tensor: Tensor) -> bool:
        """Add the node that makes a tensor, if it squares, and the centring before that."""
        square = self._producer(tensor, "Pow", "Mul")
        if square is None:
            return False
        base, other = square.reads
        if not (_number(other) == 2 if square.op == "Pow" else other.name == base.name):
            return False
        self.nodes.add(square)
        difference = self._producer(base, "Sub")
        if mean := self._producer(difference.input(1) if difference else base, "ReduceMean"):
            self.nodes.update((mean, difference or mean))
        return True

    def _producer(self, tensor: Tensor | None, *ops: str) -> Node | None:
        node = self._writers.get(tensor.name) if tensor else None
        return node if node and node.op in ops else None


def _gives_half(node: Node) -> bool:
    return len(node.outputs) == 1 and any(tensor.dtype == _HALF for tensor in node.writes)


def _number(tensor: Tensor | None) -> float | None:
    """The value of a constant with one element."""
    if tensor is None or not tensor.constant or math.prod(tensor.dims) != 1:
        return None
    return float(tensor.value().item())
