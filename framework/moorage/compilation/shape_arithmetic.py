"""Evaluates the nodes that compute shapes, on tensors whose elements may be symbolic.

Such a tensor's value is an array of objects. A node's own formulas say what to compute.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moorage.compilation.shape_values import measures
from moorage.errors import InputError, ModelError
from moorage.graph import meaning
from moorage.graph.formula import Axis, Call, Checked, Const, Expr, Formula, Load, Reduce, Size
from moorage.graph.interpreter import identity, scalar_call
from moorage.graph.limits import HOST_BYTES
from moorage.graph.values import Array, Data, Node, Tensor
from moorage.symbolic import SymInt, floating, is_symbolic, maximum, minimum, pinned

_MAX_ELEMENTS = 256
"""A larger result is computed on plain numbers, and so holds for one shape."""


@dataclass(frozen=True, eq=False)
class _Elements(Data):
    """A value that may hold symbolic sizes. As a dataclass, it lets `evaluated` fill them in."""

    items: tuple[Any, ...]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    origin: Node | None = None

    @property
    def symbolic(self) -> bool:
        return any(map(is_symbolic, self.items))

    def read(self) -> Array:
        return np.fromiter(self.items, object if self.symbolic else self.dtype).reshape(self.shape)


def valued(name: str, dtype: np.dtype[Any], shape: Sequence[int], items: Sequence[Any]) -> Tensor:
    """A constant with these elements."""
    data = _Elements(tuple(items), dtype, tuple(shape))
    return Tensor(name, dtype, data.shape, data) if data.symbolic else Tensor.of(name, data.read())


def evaluate(node: Node) -> tuple[Tensor | None, ...]:
    """The outputs of a node whose inputs are sized and, unless it only measures them, constant."""
    if measures(node):
        return (_measure(node),)
    outputs = meaning.infer(node)
    written = list(filter(None, outputs))
    if any(tensor.nbytes > HOST_BYTES for tensor in written):
        raise ModelError(f"{node} decides a shape with more than {HOST_BYTES} bytes.")
    if any(tensor.data and tensor.data.symbolic for tensor in node.reads):
        counts = [math.prod(tensor.dims) for tensor in written]
        if not any(map(is_symbolic, counts)) and sum(counts) <= _MAX_ELEMENTS:
            return _by_formulas(node, outputs)
        node = node.with_tensors({tensor.name: _plain(tensor) for tensor in node.reads})
    arrays = meaning.evaluate(node, [tensor.value() if tensor else None for tensor in node.inputs])
    pairs = zip(node.outputs, arrays, strict=False)
    return tuple(tensor and Tensor.of(tensor.name, np.asarray(array)) for tensor, array in pairs)


def _measure(node: Node) -> Tensor:
    (source,), name, dtype = node.reads, next(node.writes).name, np.dtype(np.int64)
    if node.op == "Size":
        return valued(name, dtype, (), [math.prod(source.dims)])
    dims = source.dims[node.attributes.get("start", 0) : node.attributes.get("end")]
    return valued(name, dtype, (len(dims),), dims)


def _plain(tensor: Tensor) -> Tensor:
    if not (tensor.data and tensor.data.symbolic):
        return tensor
    elements = list(map(pinned, tensor.value().flat))
    return valued(tensor.name, np.dtype(tensor.dtype), tensor.dims, elements)


def _by_formulas(node: Node, outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    lowered = meaning.lower(node)
    arrays = {tensor.name: tensor.value().astype(object) for tensor in node.reads}
    for tensor in (*filter(None, outputs), *lowered.temporaries):
        arrays[tensor.name] = np.empty(tensor.dims, object)
    try:
        for formula in lowered.formulas:
            _Interpreter(arrays).run(formula)
    except IndexError as error:
        raise InputError(f"{node}: {error}") from None
    return tuple(
        t and valued(t.name, np.dtype(t.dtype), arrays[t.name].shape, list(arrays[t.name].flat))
        for t in outputs
    )


class _Interpreter:
    """Runs a formula one element at a time."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self._point: dict[int, int] = {}

    def run(self, formula: Formula) -> None:
        def store() -> None:
            self._arrays[formula.tensor][self._index(formula.index)] = self._value(formula.value)

        self._over(formula.axes, store)

    def _over(self, axes: Sequence[Axis], compute: Callable[[], Any]) -> list[Any]:
        results = []
        for point in itertools.product(*(range(axis.extent) for axis in axes)):
            self._point.update(zip((axis.number for axis in axes), point, strict=True))
            results.append(compute())
        return results

    def _index(self, parts: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(int(self._value(part)) for part in parts)

    def _value(self, expr: Expr) -> Any:
        match expr:
            case Const() | Size():
                return expr.value
            case Axis():
                return self._point[expr.number]
            case Load():
                return self._arrays[expr.tensor][self._index(expr.index)]
            case Call():
                return _call(expr, [self._value(arg) for arg in expr.args])
            case Reduce():
                return self._reduce(expr)
            case Checked():
                index, bound = self._value(expr.index), self._value(expr.bound)
                if not 0 <= index < bound:
                    raise IndexError(f"An index is out of range for an axis of size {bound}.")
                return index

    def _reduce(self, expr: Reduce) -> Any:
        terms = self._over(expr.axes, lambda: self._value(expr.body))
        combine = Call(expr.function, (expr.body, expr.body), expr.dtype)
        if not terms:
            return identity(expr).item()
        return functools.reduce(lambda left, right: _call(combine, [left, right]), terms)


def _call(call: Call, args: Sequence[Any]) -> Any:
    """A function stays symbolic if it can. Otherwise its arguments are pinned."""
    if call.function == "where":
        return args[1] if args[0] else args[2]
    if any(map(is_symbolic, args)):
        on_floats = call.args[0].dtype.kind == "f"
        result = _on_floats(call, *args) if on_floats else _on_integers(call, *args)
        if result is not None and _fits(result, call.dtype):
            return bool(result) if call.dtype.kind == "b" else result
    return scalar_call(call, [pinned(arg) for arg in args])


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _quotient(left: int, right: int) -> int:
    """Rounded towards zero."""
    if not right:
        return 0
    return left // right if (left >= 0) == (right > 0) else -(-left // right)


_INTEGER_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "div": _quotient, "rem": lambda a, b: b and a - b * _quotient(a, b),
    "min": minimum, "max": maximum, "abs": abs, "cast": lambda a: a,
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le,
}  # fmt: skip


def _on_integers(call: Call, *args: Any) -> Any:
    if call.dtype.kind == "f":
        # Setting 0 apart lets a later division know that its divisor is not.
        return _rounded(floating("fadd", args[0], 0.0), call.dtype) if args[0] else 0.0
    function = _INTEGER_FUNCTIONS.get(call.function)
    return function(*args) if function else None


def _on_floats(call: Call, left: Any, right: Any = None) -> Any:
    def negated(value: Any) -> Any:
        return floating("fmul", value, -1.0)

    if not all(is_symbolic(arg) or math.isfinite(arg or 0) for arg in (left, right)):
        return None
    match call.function:
        case "cast" if call.dtype.kind in "iu":
            whole = floating("floor", left)
            return whole if whole >= 0 else -floating("floor", negated(left))
        case "cast" if call.dtype.kind == "f":
            result = left
        case "add" | "mul" | "div":
            result = floating(f"f{call.function}", left, right)
        case "sub":
            result = floating("fadd", left, negated(right))
        case "sqrt":
            result = floating("sqrt", left)
        case "floor":
            result = _whole(floating("floor", left))
        case "ceil":
            result = _whole(-floating("floor", negated(left)))
        case _:
            return None
    return _rounded(result, call.dtype)


def _whole(value: SymInt | int) -> Any:
    return floating("fadd", value, 0.0)


def _rounded(value: Any, dtype: np.dtype[Any]) -> Any:
    if value is None or dtype.itemsize < 4:
        return None
    return floating("float32", value) if dtype.itemsize == 4 else value
