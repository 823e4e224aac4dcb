"""What ONNX's tests lack: sizes that fill no tile, and chains that almost any backend takes."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder

_UNARY = ("Tanh", "Relu", "Sigmoid", "Neg", "Abs")
_BINARY = ("Add", "Mul", "Sub")


def chains(rows: int = 37, *, symbolic: bool = False) -> Iterator[Case]:
    """Small networks on rows of 131 elements. Most backends take one; the richest come first."""
    yield _perceptron(rows, symbolic)
    for op in (*_BINARY, "MatMul", *_UNARY):
        net = ModelBuilder(sizes={"batch": rows}, symbolic=symbolic)
        x = net.input("batch", 131)
        shape = (131, 131) if op == "MatMul" else (131,)
        for _ in range(3):
            x = net.node(op, x) if op in _UNARY else net.node(op, x, net.weight(*shape))
        yield net.case(f"a chain of {op}")


def _perceptron(rows: int, symbolic: bool) -> Case:
    net = ModelBuilder(sizes={"batch": rows}, symbolic=symbolic)
    x = net.input("batch", 131)
    hidden = net.node("Add", net.node("MatMul", x, net.weight(131, 67)), net.weight(67))
    net.node("Add", net.node("MatMul", net.node("Relu", hidden), net.weight(67, 131)), x)
    return net.case("a residual perceptron")


@cache
def awkward() -> tuple[Case, ...]:
    """The operators that backends tile, at sizes that leave a remainder everywhere."""
    cases = []
    for name, op, shapes, attributes in _AWKWARD:
        net = ModelBuilder()
        net.node(op, *net.operands(*shapes), **attributes)
        cases.append(net.case(f"{op}, {name}"))
    return tuple(cases)


_AWKWARD: Sequence[tuple[str, str, Sequence[tuple[int, ...]], dict[str, Any]]] = (
    ("broadcast both ways", "Add", [(3, 1, 17), (5, 1)], {}),
    ("of no elements", "Relu", [(0, 5)], {}),
    ("of more elements than 16 bits count", "Abs", [(70_001,)], {}),
    ("batched", "MatMul", [(3, 7, 33), (33, 19)], {}),
    ("transposed", "Gemm", [(5, 37), (11, 37), (11,)], {"transB": 1, "alpha": 0.5}),
    ("strided", "Conv", [(2, 3, 13, 9), (7, 3, 3, 3)], {"strides": [2, 1], "pads": [1, 0, 0, 2]}),
    ("depthwise", "Conv", [(1, 19, 7, 5), (19, 1, 3, 3), (19,)], {"group": 19, "pads": [1] * 4}),
    ("strided", "MaxPool", [(1, 5, 9, 7)], {"kernel_shape": [3, 3], "strides": [2, 2]}),
    ("of one row", "MatMul", [(1, 300), (300, 77)], {}),
    ("of several blocks", "MatMul", [(67, 530), (530, 133)], {}),
    ("with a broadcast batch", "MatMul", [(2, 1, 7, 9), (3, 9, 5)], {}),
    ("of many channels", "Conv", [(1, 67, 19, 21), (70, 67, 3, 3), (70,)], {"pads": [1] * 4}),
    ("of a wide kernel", "Conv", [(1, 3, 6, 17), (9, 3, 5, 7)], {"pads": [4, 3, 4, 3]}),
    ("in one dimension", "Conv", [(2, 5, 23), (7, 5, 4)], {"strides": [3], "pads": [2, 1]}),
    ("in three dimensions", "Conv", [(1, 3, 5, 6, 7), (5, 3, 2, 3, 2)], {"pads": [1] * 6}),
    ("strided", "ConvTranspose", [(2, 5, 4, 7), (5, 9, 4, 3), (9,)], {"strides": [2, 2]}),
    ("over long rows", "LayerNormalization", [(3, 1001), (1001,), (1001,)], {}),
    ("over long rows", "Softmax", [(3, 1001)], {}),
)


def of_dtype(dtype: str) -> Iterator[Case]:
    """Single nodes that compute on this element type."""
    for op in ("And", "Or", "Equal") if dtype == "bool" else ("Add", "Mul", "Max", "Equal"):
        net = ModelBuilder(dtype)
        net.node(op, net.input(5, 7), net.input(5, 7))
        yield net.case(f"{op} of {dtype}")


def weighted(*, constant: bool) -> Iterator[Case]:
    """Each operator that has weights, with those stored in the model or given at run time."""
    for op, shapes in (
        ("MatMul", [(5, 19), (19, 7)]),
        ("Gemm", [(5, 19), (19, 7), (7,)]),
        ("Conv", [(1, 3, 7, 7), (5, 3, 3, 3), (5,)]),
    ):
        net = ModelBuilder()
        make = net.weight if constant else net.input
        net.node(op, net.input(*shapes[0]), *(make(*shape) for shape in shapes[1:]))
        yield net.case(f"{op} with {'stored' if constant else 'run-time'} weights")
