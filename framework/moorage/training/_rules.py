"""For each operator, how the gradient of its result becomes one input's contribution."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from moorage.graph.operators.attributes import Product, softmax_axes
from moorage.graph.operators.training import BY_INPUT, BY_OUTPUT
from moorage.graph.values import Node, Tensor
from moorage.training import _selections, _windows
from moorage.training._tape import Tape

Rule: TypeAlias = Callable[[Tape, Node, Tensor, int], Tensor]
"""From a sized node, its result's gradient and an input's position, that input's contribution."""


def _input(node: Node, position: int) -> Tensor:
    tensor = node.inputs[position]
    assert tensor is not None
    return tensor


def _sum(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    contribution = tape.sum_to(gradient, _input(node, position).dims)
    negative = node.op == "Neg" or (node.op, position) == ("Sub", 1)
    return tape("Neg", contribution) if negative else contribution


def _product(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    contribution = tape("Mul", gradient, _input(node, 1 - position))
    return tape.sum_to(contribution, _input(node, position).dims)


def _quotient(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    contribution = tape("Div", gradient, _input(node, 1))
    if position == 1:
        contribution = tape("Neg", tape("Mul", contribution, next(node.writes)))
    return tape.sum_to(contribution, _input(node, position).dims)


def _power(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    base, exponent = _input(node, 0), float(_input(node, 1).value().item())
    slope = tape.scale(tape("Pow", base, exponent - 1), exponent)
    return tape.reshape(tape("Mul", gradient, slope), base.dims)


def _activation(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    kept = next(node.writes if node.op in BY_OUTPUT else node.reads)
    return tape(f"{node.op}Gradient", gradient, kept, **node.attributes)


def _clip(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    bounds = {"min": -math.inf, "max": math.inf, **node.attributes}
    for name, bound in (("min", node.input(1)), ("max", node.input(2))):
        if bound:
            bounds[name] = float(bound.value().item())
    return tape("ClipGradient", gradient, next(node.writes), **bounds)


def _prelu(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    x, slope = node.reads
    above = tape("Greater", x, 0.0)
    factor = tape("Where", above, 0.0, x) if position else tape("Where", above, 1.0, slope)
    return tape.sum_to(tape("Mul", gradient, factor), _input(node, position).dims)


def _matmul(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    left, right = node.reads
    wanted = _input(node, position).dims
    left = tape.reshape(left, (1, *left.dims) if len(left.dims) == 1 else left.dims)
    right = tape.reshape(right, (*right.dims, 1) if len(right.dims) == 1 else right.dims)
    if len(right.dims) == 2:  # One tall product, so that no batch of results has to be added up.
        left = tape.reshape(left, (-1, left.dims[-1]))
    batch = np.broadcast_shapes(left.dims[:-2], right.dims[:-2])
    gradient = tape.reshape(gradient, (*batch, left.dims[-2], right.dims[-1]))
    factors = (
        (tape.matrix_transpose(left), gradient)
        if position
        else (gradient, tape.matrix_transpose(right))
    )
    return tape.reshape(tape.sum_to(tape("MatMul", *factors), (left, right)[position].dims), wanted)


def _gemm(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    alpha, beta, transposed = Product.of(node)
    if position == 2:
        contribution = tape.sum_to(gradient, _input(node, 2).dims)
        return tape.scale(contribution, beta)
    other = _input(node, 1 - position)
    other = other if transposed[1 - position] else tape.matrix_transpose(other)
    factors = [other, gradient] if position else [gradient, other]
    if transposed[position]:  # The transposed product, so that the result lies as the input does.
        factors = [tape.matrix_transpose(factor) for factor in reversed(factors)]
    return tape.scale(tape("MatMul", *factors), alpha)


def _reduction(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    shape, given = _input(node, 0).dims, node.input(1)
    named = given.value().ravel().tolist() if given else node.attributes.get("axes", ())
    everything = () if node.attributes.get("noop_with_empty_axes") else range(len(shape))
    axes = {axis % len(shape) for axis in named or everything}
    kept = tape.reshape(gradient, [1 if axis in axes else dim for axis, dim in enumerate(shape)])
    if node.op == "ReduceMean":
        kept = tape.scale(kept, 1 / math.prod(shape[axis] for axis in axes))
    return tape("Expand", kept, shape)


def _softmax(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    result = next(node.writes)
    axes = list(softmax_axes(node, len(result.dims)))
    if node.op == "LogSoftmax":
        spread = tape("Mul", tape("Exp", result), tape("ReduceSum", gradient, axes))
        return tape("Sub", gradient, spread)
    mean = tape("ReduceSum", tape("Mul", gradient, result), axes)
    return tape("Mul", result, tape("Sub", gradient, mean))


def _reshape(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    return tape.reshape(gradient, _input(node, 0).dims)


def _transpose(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    axes = node.attributes.get("perm") or range(len(gradient.dims))[::-1]
    return tape.transpose(gradient, np.argsort(axes).tolist())


def _concat(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    axis = node.attributes["axis"] % len(gradient.dims)
    *earlier, length = (_input(node, each).dims[axis] for each in range(position + 1))
    return tape.slice(gradient, {axis: range(sum(earlier), sum(earlier) + length)})


def _pad(tape: Tape, node: Node, gradient: Tensor, position: int) -> Tensor:
    amounts, axes = node.input(1), node.input(3)
    pads = amounts.value().tolist() if amounts else node.attributes["pads"]
    return tape("Pad", gradient, [-pad for pad in pads], 0.0, *filter(None, [axes]))


_RESHAPES = ("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

RULES: Mapping[str, Rule] = {
    **dict.fromkeys((*BY_INPUT, *BY_OUTPUT), _activation),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(("Add", "Neg", "Sub", "Sum"), _sum),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _windows.average_pool),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool"), _windows.max_pool),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("ReduceMean", "ReduceSum"), _reduction),
    **dict.fromkeys(("Resize", "Upsample"), _selections.resize),
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _windows.convolution,
    "ConvTranspose": _windows.transposed_convolution,
    "Div": _quotient,
    "Expand": _sum,
    "Gather": _selections.gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Mul": _product,
    "PRelu": _prelu,
    "Pad": _pad,
    "Pow": _power,
    "Slice": _selections.slice_,
    "Transpose": _transpose,
}

_LAST_INPUTS = {"BatchNormalization": 2, "Pad": 0, "Resize": 0, "Upsample": 0}
"""Later inputs than these have no gradient."""

SPELT_OUT = ("BatchNormalization", "LayerNormalization")
"""These are rewritten in the operators above."""


def why_no_gradient(node: Node, positions: list[int]) -> str | None:
    """None if there is a rule for each of these inputs."""
    if node.domain or (node.op not in RULES and node.op not in SPELT_OUT):
        return f"{node.op} has no gradient"
    if any(node.outputs[1:]) or node.attributes.get("training_mode"):
        return f"{node.op} has a gradient only with one output, and not in training mode"
    if reason := _why_not_this_form(node):
        return f"{node.op} has a gradient only {reason}"
    last = _LAST_INPUTS.get(node.op, len(node.inputs))
    return f"{node.op} has no gradient for input {positions[-1]}" if positions[-1] > last else None


def _why_not_this_form(node: Node) -> str | None:
    first, *others = node.reads
    if node.op in ("Clip", "Dropout", "Pow") and not all(map(_is_number, others)):
        return "if its other inputs are constant numbers"
    if node.op == "Dropout" and (training := node.input(2)) and training.value().any():
        return "outside training mode"
    if node.op == "Pad" and node.attributes.get("mode", "constant") != "constant":
        return "in constant mode"
    if node.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return "if it need not keep the aspect ratio"
    if node.op == "Gemm" and first.shape is not None and len(first.shape) != 2:
        return "for matrices"
    return None


def _is_number(tensor: Tensor) -> bool:
    return tensor.constant and math.prod(tensor.dims) == 1
