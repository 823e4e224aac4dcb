"""What a plugin writes an operator with, when it gives it as other operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from moorage.errors import UnsupportedError
from moorage.formats.reader import Reader
from moorage.graph.values import Array, Data, Node, Tensor

OPSET = 24
"""Expansions are written in this opset, whatever the model's. It is part of the contract."""


class Expansion:
    """A graph in the making, which stands for one node. Each operator of opset 24 is a method.

    `graph.Relu(x)` gives a `Tensor` that already has its dtype and shape. An input may also be
    None, an array, a number or a list of numbers. Python's integers become int64, and its floats
    take the dtype of the first input of floats. An attribute that is None is left out.
    """

    def __init__(
        self,
        node: Node,
        reader: Reader,
        add: Callable[[Node], Sequence[Tensor | None]],
    ) -> None:
        """`add` takes a new node into the model, and gives what then stands for its outputs."""
        self._node, self._reader, self._add = node, reader, add

    def wants(self, position: int) -> bool:
        """Whether the node has this output."""
        return position < len(self._node.outputs) and self._node.outputs[position] is not None

    def node(
        self, op: str, /, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> list[Tensor]:
        """Add a node of any domain, with any number of outputs."""
        name = f"{self._node.name}/{op}"
        floats = (t.dtype for t in inputs if isinstance(t, Tensor) and _is_float(t.dtype))
        like = next(floats, None) or np.float32
        draft = Node(
            name,
            op,
            tuple(self._tensor(value, like) for value in inputs),
            tuple(Tensor(f"{name}:{position}", None, None) for position in range(outputs)),
            {key: _attribute(value) for key, value in attributes.items() if value is not None},
            1 if domain else OPSET,
            domain,
        )
        return list(filter(None, self._add(self._reader.read_draft(draft))))

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[0].isupper():
            raise AttributeError(f"an Expansion has no attribute {op!r}")
        return lambda *inputs, **attributes: self.node(op, *inputs, outputs=1, **attributes)[0]

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Tensor:
        return Tensor.of(self._fresh(), np.array(value, dtype))

    def derived(
        self,
        function: Callable[..., Array],
        *weights: Tensor,
        dtype: DTypeLike,
        shape: Iterable[int],
    ) -> Tensor:
        """A constant that `function` makes of the weights' values, when a backend stores it.

        So a load holds one such array at a time.
        """
        for tensor in weights:
            if not tensor.constant:
                raise UnsupportedError(f"its input {tensor.name!r} must be a constant")
        node, kind, dims = self._node, np.dtype(dtype), tuple(shape)

        def read() -> Array:
            assert node.definition is not None
            with node.definition.blamed(node):
                return np.asarray(function(*(t.value() for t in weights)), kind).reshape(dims)

        return Tensor(self._fresh(), kind, dims, Data(read))

    def coarse(self, weights: Tensor) -> Tensor:
        """The same quantised weights, with leave to round what they multiply to 8 bits.

        Only a backend that keeps them quantised sees a difference.
        """
        if not weights.constant:
            return weights
        result = Tensor(self._fresh(), weights.dtype, weights.shape)
        origin = Node(result.name, "Identity", (weights,), (result,), {"coarse": 1}, OPSET)
        return replace(result, data=Data(weights.value, origin))

    def _fresh(self) -> str:
        return self._reader.tensor_names.fresh(f"{self._node.name}/constant")

    def _tensor(self, value: Any, like: DTypeLike) -> Tensor | None:
        if value is None or isinstance(value, Tensor):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(value)
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{value!r:.60} is not a tensor, an array or numbers")
        is_float = array.dtype.kind == "f" and array.size
        return self.constant(array, like if is_float else bool if array.dtype == bool else np.int64)


def _is_float(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and (dtype.kind == "f" or dtype.name == "bfloat16")


def _attribute(value: Any) -> Any:
    """A dtype stands for its number in ONNX, as `Cast` takes it."""
    if isinstance(value, np.dtype | type):
        return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value))
    if isinstance(value, list | range):
        return tuple(value)
    return int(value) if isinstance(value, bool) else value
