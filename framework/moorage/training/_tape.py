"""Writes the nodes of a training step, each sized as it is added."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from moorage.graph import meaning
from moorage.graph.edit import Names
from moorage.graph.operators import OPERATORS
from moorage.graph.values import PRIVATE_DOMAIN, Array, Node, Subgraph, Tensor

Operand: TypeAlias = Tensor | Array | float | Sequence[int]
"""A number is a float32 constant, and a list of integers an int64 one."""

_OPSET = 18
_VIEWS = ("Expand", "Reshape", "Slice", "Transpose")


class Tape:
    """The nodes of a training step so far. Calling it adds one."""

    def __init__(self, forward: Subgraph, reserved: Iterable[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.subject = ""
        """What new tensors are named after."""
        self.choices: dict[str, Tensor] = {}
        """By the result of each max pool, the taps that it chose."""
        self.recomputed: dict[str, Node] = {}
        """The producers of tensors that are cheaper to make again than to keep."""
        made = (tensor for node in forward.nodes for tensor in node.writes)
        self._tensors = Names(t.name for t in (*forward.inputs, *forward.constants, *made))
        self._tensors.reserve(reserved)
        self._nodes = Names(node.name for node in forward.nodes)
        self._bases: dict[str, str] = {}

    def input(self, wish: str, dtype: Any, shape: tuple[int, ...]) -> Tensor:
        return Tensor(self._tensors.fresh(wish), np.dtype(dtype), shape)

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> Tensor:
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Operand, **attributes: Any) -> list[Tensor]:
        wish = f"{self.subject}:{op}"
        outputs = tuple(Tensor(self._tensors.fresh(wish), None, None) for _ in range(count))
        domain, opset = (PRIVATE_DOMAIN, 1) if (PRIVATE_DOMAIN, op) in OPERATORS else ("", _OPSET)
        operands = tuple(map(self._tensor, inputs))
        node = Node(self._nodes.fresh(wish), op, operands, outputs, attributes, opset, domain)
        self.nodes.append(replace(node, outputs=meaning.infer(node)))
        if op in _VIEWS:
            self._bases[outputs[0].name] = self.base(operands[0])
        return list(self.nodes[-1].writes)

    def rename(self, *results: Tensor) -> None:
        """Let the latest node make tensors that already have names."""
        self.nodes[-1] = replace(self.nodes[-1], outputs=results)

    def recompute(self, tensor: Tensor) -> Tensor:
        """A tensor of the forward pass, for the backward one."""
        node = self.recomputed.get(tensor.name)
        return self(node.op, *node.reads, **node.attributes) if node else tensor

    def base(self, tensor: Tensor) -> str:
        """The tensor of which this one is a view, or else itself."""
        return self._bases.get(tensor.name, tensor.name)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor if tensor.dims == tuple(shape) else self("Reshape", tensor, shape)

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return self("Transpose", tensor, perm=tuple(axes))

    def matrix_transpose(self, matrices: Tensor) -> Tensor:
        rank = len(matrices.dims)
        return self.transpose(matrices, (*range(rank - 2), rank - 1, rank - 2))

    def slice(self, tensor: Tensor, spans: dict[int, range]) -> Tensor:
        spans = {axis: span for axis, span in spans.items() if span != range(tensor.dims[axis])}
        if not spans:
            return tensor
        starts, steps = ([getattr(s, name) for s in spans.values()] for name in ("start", "step"))
        ends = [s.stop if s.stop >= 0 else -1 - tensor.dims[axis] for axis, s in spans.items()]
        return self("Slice", tensor, starts, ends, list(spans), steps)

    def scale(self, tensor: Tensor, factor: float) -> Tensor:
        return tensor if factor == 1 else self("Mul", tensor, factor)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return self("Expand", 0.0, shape)

    def sum_to(self, gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Undo a broadcast from `shape`."""
        padded = (1,) * (len(gradient.dims) - len(shape)) + shape
        axes = [axis for axis, dim in enumerate(gradient.dims) if dim != padded[axis]]
        # Two short sums lose less than a long one, and the first has work for more threads.
        for stage in (axes[1:], axes[:1]):
            if math.prod(gradient.dims[axis] for axis in stage) > 1:
                gradient = self("ReduceSum", gradient, stage)
        return self.reshape(gradient, shape)

    def _tensor(self, operand: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, Sequence) else np.float32)
        return Tensor.of(self._tensors.fresh(f"{self.subject}:constant"), operand)
