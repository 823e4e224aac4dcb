"""A case for each form in which a tuned kernel may get its task: its strides, and its epilogue."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder

_SAME = [1] * 4


def _part(net: ModelBuilder, x: str, axis: int, start: int, end: int, step: int = 1) -> str:
    return net.node("Slice", x, *(net.stored([each]) for each in (start, end, axis, step)))


def _turned(net: ModelBuilder, x: str, *order: int) -> str:
    return net.node("Transpose", x, perm=order)


def _attention(net: ModelBuilder, leading: tuple[int, ...], mask: tuple[int, ...] | None) -> str:
    """Its queries and keys differ in number, and its keys and values in length."""
    rank = len(leading)
    query, key, value = (net.input(*leading, *shape) for shape in ((5, 12), (21, 12), (21, 7)))
    scores = net.node("MatMul", query, _turned(net, key, *range(rank), rank + 1, rank))
    scores = net.node("Mul", scores, net.stored(0.4))
    scores = scores if mask is None else net.node("Add", scores, net.input(*mask))
    return net.node("MatMul", net.node("Softmax", scores), value)


_FORMS: Mapping[str, Callable[[ModelBuilder], str]] = {
    "a product of a transposed input": lambda net: net.node(
        "Gemm", net.input(7, 5), net.weight(7, 20), transA=1
    ),
    "a product of two transposed inputs": lambda net: net.node(
        "Gemm", net.input(7, 5), net.input(20, 7), transA=1, transB=1
    ),
    "a product of some columns of its input": lambda net: net.node(
        "MatMul", _part(net, net.input(5, 12), 1, 2, 9), net.weight(7, 20)
    ),
    "a product of some columns of each factor": lambda net: net.node(
        "MatMul", _part(net, net.input(5, 12), 1, 2, 9), _part(net, net.input(7, 25), 1, 3, 23)
    ),
    "a product of one matrix by a batch": lambda net: net.node(
        "MatMul", net.input(5, 7), net.input(3, 7, 20)
    ),
    "a product of an uneven batch by one matrix": lambda net: net.node(
        "MatMul", _part(net, net.input(3, 6, 7), 1, 1, 5), net.input(7, 20)
    ),
    "a product of batches that lie interleaved": lambda net: net.node(
        "MatMul",
        _turned(net, net.input(7, 3, 5), 1, 2, 0),
        _turned(net, net.input(7, 3, 9), 1, 0, 2),
    ),
    "a product with one column": lambda net: net.node(
        "MatMul", net.input(9, 33), net.weight(33, 1)
    ),
    "a convolution with weights from an input": lambda net: net.node(
        "Conv", net.input(2, 6, 7, 5), net.input(9, 2, 3, 2), group=3, pads=_SAME
    ),
    "a convolution with turned and reversed weights": lambda net: net.node(
        "Conv",
        net.input(1, 4, 7, 5),
        _part(net, _turned(net, net.input(4, 9, 3, 2), 1, 0, 2, 3), 2, -1, -9, -1),
    ),
    "a convolution of a channels-last input": lambda net: net.node(
        "Conv",
        _turned(net, net.input(2, 7, 5, 3), 0, 3, 1, 2),
        net.weight(9, 3, 1, 1),
        strides=[2, 2],
    ),
    "a pool of a channels-last input": lambda net: net.node(
        "MaxPool", _turned(net, net.input(2, 7, 5, 3), 0, 3, 1, 2), kernel_shape=[2, 3], pads=_SAME
    ),
    "a softmax of large values along a middle axis": lambda net: net.node(
        "Softmax", net.node("Mul", net.input(2, 19, 3), net.stored(100.0)), axis=1
    ),
    "attention with no mask": lambda net: _attention(net, (2, 3), None),
    "attention with a mask for each head": lambda net: _attention(net, (2, 3), (2, 3, 5, 21)),
    "attention with no heads": lambda net: _attention(net, (2,), (5, 21)),
}

_Kernel = tuple[Callable[[ModelBuilder], str], tuple[int, ...]]
"""What makes a result, and the shape of one value for each channel."""
_IMAGE, _ROWS = (2, 11, 6, 5), (3, 5, 11)
_KERNELS: Mapping[str, _Kernel] = {
    "a product by weights": (
        lambda net: net.node("MatMul", net.input(3, 5, 7), net.weight(7, 11)),
        (11,),
    ),
    "a product of batches": (
        lambda net: net.node("MatMul", net.input(3, 5, 7), net.input(3, 7, 11)),
        (11,),
    ),
    "a convolution": (
        lambda net: net.node("Conv", net.input(2, 3, 6, 5), net.weight(11, 3, 3, 3), pads=_SAME),
        (11, 1, 1),
    ),
    "a depthwise convolution": (
        lambda net: net.node(
            "Conv", net.input(*_IMAGE), net.weight(11, 1, 3, 3), group=11, pads=_SAME
        ),
        (11, 1, 1),
    ),
    "a pool": (
        lambda net: net.node("AveragePool", net.input(*_IMAGE), kernel_shape=[3, 3], pads=_SAME),
        (11, 1, 1),
    ),
    "a softmax": (lambda net: net.node("Softmax", net.input(*_ROWS)), (11,)),
    "a norm": (
        lambda net: net.node("LayerNormalization", net.input(*_ROWS), net.weight(11)),
        (11,),
    ),
}


@cache
def kernel_forms() -> tuple[Case, ...]:
    cases = []
    for name, build in _FORMS.items():
        build(net := ModelBuilder())
        cases.append(net.case(name, oracle="formulas"))
    return (*cases, *_with_extras())


def _with_extras() -> Iterator[Case]:
    """The residual is a result of the same kernel, so that the output may lie on it."""
    for name, (build, channels) in _KERNELS.items():
        net = ModelBuilder()
        residual = build(net)
        x = net.node("Add", net.node("Mul", build(net), net.input(1)), net.input(*channels))
        net.node("Relu", net.node("Sub", x, residual))
        yield net.case(f"{name} with each kind of extra", oracle="formulas")
