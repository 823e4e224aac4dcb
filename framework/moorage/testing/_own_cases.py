"""What ONNX's tests lack: sizes that fill no tile, several nodes, and a symbolic dimension."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moorage.graph.values import Array
from moorage.testing._case import Case

_UNARY = ("Tanh", "Relu", "Sigmoid", "Neg", "Abs")
_BINARY = ("Add", "Mul", "Sub")


class _Sketch:
    """A model in the making, whose last node gives the output."""

    def __init__(self, dtype: str = "float32") -> None:
        self._dtype = np.dtype(dtype)
        self._random = np.random.default_rng(0)
        self._graph = onnx.GraphProto(name="case")
        self._inputs: dict[str, Array] = {}

    def input(self, *shape: int, symbolic: bool = False) -> str:
        name = f"x{len(self._inputs)}"
        self._inputs[name] = self._values(shape, 1)
        element = helper.np_dtype_to_tensor_dtype(self._dtype)
        declared: list[int | str] = ["batch" if symbolic else shape[0], *shape[1:]]
        self._graph.input.append(helper.make_tensor_value_info(name, element, declared))
        return name

    def weight(self, *shape: int) -> str:
        name = f"w{len(self._graph.initializer)}"
        values = self._values(shape, float(np.prod(shape[1:])) ** -0.5)
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op.lower()}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def case(self, name: str) -> Case:
        self._graph.output.add(name=self._graph.node[-1].name)
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=8)
        return Case(name, model, self._inputs)

    def _values(self, shape: Sequence[int], scale: float) -> Array:
        if self._dtype.kind == "f":
            return self._random.normal(0, scale, shape).astype(self._dtype)
        return self._random.integers(0, 2 if self._dtype.kind == "b" else 9, shape, self._dtype)


def chains(rows: int = 37, *, symbolic: bool = False) -> Iterator[Case]:
    """Small networks on rows of 131 elements. Most backends take one; the richest come first."""
    yield _perceptron(rows, symbolic)
    for op in (*_BINARY, "MatMul", *_UNARY):
        net = _Sketch()
        x = net.input(rows, 131, symbolic=symbolic)
        shape = (131, 131) if op == "MatMul" else (131,)
        for _ in range(3):
            x = net.node(op, x) if op in _UNARY else net.node(op, x, net.weight(*shape))
        yield net.case(f"a chain of {op}")


def _perceptron(rows: int, symbolic: bool) -> Case:
    net = _Sketch()
    x = net.input(rows, 131, symbolic=symbolic)
    hidden = net.node("Add", net.node("MatMul", x, net.weight(131, 67)), net.weight(67))
    net.node("Add", net.node("MatMul", net.node("Relu", hidden), net.weight(67, 131)), x)
    return net.case("a residual perceptron")


def awkward() -> Iterator[Case]:
    """The operators that backends tile, at sizes that leave a remainder everywhere."""
    yield _convolutional()
    for name, op, shapes, attributes in _AWKWARD:
        net = _Sketch()
        net.node(op, net.input(*shapes[0]), *(net.weight(*s) for s in shapes[1:]), **attributes)
        yield net.case(f"{op}, {name}")


_AWKWARD: Sequence[tuple[str, str, Sequence[tuple[int, ...]], dict[str, Any]]] = (
    ("broadcast both ways", "Add", [(3, 1, 17), (5, 1)], {}),
    ("of no elements", "Relu", [(0, 5)], {}),
    ("batched", "MatMul", [(3, 7, 33), (33, 19)], {}),
    ("transposed", "Gemm", [(5, 37), (11, 37), (11,)], {"transB": 1, "alpha": 0.5}),
    ("strided", "Conv", [(2, 3, 13, 9), (7, 3, 3, 3)], {"strides": [2, 1], "pads": [1, 0, 0, 2]}),
    ("depthwise", "Conv", [(1, 19, 7, 5), (19, 1, 3, 3), (19,)], {"group": 19, "pads": [1] * 4}),
    ("strided", "MaxPool", [(1, 5, 9, 7)], {"kernel_shape": [3, 3], "strides": [2, 2]}),
    ("over long rows", "Softmax", [(3, 1001)], {}),
)


def _convolutional() -> Case:
    net = _Sketch()
    x = net.input(2, 5, 11, 9)
    stem = net.node("Relu", net.node("Conv", x, net.weight(17, 5, 3, 3), pads=[1] * 4))
    side = net.node("Conv", stem, net.weight(17, 17, 1, 1), net.weight(17))
    joined = net.node("Concat", net.node("Add", stem, side), stem, axis=1)
    pooled = net.node("Flatten", net.node("GlobalAveragePool", joined))
    net.node("Gemm", pooled, net.weight(3, 34), net.weight(3), transB=1)
    return net.case("a small convolutional network")


def of_dtype(dtype: str) -> Iterator[Case]:
    """Single nodes that compute on this element type."""
    for op in ("And", "Or", "Equal") if dtype == "bool" else ("Add", "Mul", "Max", "Equal"):
        net = _Sketch(dtype)
        net.node(op, net.input(5, 7), net.input(5, 7))
        yield net.case(f"{op} of {dtype}")


def weighted(*, constant: bool) -> Iterator[Case]:
    """Each operator that has weights, with those stored in the model or given at run time."""
    for op, shapes in (
        ("MatMul", [(5, 19), (19, 7)]),
        ("Gemm", [(5, 19), (19, 7), (7,)]),
        ("Conv", [(1, 3, 7, 7), (5, 3, 3, 3), (5,)]),
    ):
        net = _Sketch()
        make = net.weight if constant else net.input
        net.node(op, net.input(*shapes[0]), *(make(*shape) for shape in shapes[1:]))
        yield net.case(f"{op} with {'stored' if constant else 'run-time'} weights")
