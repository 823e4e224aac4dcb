"""Writes the nodes that take another's place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from moorage.graph import meaning
from moorage.graph.edit import Names
from moorage.graph.operators.definition import DTYPES
from moorage.graph.passes.folding import Folder
from moorage.graph.values import LOWERED_DOMAIN, Array, Dim, Node, Subgraph, Tensor

Input: TypeAlias = Tensor | Array | Sequence[int] | int | None
"""Python's integers become int64 constants."""

_OPSET = 18
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Rewriter:
    """Standard nodes in the making, named after their `origin`. Work on constants is folded."""

    def __init__(self, origin: Node, names: Names) -> None:
        """`names` serves for nodes and tensors alike."""
        self.origin, self.names = origin, names
        self.nodes: list[Node] = []
        self._folder = Folder()

    def inner(self) -> Rewriter:
        """One for a nested graph."""
        return Rewriter(self.origin, self.names)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Subgraph:
        return Subgraph(tuple(self.nodes), tuple(inputs), tuple(outputs))

    def name(self, label: str) -> str:
        return self.names.fresh(f"{self.origin.name}/{label}")

    def tensor(self, label: str, dtype: Any, shape: Sequence[Dim] | None) -> Tensor:
        return Tensor(self.name(label), np.dtype(dtype), None if shape is None else tuple(shape))

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> Tensor:
        return Tensor.of(self.name("constant"), np.array(value, dtype))

    def add(
        self,
        op: str,
        *inputs: Input,
        shape: Sequence[Dim] | None = None,
        dtype: DTypeLike | None = None,
        label: str = "",
        **attributes: Any,
    ) -> Tensor:
        """The result of a node. Unless told, it has the shape and the dtype of the first input."""
        tensors = tuple(
            each if each is None or isinstance(each, Tensor) else self.constant(each)
            for each in inputs
        )
        first = next(filter(None, tensors))
        result = self.tensor(
            label or op,
            first.dtype if dtype is None else dtype,
            first.shape if shape is None else shape,
        )
        node = Node(result.name, op, tensors, (result,), attributes, _OPSET)
        if all(tensor.constant for tensor in node.reads):
            node = replace(node, outputs=meaning.infer(node))
            if folded := self._folder.fold(node):
                return next(filter(None, folded))
        self.nodes.append(node)
        return next(node.writes)

    def node(
        self, op: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **attributes: Any
    ) -> Node:
        return Node(self.name(op), op, tuple(inputs), tuple(outputs), attributes, _OPSET)

    def lowered(
        self, op: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **attributes: Any
    ) -> None:
        """Add one of `operators.counted`."""
        self.nodes.append(
            replace(self.node(op, inputs, outputs, **attributes), domain=LOWERED_DOMAIN)
        )

    def count(self, terms: Tensor, bound: Tensor) -> Tensor:
        """Their sum, for the run to read back. `bound` is a shape value."""
        total = self.tensor("count", np.int64, (1,))
        self.lowered("Count", (terms, bound), (total,))
        return total

    def elements(self, tensor: Tensor) -> Tensor:
        """How many it has."""
        if tensor.sized:
            return self.constant(math.prod(tensor.dims))
        return self.add("Size", tensor, shape=(), dtype=np.int64)

    def sizes(self, tensor: Tensor, start: int, stop: int | None) -> Tensor:
        """A slice of the shape of a tensor whose rank is known."""
        axes = range(len(tensor.shape or ()))[start:stop]
        dims = (tensor.shape or ())[start:stop]
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        span = {"start": axes.start, "end": axes.stop}
        return self.add("Shape", tensor, shape=(len(dims),), dtype=np.int64, label="", **span)

    def joined(self, *vectors: Tensor) -> Tensor:
        return self.add("Concat", *vectors, axis=0, shape=(sum(t.dims[0] for t in vectors),))

    def cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self.add("Cast", tensor, dtype=dtype, to=_CODES[np.dtype(dtype)])

    def sliced(self, tensor: Tensor, axis: int, start: int, stop: Tensor | int) -> Tensor:
        """A `stop` that is a tensor has one element, on one axis."""
        shape = list(tensor.shape or ())
        if isinstance(stop, Tensor):
            shape[axis] = None
            return self.add("Slice", tensor, [start], stop, [axis], shape=shape)
        shape[axis] = stop - start
        return self.add("Slice", tensor, [start], [stop], [axis], shape=shape)

    def transposed(self, tensor: Tensor, *axes: int) -> Tensor:
        dims = tensor.shape or (None,) * len(axes)
        return self.add("Transpose", tensor, perm=axes, shape=[dims[axis] for axis in axes])

    def flat(self, tensor: Tensor, *shape: int) -> Tensor:
        """Reshaped to plain sizes."""
        return tensor if tensor.shape == shape else self.add("Reshape", tensor, shape, shape=shape)

    def give(self, value: Tensor, output: Tensor) -> None:
        """Make `value` an output of the origin."""
        self.nodes.append(self.node("Identity", (value,), (output,)))
