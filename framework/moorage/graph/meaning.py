"""What each node means: the shapes of its results, and the formulas that compute them.

Ask `undefined` first. The other functions expect a node for which it gave no reason.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage.errors import InputError, UnsupportedError
from moorage.graph import custom
from moorage.graph.formula import Expr, Formula
from moorage.graph.interpreter import interpret
from moorage.graph.operators import LOWERED, OPERATORS
from moorage.graph.operators.builder import Builder
from moorage.graph.operators.definition import BuiltIn
from moorage.graph.operators.terms import Term
from moorage.graph.operators.windows import Window, window_of
from moorage.graph.values import LOWERED_DOMAIN, Array, Node, Tensor

__all__ = [
    "Lowered",
    "Window",
    "evaluate",
    "has_operator",
    "infer",
    "is_view",
    "lower",
    "pointwise",
    "static_inputs",
    "undefined",
    "window",
]


@dataclass(frozen=True, slots=True)
class Lowered:
    """A node as formulas, to be run in order. Empty results have none."""

    formulas: tuple[Formula, ...]
    temporaries: tuple[Tensor, ...]
    """What the formulas write besides the node's outputs."""


def undefined(node: Node) -> str | None:
    """Why there are no formulas for this node, whatever its shapes; None if there are."""
    operator, definition = _found(node), node.definition
    if definition and definition.refusal:
        return definition.refusal
    if definition and definition.on_host:
        return f"plugin {definition.plugin!r} gives it as a NumPy function, which needs the host"
    if operator is None:
        domain = f" of domain {node.domain!r}" if node.domain else ""
        return f"there are no formulas for operator {node.op!r}{domain}"
    return operator.undefined(node)


def has_operator(node: Node) -> bool:
    """Whether any node of this operator has formulas, or this one has another definition."""
    return node.definition is not None or (node.domain, node.op) in OPERATORS


def static_inputs(node: Node) -> tuple[int, ...]:
    """The positions of the inputs whose values decide shapes. Formulas never load those."""
    operator = _found(node)
    return tuple(place for place in operator.static if node.input(place)) if operator else ()


def infer(node: Node) -> tuple[Tensor | None, ...]:
    """The sized outputs of a node whose inputs are sized, and whose static inputs are constant."""
    if node.definition and node.definition.on_host:
        return custom.inferred(node, node.definition)
    return tuple(_defined(node).outputs)


def lower(node: Node) -> Lowered:
    """The formulas of a node that `infer` accepts."""
    return _lowered(_defined(node))


def pointwise(node: Node) -> Callable[[Sequence[Expr | None]], Expr] | None:
    """For an elementwise node, what makes its value from an expression for each input."""
    operator = _found(node)
    if operator is None or (combine := operator.pointwise) is None:
        return None
    return lambda args: combine(Builder(node), *(arg and Term(arg) for arg in args)).expr


def is_view(node: Node) -> bool:
    """Whether the node's only output is the bytes of input 0."""
    operator = _found(node)
    return operator is not None and operator.view and not any(node.outputs[1:])


def window(node: Node) -> Window:
    """The geometry of a convolution or a pool whose inputs are sized."""
    return window_of(Builder(node))


def evaluate(node: Node, arrays: Sequence[Array | None]) -> tuple[Array | None, ...]:
    """Run a node on NumPy, given an array for each input. Results may be views of those."""
    if node.definition and node.definition.on_host:
        return tuple(custom.computed(node, node.definition, arrays))
    builder = _defined(node, arrays)
    if builder.shortcut is not None and len(builder.outputs) == 1:
        return (_shortcut(builder, builder.shortcut, arrays),)
    given = zip(node.inputs, arrays, strict=True)
    values = {tensor.name: array for tensor, array in given if tensor and array is not None}
    lowered = _lowered(builder)
    for tensor in (*filter(None, builder.outputs), *lowered.temporaries):
        values[tensor.name] = np.empty(tensor.dims, tensor.dtype)
    try:
        interpret(lowered.formulas, values)
    except InputError as error:
        raise InputError(f"{node}: {error}") from None
    return tuple(None if tensor is None else values[tensor.name] for tensor in builder.outputs)


def _shortcut(
    builder: Builder, function: Callable[..., Array], arrays: Sequence[Array | None]
) -> Array:
    (result,) = filter(None, builder.outputs)
    with np.errstate(all="ignore"):
        value = np.asarray(function(*arrays), result.dtype)
    builder.release()
    return value


def _found(node: Node) -> BuiltIn | None:
    if node.domain == LOWERED_DOMAIN:
        return LOWERED.get(node.op)
    return node.definition.formulas if node.definition else OPERATORS.get((node.domain, node.op))


def _operator(node: Node) -> BuiltIn:
    operator = _found(node)
    if operator is None:
        raise UnsupportedError(f"{node} cannot run here: {undefined(node)}.")
    return operator


def _defined(node: Node, arrays: Sequence[Array | None] | None = None) -> Builder:
    builder = Builder(node, arrays)
    _operator(node).define(builder)
    return builder


def _lowered(builder: Builder) -> Lowered:
    formulas = builder.formulas()
    temporaries = (Tensor(each.name, each.dtype, each.shape) for each in builder.temporaries)
    return Lowered(formulas, tuple(temporaries))
