"""The QLinear family: a standard operator between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from moorage.plugins import Expansion, Tensor
from moorage_ort_operators._checks import rank, require


def dequantize(
    graph: Expansion, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return graph.DequantizeLinear(x, scale, zero, axis=axis)


def quantize(
    graph: Expansion, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return graph.QuantizeLinear(x, scale, zero, axis=axis)


def _quantised_like(
    graph: Expansion, y: Tensor, scale: Tensor, zero: Tensor | None, model: Tensor
) -> Tensor:
    """`y`, quantised. Without a zero point, it takes the type of `model`."""
    return quantize(graph, y, scale, zero or graph.constant(0, model.dtype))


def add(
    graph: Expansion,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    """It adds in steps of the result, so that scales in a simple ratio give exact ties."""
    a_steps = dequantize(graph, a, graph.Div(a_scale, scale), a_zero)
    b_steps = dequantize(graph, b, graph.Div(b_scale, scale), b_zero)
    return _quantised_like(
        graph, graph.Add(a_steps, b_steps), graph.constant(1, scale.dtype), zero, a
    )


def mul(
    graph: Expansion,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    y = graph.Mul(dequantize(graph, a, a_scale, a_zero), dequantize(graph, b, b_scale, b_zero))
    return _quantised_like(graph, y, scale, zero, a)


def _unary(
    op: str,
    graph: Expansion,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    source = _channels_first(graph, x) if channels_last else x
    (y,) = graph.node(op, dequantize(graph, source, x_scale, x_zero), **attributes)
    y = _quantised_like(graph, y, scale, zero, x)
    return _channels_last(graph, y) if channels_last else y


leaky_relu, sigmoid = partial(_unary, "LeakyRelu"), partial(_unary, "Sigmoid")
average_pool = partial(_unary, "AveragePool")
global_average_pool = partial(_unary, "GlobalAveragePool")


def reduce_mean(
    graph: Expansion,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Tensor:
    y = graph.ReduceMean(dequantize(graph, x, x_scale, x_zero), axes or None, keepdims=keepdims)
    return _quantised_like(graph, y, scale, zero, x)


def softmax(
    graph: Expansion,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """Before opset 13, a softmax spans all the axes from `axis` on."""
    real = dequantize(graph, x, x_scale, x_zero)
    if opset >= 13 or axis in (-1, rank(x) - 1):
        y = graph.Softmax(real, axis=axis)
    else:
        y = graph.Reshape(graph.Softmax(graph.Flatten(real, axis=axis)), graph.Shape(x))
    return _quantised_like(graph, y, scale, zero, x)


def concat(graph: Expansion, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    require(
        inputs and len(inputs) % 3 == 0 and all(inputs), "each part needs a scale and a zero point"
    )
    parts = (dequantize(graph, *inputs[at : at + 3]) for at in range(0, len(inputs), 3))
    return graph.Concat(*(quantize(graph, part, scale, zero) for part in parts), axis=axis)


def where(
    graph: Expansion,
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sides = dequantize(graph, x, x_scale, x_zero), dequantize(graph, y, y_scale, y_zero)
    return quantize(graph, graph.Where(condition, *sides), scale, zero)


def conv(
    graph: Expansion, x: Tensor, *others: Tensor | None, channels_last: int = 0, **window: Any
) -> Tensor:
    if not channels_last:
        return graph.QLinearConv(x, *others, **window)
    return _channels_last(graph, graph.QLinearConv(_channels_first(graph, x), *others, **window))


def channels_last_max_pool(graph: Expansion, x: Tensor, **window: Any) -> Tensor:
    return _channels_last(graph, graph.MaxPool(_channels_first(graph, x), **window))


def _channels_first(graph: Expansion, x: Tensor) -> Tensor:
    return graph.Transpose(x, perm=[0, rank(x) - 1, *range(1, rank(x) - 1)])


def _channels_last(graph: Expansion, x: Tensor) -> Tensor:
    return graph.Transpose(x, perm=[0, *range(2, rank(x)), 1])
