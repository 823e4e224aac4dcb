"""Convolutions and products with what the optimiser fused into them, and the forms of Gelu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moorage.plugins import Expansion, Tensor
from moorage_ort_operators._checks import rank, require, unsupported

_PARAMETERS = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}
"""The attributes that FusedConv lists in `activation_params`."""
_ACTIVATIONS = frozenset(
    {
        *("Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid"),
        *("Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
    }
)


def _activated(graph: Expansion, x: Tensor, activation: str, **parameters: float) -> Tensor:
    if activation in ("ScaledTanh", "ParametricSoftplus"):
        require({"alpha", "beta"} <= parameters.keys(), f"{activation} needs alpha and beta")
        inner = graph.Mul(x, parameters["beta"])
        curve = graph.Tanh(inner) if activation == "ScaledTanh" else graph.Softplus(inner)
        return graph.Mul(curve, parameters["alpha"])
    if activation and activation not in _ACTIVATIONS:
        raise unsupported(f"the activation {activation!r}")
    given: dict[str, Any] = parameters
    return graph.node(activation, x, **given)[0] if activation else x


def fused_conv(
    graph: Expansion,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    added: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = graph.Conv(x, weights, bias, **window)
    if added:
        y = graph.Add(y, added)
    if activation == "Clip":
        require(len(activation_params) == 2, "Clip needs two activation_params")
        return graph.Clip(y, *activation_params)
    names = _PARAMETERS.get(activation, ())
    require(
        len(activation_params) >= len(names), f"{activation} needs {len(names)} activation_params"
    )
    return _activated(graph, y, activation, **dict(zip(names, activation_params, strict=False)))


def fused_gemm(
    graph: Expansion,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    **attributes: Any,
) -> Tensor:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(graph, graph.Gemm(a, b, c, **attributes), activation, **parameters)


def fused_matmul(
    graph: Expansion,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = graph.MatMul(_turned(graph, a, transA, transBatchA), _turned(graph, b, transB, transBatchB))
    return y if alpha == 1 else graph.Mul(y, float(alpha))


def _turned(graph: Expansion, x: Tensor, matrix: int, batch: int) -> Tensor:
    """With `batch`, the batch axes lie between the two axes of the matrix."""
    if not (matrix or batch) or rank(x) < 2:
        return x
    order = list(range(rank(x)))
    if batch:
        order = [*order[1:-1], 0, order[-1]]
    if matrix:
        order[-2:] = order[:-3:-1]
    return graph.Transpose(x, perm=order)


def gelu(graph: Expansion, x: Tensor, *, approximate: str = "none") -> Tensor:
    return graph.Gelu(x, approximate=approximate)


def bias_gelu(graph: Expansion, x: Tensor, bias: Tensor) -> Tensor:
    return graph.Gelu(graph.Add(x, bias))


def fast_gelu(graph: Expansion, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return graph.Gelu(graph.Add(x, bias) if bias else x, approximate="tanh")


def quick_gelu(graph: Expansion, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return graph.Mul(x, graph.Sigmoid(x if alpha == 1 else graph.Mul(x, float(alpha))))


def trilu(graph: Expansion, x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return graph.Trilu(x, diagonal, upper=upper)
