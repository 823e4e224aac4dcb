"""Products of 8-bit matrices whose results are floats, or are quantised again."""

from __future__ import annotations

from typing import Any

import numpy as np

from moorage.plugins import Expansion, Tensor


def matmul_integer_to_float(
    graph: Expansion,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = graph.Cast(graph.MatMulInteger(a, b, a_zero, b_zero), to=np.float32)
    scale = graph.Mul(graph.Cast(a_scale, to=np.float32), graph.Cast(b_scale, to=np.float32))
    y = graph.CastLike(graph.Mul(sums, scale), a_scale)
    return graph.Add(y, bias) if bias else y


def dynamic_quantize_matmul(
    graph: Expansion,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    levels, scale, zero = graph.node("DynamicQuantizeLinear", a, outputs=3)
    return matmul_integer_to_float(graph, levels, b, scale, b_scale, zero, b_zero, bias)


def quantised_gemm(
    graph: Expansion,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = graph.Transpose(a) if transA else a, graph.Transpose(b) if transB else b
    sums = graph.MatMulInteger(a, b, a_zero, b_zero)
    scale = graph.Mul(graph.Mul(a_scale, float(alpha)), b_scale)
    y = graph.Cast(graph.Add(sums, c) if c else sums, to=np.float32)
    if y_scale is None:
        return graph.Mul(y, scale)
    return graph.QuantizeLinear(graph.Mul(y, graph.Div(scale, y_scale)), 1.0, y_zero)


def dynamic_quantize_lstm(
    graph: Expansion,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    **attributes: Any,
) -> list[Tensor | None]:
    """Only the weights are quantised: onnxruntime also rounds the input and the state to 8 bits."""

    def weights(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (graph.Reshape(each, [0, 1, -1]) for each in (scale, zero))
        centred = graph.Sub(graph.CastLike(levels, scale), graph.CastLike(zero, scale))
        return graph.Transpose(graph.Mul(centred, scale), perm=[0, 2, 1])

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return list(
        graph.node("LSTM", x, w, r, bias, lengths, hidden, cell, peepholes, outputs=3, **attributes)
    )
