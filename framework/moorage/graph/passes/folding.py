"""Computes at load time what depends on constants alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from moorage.errors import MoorageError
from moorage.graph import meaning
from moorage.graph.values import Array, Data, Node, Tensor

_HELD_BYTES = 4096
"""A larger result is computed when it is read, so that a load holds one weight at a time."""
_FREE_BYTES = 256 * 1024
_MAX_GROWTH = 4
"""Past `_FREE_BYTES`, a result may be this many times its inputs: an int8 weight as float32."""
_MAX_STEPS = 16
"""Reading one lazy constant evaluates at most this many nodes."""


class Folder:
    """The constant folder of one load."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def fold(self, node: Node) -> Sequence[Tensor | None]:
        """The outputs, as constants, of a node with constant inputs; none if it should stay."""
        if not all(tensor.sized for tensor in node.writes):
            return []
        read, written = (sum(t.nbytes for t in side) for side in (node.reads, node.writes))
        steps = 1 + sum(self._steps.get(tensor.name, 0) for tensor in node.reads)
        if written > max(_FREE_BYTES, _MAX_GROWTH * read):
            return []
        if written <= _HELD_BYTES:
            return _now(node)
        if steps > _MAX_STEPS:
            return []
        self._steps.update((tensor.name, steps) for tensor in node.writes)
        return [tensor and _later(node, i, tensor) for i, tensor in enumerate(node.outputs)]


def _now(node: Node) -> Sequence[Tensor | None]:
    try:
        values = _evaluate(node)
    except MoorageError:
        return []  # It may lie in a branch that is never taken. If not, the run reports it.
    pairs = zip(node.outputs, values, strict=False)
    return [
        None if t is None or v is None else Tensor(t.name, v.dtype, v.shape, Data.of(v, node))
        for t, v in pairs
    ]


def _later(node: Node, position: int, output: Tensor) -> Tensor:
    data = Data(partial(_output, node, position), node)
    return Tensor(output.name, output.dtype, output.shape, data)


def _output(node: Node, position: int) -> Array:
    value = _evaluate(node)[position]
    assert value is not None
    return value


def _evaluate(node: Node) -> Sequence[Array | None]:
    return meaning.evaluate(node, [tensor.value() if tensor else None for tensor in node.inputs])
