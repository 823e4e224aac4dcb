"""The ONNX model that is being written. Its tensors are known here only by their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from moorage_tflite_format._file import Array
from moorage_tflite_format._limits import Budgets

Operand: TypeAlias = str | Array | np.generic | float | Sequence[int] | None
"""A tensor's name, or a constant: a float is float32, and Python's integers are int64."""

_OPSET, _IR_VERSION = 22, 10
_LONGEST_STEM = 120
"""The converter joins the names of all the layers that it fused into one."""


class Graph:
    """The nodes and constants so far. Calling it adds a node."""

    def __init__(self, budgets: Budgets) -> None:
        self.model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="tflite_format")
        self.model.opset_import.add(version=_OPSET)
        self.main = self._current = self.model.graph
        self.main.name = "main"
        self.budgets = budgets
        self.stem = ""
        """What new tensors are named after."""
        self._taken = {""}
        self._repeats: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._repeats[wish] += 1
            name = f"{wish}~{self._repeats[wish]}"
        self._taken.add(name)
        return name

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node, and return its one output."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Operand, **attributes: Any) -> list[str]:
        self.budgets.nodes.spend()
        outputs = [self.fresh(self.stem[:_LONGEST_STEM]) for _ in range(count)]
        names = [self.name_of(each) for each in inputs]
        self._current.node.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def name_of(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if not isinstance(operand, np.ndarray | np.generic):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        name = self.fresh(f"{self.stem[:_LONGEST_STEM]}/constant")
        self.main.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), name))
        return name

    def cast(self, value: Operand, dtype: DTypeLike) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, value: str, axis: int) -> str:
        """One size of a tensor, as a vector of one element."""
        return self("Shape", value, start=axis, end=axis + 1)

    def vector(self, *parts: Operand) -> str:
        """Numbers and vectors of int64, joined."""
        return self("Concat", *([p] if isinstance(p, int) else p for p in parts), axis=0)

    @contextmanager
    def nested(self) -> Iterator[onnx.GraphProto]:
        """Nodes go to a new graph meanwhile, such as a loop's body."""
        outer, self._current = self._current, onnx.GraphProto(name=self.fresh("body"))
        try:
            yield self._current
        finally:
            self._current = outer


def typed(name: str, dtype: DTypeLike, shape: Sequence[int | None] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)
