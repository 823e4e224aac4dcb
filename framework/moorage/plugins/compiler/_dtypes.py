"""The element types that a node's nests would hold, known before its shapes are."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from moorage.errors import MoorageError
from moorage.graph.formula import Call, Checked, Expr, Formula, Load, Reduce
from moorage.graph.meaning import is_view, lower, static_inputs, undefined
from moorage.graph.values import Node, Tensor

_OPEN_SIZES = (64, 1)
_OPEN_VALUES = (1, 0)
_ANY_NUMBER = frozenset({"bool", "int32", "float32", "float64"})


def formula_dtypes(node: Node) -> frozenset[str]:
    """NumPy's names of the types of a node's tensors, and of all values in its formulas.

    int64 and bool are always among them, as indices need both. Where too little is known of
    the node to write its formulas, the answer has every type that they might need.
    """
    tensors = (*node.reads, *node.writes)
    found = frozenset({"bool", "int64", *(t.dtype.name for t in tensors if t.dtype is not None)})
    if undefined(node) or is_view(node):
        return found
    lowered = False
    for size, value in product(_OPEN_SIZES, _OPEN_VALUES):
        with suppress(MoorageError):  # the stand-ins may not fit each other
            if (example := _example(node, size, value)) is None:
                break
            if formulas := lower(example).formulas:
                return found | set(_dtypes(formulas))
            lowered = True
    return found if lowered else found | _ANY_NUMBER


def _example(node: Node, size: int, value: int) -> Node | None:
    """The node with `size` for each open size, and `value` in each input that decides a shape."""
    inputs: list[Tensor | None] = []
    for position, tensor in enumerate(node.inputs):
        if tensor is not None and not tensor.constant:
            if tensor.shape is None:
                return None
            dims = tuple(dim if type(dim) is int else size for dim in tensor.shape)
            tensor = replace(tensor, shape=dims)
            if position in static_inputs(node):
                tensor = Tensor.of(tensor.name, np.full(dims, value, tensor.dtype))
        inputs.append(tensor)
    return replace(node, inputs=tuple(inputs))


def _dtypes(formulas: Iterable[Formula]) -> Iterator[str]:
    waiting: list[Expr] = [expr for each in formulas for expr in (each.value, *each.index)]
    seen = set()
    while waiting:
        if id(expr := waiting.pop()) in seen:
            continue
        seen.add(id(expr))
        yield expr.dtype.name
        match expr:
            case Load():
                waiting += expr.index
            case Call():
                waiting += expr.args
            case Reduce():
                waiting.append(expr.body)
            case Checked():
                yield "int32"  # the status word
                waiting += expr.index, expr.bound
