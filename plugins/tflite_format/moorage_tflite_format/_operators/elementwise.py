"""Operators that work on each element alone. They keep whichever layout their inputs have."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from moorage_tflite_format._layer import RELU6, RELU_N1_TO_1, Layer, Translator
from moorage_tflite_format._operators.signals import complex_part

_UNARY = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGICAL_NOT": "Not",
    "LOGISTIC": "Sigmoid",
    "NEG": "Neg",
    "RELU": "Relu",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}
_BINARY = {
    "ADD": "Add",
    "DIV": "Div",
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "POW": "Pow",
    "PRELU": "PRelu",
    "SUB": "Sub",
}


def _formula(arity: int | None, result: Callable[..., str]) -> Translator:
    """`result` is given the layer, and the real values of that many inputs; None is all."""

    def translate(layer: Layer) -> None:
        positions = layer.positions if arity is None else range(arity)
        axes = layer.common_axes(positions)
        layer.set_output(result(layer, *(_operand(layer, at, axes) for at in positions)), axes)

    return translate


def _operand(layer: Layer, position: int, axes: tuple[int, ...]) -> str:
    return layer.real(position, axes if layer.rank(position) else None)


def _same(arity: int, op: str) -> Translator:
    return _formula(arity, lambda layer, *values: layer.graph(op, *values))


def _gelu(layer: Layer, x: str) -> str:
    return layer.graph("Gelu", x, approximate="tanh" if layer.options["approximate"] else "none")


def _leaky_relu(layer: Layer, x: str) -> str:
    return layer.graph("LeakyRelu", x, alpha=float(layer.options["alpha"]))


def _squared_difference(layer: Layer, a: str, b: str) -> str:
    difference = layer.graph("Sub", a, b)
    return layer.graph("Mul", difference, difference)


def _floor_div(layer: Layer, a: str, b: str) -> str:
    graph = layer.graph
    if layer.input(0).dtype.kind == "f":
        return graph("Floor", graph("Div", a, b))
    return graph("Div", graph("Sub", a, graph("Mod", a, b)), b)


def _floor_mod(layer: Layer, a: str, b: str) -> str:
    """The remainder has the divisor's sign. ONNX has that only for integers."""
    graph = layer.graph
    if layer.input(0).dtype.kind != "f":
        return graph("Mod", a, b)
    rest = graph("Mod", a, b, fmod=1)
    opposed = graph("Less", graph("Mul", graph("Sign", rest), b), 0.0)
    return graph("Where", opposed, graph("Add", rest, b), rest)


def _atan2(layer: Layer, y: str, x: str) -> str:
    """The angle in the first quadrant, mirrored into its own."""
    graph = layer.graph
    slope = graph("Where", graph("Equal", y, 0.0), 0.0, graph("Abs", graph("Div", y, x)))
    angle = graph("Atan", slope)
    angle = graph("Where", graph("Less", x, 0.0), graph("Sub", np.pi, angle), angle)
    return graph("Where", graph("Less", y, 0.0), graph("Neg", angle), angle)


def _fake_quant(layer: Layer, x: str) -> str:
    """Rounds to the levels of a range, once that is shifted so that 0 is one of them."""
    graph, (low, high) = layer.graph, (float(layer.options[end]) for end in ("min", "max"))
    bits = layer.options["num_bits"]
    layer.require(-1e30 < low < high < 1e30 and 2 <= bits <= 16, "its range or its bits are wrong")
    if layer.options["narrow_range"]:
        layer.refuse("it has a narrow range")
    top = 2**bits - 1
    scale = (high - low) / top
    zero = min(max(math.floor(0.5 - low / scale), 0), top)
    levels = graph("Round", graph("Div", x, scale))
    return graph("Mul", graph("Clip", levels, float(-zero), float(top - zero)), scale)


def _select(layer: Layer) -> None:
    """The first version, in which a vector of conditions chooses along the first axis."""
    if layer.rank(0) != 1 or layer.rank(1) <= 1:
        _same(3, "Where")(layer)
        return
    condition = layer.graph("Unsqueeze", layer.stored(0), layer.plain(1)[1:])
    layer.set_output(layer.graph("Where", condition, layer.real(1), layer.real(2)), layer.plain(1))


def _cast(layer: Layer) -> None:
    if layer.output().dtype.kind == "c":
        layer.refuse("it makes complex numbers")
    axes = layer.axes()
    x = complex_part(layer, 0) if layer.input(0).dtype.kind == "c" else layer.stored(0, axes)
    layer.set_stored_output(layer.graph.cast(x, layer.output().dtype), axes)


def _convert(layer: Layer) -> None:
    """The real value stays, and its type or its scale changes."""
    if layer.tensors.source(layer.input(0)).constant and layer.output().dtype == np.float32:
        layer.tensors.alias(layer.output(), layer.input(0))
    else:
        layer.set_output(layer.real(0, layer.axes()), layer.axes())


def _densify(layer: Layer) -> None:
    """A sparse weight is made dense when it is read."""
    layer.require(layer.input(0).constant, "its input must be a constant")
    layer.tensors.alias(layer.output(), layer.input(0))


TABLE: dict[str, Translator] = {
    **{name: _same(1, op) for name, op in _UNARY.items()},
    **{name: _same(2, op) for name, op in _BINARY.items()},
    "ADD_N": _formula(None, lambda layer, *terms: reduce(partial(layer.graph, "Add"), terms)),
    "ATAN2": _formula(2, _atan2),
    "CAST": _cast,
    "DENSIFY": _densify,
    "DEQUANTIZE": _convert,
    "FAKE_QUANT": _formula(1, _fake_quant),
    "FLOOR_DIV": _formula(2, _floor_div),
    "FLOOR_MOD": _formula(2, _floor_mod),
    "GELU": _formula(1, _gelu),
    "LEAKY_RELU": _formula(1, _leaky_relu),
    "NOT_EQUAL": _formula(2, lambda layer, a, b: layer.graph("Not", layer.graph("Equal", a, b))),
    "QUANTIZE": _convert,
    "RELU6": _formula(1, lambda layer, x: layer.activated(x, RELU6)),
    "RELU_0_TO_1": _formula(1, lambda layer, x: layer.clipped(x, 0, 1)),
    "RELU_N1_TO_1": _formula(1, lambda layer, x: layer.activated(x, RELU_N1_TO_1)),
    "RSQRT": _formula(1, lambda layer, x: layer.graph("Reciprocal", layer.graph("Sqrt", x))),
    "SELECT": _select,
    "SELECT_V2": _same(3, "Where"),
    "SQUARE": _formula(1, lambda layer, x: layer.graph("Mul", x, x)),
    "SQUARED_DIFFERENCE": _formula(2, _squared_difference),
}
