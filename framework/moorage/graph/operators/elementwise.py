"""How a function of terms becomes an operator that broadcasts its inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moorage.graph.operators.builder import Builder
from moorage.graph.operators.definition import BuiltIn
from moorage.graph.operators.terms import DType, Index, Term, wide

Result = Callable[[Builder, list[DType]], DType]


def _like_first(op: Builder, dtypes: list[DType]) -> DType:
    return dtypes[0]


def elementwise(
    name: str,
    signature: str,
    function: Callable[..., Term],
    numpy: Callable[..., Any] | None = None,
    result: Result = _like_first,
    **details: Any,
) -> BuiltIn:
    """`function` takes the builder and a term for each input; `numpy` takes the arrays."""

    def define(op: Builder) -> None:
        operands = [op.optional(position) for position in range(len(op.node.inputs))]
        shape = op.broadcast(*[operand.shape for operand in operands if operand])

        def element(index: Index) -> Term:
            return function(op, *(x and x.broadcast(index, shape) for x in operands))

        op.output(result(op, [x.dtype for x in operands if x]), shape, element)
        op.shortcut = numpy

    def pointwise(op: Builder, *args: Term | None) -> Term:
        value = function(op, *(arg and arg.to(wide(arg.dtype)) for arg in args))
        return value.to(result(op, [arg.dtype for arg in args if arg]))

    return BuiltIn(name, signature, define, pointwise=pointwise, **details)
