"""Small networks, for what shows only between nodes: fusion, layouts, views and reuse of memory.

Their sizes are `n`, `h` and `w`, which may be left open.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder

_SAME = [1] * 4


def _convolutional(net: ModelBuilder) -> Sequence[str]:
    x = net.input("n", 5, "h", "w")
    stem = net.node("Relu", net.node("Conv", x, net.weight(17, 5, 3, 3), pads=_SAME))
    side = net.node("Conv", stem, net.weight(17, 17, 1, 1), net.weight(17))
    joined = net.node("Concat", net.node("Add", stem, side), stem, axis=1)
    pooled = net.node("Flatten", net.node("GlobalAveragePool", joined))
    return [net.node("Gemm", pooled, net.weight(3, 34), net.weight(3), transB=1)]


def _residual(net: ModelBuilder) -> Sequence[str]:
    """Each kind of extra in an epilogue, and a residual that may be overwritten or may not."""

    def convolved(x: str, channels: int = 11) -> str:
        return net.node("Conv", x, net.weight(11, channels, 3, 3), net.weight(11), pads=_SAME)

    x = net.node("LeakyRelu", convolved(net.input("n", 3, "h", "w"), 3), alpha=0.2)
    inner = net.node("Mul", convolved(x), net.input(1))
    x = net.node("Sub", convolved(net.node("Mul", inner, net.node("Sigmoid", inner))), x)
    x = net.node("Clip", net.node("Add", convolved(x), x), net.stored(-1.0), net.stored(1.5))
    return [convolved(x)]


def _branching(net: ModelBuilder) -> Sequence[str]:
    """Kernels that may write straight into their part of a Concat."""
    x = net.node("Conv", net.input("n", 4, "h", "w"), net.weight(6, 4, 1, 1))
    branches = [
        net.node("Relu", net.node("Conv", x, net.weight(5, 6, 1, 1), net.weight(5))),
        net.node("MaxPool", x, kernel_shape=[3, 3], pads=_SAME),
        net.node("Conv", x, net.weight(9, 6, 1, 3), pads=[0, 1, 0, 1]),
        net.node("AveragePool", x, kernel_shape=[3, 3], pads=_SAME),
    ]
    joined = net.node("Concat", *branches, axis=1)
    return [net.node("Conv", joined, net.weight(7, 26, 3, 3), strides=[2, 2], pads=_SAME)]


def _transformer(net: ModelBuilder) -> Sequence[str]:
    def linear(x: str, inputs: int, outputs: int) -> str:
        return net.node(
            "Add", net.node("MatMul", x, net.weight(inputs, outputs)), net.weight(outputs)
        )

    def heads(x: str, *order: int) -> str:
        split = net.node("Reshape", linear(x, 30, 30), net.stored([0, 0, 3, 10]))
        return net.node("Transpose", split, perm=order)

    x = net.input("n", "h", 30)
    normal = net.node("LayerNormalization", x, net.weight(30), net.weight(30), epsilon=0.1)
    scores = net.node("MatMul", heads(normal, 0, 2, 1, 3), heads(normal, 0, 2, 3, 1))
    scores = net.node("Add", net.node("Mul", scores, net.stored(0.3)), net.input("n", 1, 1, "h"))
    mixed = net.node("MatMul", net.node("Softmax", scores), heads(normal, 0, 2, 1, 3))
    mixed = net.node("Transpose", mixed, perm=[0, 2, 1, 3])
    x = net.node("Add", linear(net.node("Reshape", mixed, net.stored([0, 0, 30])), 30, 30), x)
    return [net.node("Add", linear(net.node("Tanh", linear(x, 30, 37)), 37, 30), x)]


def _decoder(net: ModelBuilder) -> Sequence[str]:
    """An RMS norm, and four heads that share two keys. One query sees no key, and gives zeros."""
    x = net.input("n", 4, 3, 10)
    square = net.node("ReduceMean", net.node("Pow", x, net.stored(2.0)), axes=[-1])
    spread = net.node("Sqrt", net.node("Add", square, net.stored(0.1)))
    query = net.node("Mul", net.node("Div", x, spread), net.weight(10))

    def shared() -> str:
        apart = net.node("Unsqueeze", net.input("n", 2, 5, 10), net.stored([2]))
        repeated = net.node("Expand", apart, net.stored([1, 1, 2, 1, 1]))
        return net.node("Reshape", repeated, net.stored([0, 4, 5, 10]))

    scores = net.node("MatMul", query, net.node("Transpose", shared(), perm=[0, 1, 3, 2]))
    mask = np.where(np.arange(5) < np.array([[0], [2], [5]]), 0, -np.inf).astype(np.float32)
    shares = net.node("Softmax", net.node("Add", scores, net.stored(mask)))
    shares = net.node("Where", net.node("IsNaN", shares), net.stored(0.0), shares)
    return [net.node("MatMul", shares, shared())]


def _views(net: ModelBuilder) -> Sequence[str]:
    """Strides of every sign, with an offset, and a tensor that is read in two orders."""
    x = net.input("n", 3, "h", 4, "w")
    limits = ([-1, 1], [-99, 4], [2, 3], [-1, 2])
    part = net.node("Slice", x, *map(net.stored, limits))
    turned = net.node("Mul", net.node("Transpose", part, perm=[4, 0, 2, 3, 1]), net.weight(2, 1))
    square = net.node("Neg", net.input("w", "w"))
    both = net.node("Abs", net.node("Sub", square, net.node("Transpose", square)))
    return [net.node("ReduceSum", turned, net.stored([1, 3])), turned, both]


def _layers(net: ModelBuilder) -> Sequence[str]:
    """Kernels that differ only in a scalar, and so may be one."""
    x = net.input("n", "w", 13)
    for layer in range(5):
        x = net.node("LeakyRelu", net.node("MatMul", x, net.weight(13, 13)), alpha=0.3 + layer / 7)
    return [x]


_NETWORKS: Mapping[str, Callable[[ModelBuilder], Sequence[str]]] = {
    "a small convolutional network": _convolutional,
    "a residual network": _residual,
    "a network with branches": _branching,
    "a transformer's layer": _transformer,
    "a decoder's attention": _decoder,
    "slices and transposes": _views,
    "layers that differ in a scalar": _layers,
}


def in_float16() -> Case:
    net = ModelBuilder("float16", sizes={"n": 2, "h": 11, "w": 9})
    return net.case("a convolutional network in float16", _convolutional(net), oracle="formulas")


@cache
def networks(n: int = 2, h: int = 11, w: int = 9, *, symbolic: bool = False) -> tuple[Case, ...]:
    cases = []
    for name, build in _NETWORKS.items():
        net = ModelBuilder(sizes={"n": n, "h": h, "w": w}, symbolic=symbolic)
        cases.append(net.case(name, build(net)))
    return tuple(cases)
