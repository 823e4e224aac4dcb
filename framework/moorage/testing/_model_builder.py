"""A small model in the making, with seeded inputs and weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moorage.graph.values import Array
from moorage.testing._case import Case

Operand = tuple[int, ...] | Array | None
"""A shape to fill with random numbers, the values themselves, or an input that is left out."""


class ModelBuilder:
    """Writes a case's model, a node at a time.

    A dimension may be a name in `sizes`. If `symbolic`, the model leaves those open.

    The weights do not depend on `sizes`, so a symbolic model is the same whatever they are.
    """

    def __init__(
        self,
        dtype: str = "float32",
        *,
        opset: int = 17,
        sizes: Mapping[str, int] | None = None,
        symbolic: bool = False,
    ) -> None:
        self._dtype, self._opset = np.dtype(dtype), opset
        self._sizes, self._symbolic = sizes or {}, symbolic
        self._graph = onnx.GraphProto(name="case")
        self._inputs: dict[str, Array] = {}

    def input(self, *shape: int | str) -> str:
        dims = [self._sizes[dim] if isinstance(dim, str) else dim for dim in shape]
        values = self._values(dims, 1, seed=1000 + len(self._inputs))
        return self.fed(values, shape if self._symbolic else None)

    def fed(self, values: Array, declared: Sequence[int | str] | None = None) -> str:
        """An input with these values."""
        name = f"x{len(self._inputs)}"
        self._inputs[name] = values
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        shape = values.shape if declared is None else declared
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def weight(self, *shape: int) -> str:
        scale = float(np.prod(shape[1:])) ** -0.5
        return self.stored(self._values(shape, scale, seed=len(self._graph.initializer)))

    def stored(self, values: Any) -> str:
        """A constant. A Python float takes the model's own type."""
        name = f"w{len(self._graph.initializer)}"
        array = np.asarray(values, self._dtype if isinstance(values, float) else None)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def operands(self, first: Operand, *others: Operand) -> list[str]:
        """The first as an input, and the others as constants."""
        names = [self.fed(first) if isinstance(first, np.ndarray) else self.input(*first or ())]
        for each in others:
            if isinstance(each, tuple):
                names.append(self.weight(*each))
            else:
                names.append("" if each is None else self.stored(each))
        return names

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(op, inputs, 1, attributes)[0]

    def nodes(
        self, op: str, inputs: Sequence[str], outputs: int, attributes: Mapping[str, Any]
    ) -> list[str]:
        """One node with several outputs."""
        attributes = dict(attributes)
        name = attributes.pop("name", f"{op.lower()}{len(self._graph.node)}")
        results = [name, *(f"{name}_{position}" for position in range(1, outputs))]
        self._graph.node.append(helper.make_node(op, inputs, results, name, **attributes))
        return results

    def case(self, name: str, outputs: Sequence[str] = (), **settings: Any) -> Case:
        """By default, the last node gives the outputs."""
        for output in outputs or self._graph.node[-1].output:
            self._graph.output.add(name=output)
        opsets = [helper.make_opsetid("", self._opset)]
        version = max(8, helper.find_min_ir_version_for(opsets))
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=version)
        return Case(name, model, self._inputs, **settings)

    def _values(self, shape: Sequence[int], scale: float, seed: int) -> Array:
        random = np.random.default_rng(seed)
        if self._dtype.kind == "f":
            return np.asarray(random.normal(0, scale, shape), self._dtype)
        return random.integers(0, 2 if self._dtype.kind == "b" else 9, shape, self._dtype)
