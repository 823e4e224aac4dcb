"""Plugins' operators that stay as nodes: those given as formulas, and those given in NumPy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from moorage.errors import PluginError, UnsupportedError
from moorage.graph.definitions import Definition, Operator, as_list
from moorage.graph.formula import INDEX, Axis, Function
from moorage.graph.operators import terms
from moorage.graph.operators.builder import Builder, Combiner, Element, Operand
from moorage.graph.operators.definition import DTYPES, BuiltIn
from moorage.graph.operators.elementwise import elementwise
from moorage.graph.operators.terms import Index, Term, Value
from moorage.graph.values import Array, Dim, Node, Tensor
from moorage.symbolic import SymInt, known


def _of_floats(function: Function) -> Callable[..., Term]:
    def apply(*values: Value) -> Term:
        result = terms.call(function, *values)
        if result.dtype.kind != "f":
            raise TypeError(f"{function} takes floats, not {result.dtype}; convert with .to()")
        return result

    return apply


class Formulas:
    """The functions that a formula is written with, besides Python's arithmetic and comparisons."""

    exp, log, sqrt, pow, tanh, erf, sin, cos, tan, asin, acos, atan, floor, ceil, round = (
        staticmethod(_of_floats(name))
        for name in (
            *("exp", "log", "sqrt", "pow", "tanh", "erf", "sin", "cos", "tan"),
            *("asin", "acos", "atan", "floor", "ceil", "round"),
        )
    )
    where = staticmethod(terms.where)
    minimum = staticmethod(terms.minimum)
    maximum = staticmethod(terms.maximum)

    def __init__(self, builder: Builder, definition: Definition) -> None:
        self._builder, self._definition = builder, definition

    def size(self, size: int, dtype: DTypeLike = INDEX) -> Term:
        """A number that comes from a shape. Other shapes then reuse the kernel."""
        return terms.size(size, np.dtype(dtype))

    def checked(self, position: Term, size: int) -> Term:
        """An index from data. A negative one counts from the end; one outside fails the run."""
        return terms.checked(position, size)

    def reduce(self, function: Combiner, shape: Sequence[int], element: Element) -> Term:
        """`element` of every index into `shape`, combined by "add", "mul", "min" or "max"."""
        if function not in ("add", "mul", "min", "max"):
            raise ValueError(f"a reduction is add, mul, min or max, not {function!r}")
        return self._builder.reduce(function, tuple(shape), lambda at: terms.term(element(at)))

    def temporary(self, dtype: DTypeLike, shape: Sequence[int], element: Element) -> Operand:
        """A tensor that is computed once, in planned memory, for later formulas to index."""
        label = str(len(self._builder.temporaries))
        made = self._builder.temporary(label, np.dtype(dtype), tuple(shape), self._blamed(element))
        return _Clamped(made.name, made.dtype, made.shape)

    def _blamed(self, element: Element) -> Element:
        def compute(index: Index) -> Value:
            with self._definition.blamed(self._builder.node):
                return _value(element(index))

        return compute


class _Clamped(Operand):
    """An operand whose every index is brought into range, so that no formula reads past it."""

    __slots__ = ()

    def __getitem__(self, index: Sequence[Term | int] | Term | int) -> Term:
        parts = index if isinstance(index, Sequence) else (index,)
        if len(parts) != self.rank:
            raise IndexError(f"{self.name!r} has {self.rank} dimensions, not {len(parts)}")
        return super().__getitem__(list(map(_inside, parts, self.shape)))


def _inside(part: Term | int, extent: int) -> Term:
    position = part if isinstance(part, Term) else terms.size(part)
    if isinstance(position.expr, Axis) and known(position.expr.extent <= extent):
        return position
    return terms.nearest(position.to(INDEX), extent)


def _value(result: object) -> Value:
    if not isinstance(result, Term | int | float):
        raise TypeError(f"a formula must give an element or a number, not {result!r:.40}")
    return result


class _OpenSize(str):
    """A size that is open at the load. Arithmetic on it gives another, which has no name."""

    def _unknown(self, *other: object) -> Any:
        return _OpenSize()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _unknown


def defined(node: Node, definition: Definition) -> tuple[Definition, list[Tensor | None]]:
    """At the load: the definition as it holds for this node, and the node's typed outputs."""
    given = _operator(definition)
    signature = " ".join(f"T{position}?" for position in range(len(node.inputs)))
    if given.elementwise:
        formulas = elementwise(node.op, signature, partial(_element, definition))
        return replace(definition, formulas=formulas), _checked(node, [_like_first(node)])
    opened = {t.name: replace(t, shape=t.shape and tuple(map(_open, t.shape))) for t in node.reads}
    try:
        types = _types(node.with_tensors(opened), definition)
    except PluginError:
        if unranked := [tensor.name for tensor in node.reads if tensor.shape is None]:
            raise UnsupportedError(f"the rank of {unranked[0]!r} is not known") from None
        raise
    sized = all(shape is not None and None not in shape for _, shape in types)
    definition = replace(definition, sized=sized)
    if given.formulas:
        if strange := [dtype for dtype, _ in types if dtype not in DTYPES.values()]:
            raise UnsupportedError(f"formulas cannot give {strange[0]}")
        formulas = BuiltIn(node.op, signature, partial(_define, definition), outputs=None)
        definition = replace(definition, formulas=formulas)
    closed = [(dtype, shape and tuple(map(_closed, shape))) for dtype, shape in types]
    return definition, _checked(node, closed)


def inferred(node: Node, definition: Definition) -> tuple[Tensor | None, ...]:
    """The outputs of a node whose inputs are sized."""
    return tuple(_checked(node, _types(node, definition)))


def computed(node: Node, definition: Definition, arrays: Sequence[Array | None]) -> list[Any]:
    """What the plugin's NumPy function makes of an array for each input."""
    views = [None if array is None else np.asarray(array).view() for array in arrays]
    for view in views:
        if view is not None:
            view.flags.writeable = False
    with definition.blamed(node):
        function = cast("Callable[..., Any]", _operator(definition).numpy)
        results = as_list(function(*views, **node.attributes))
        if len(results) < len(node.outputs):
            raise ValueError(f"it gave {len(results)} outputs, not {len(node.outputs)}")
        return [t and _fitted(t, result) for t, result in zip(node.outputs, results, strict=False)]


def _fitted(tensor: Tensor, result: Any) -> Array:
    array = np.asarray(result).astype(tensor.dtype, casting="same_kind", copy=False)
    stated = array.shape if tensor.shape is None else tensor.shape
    pairs = zip(stated, array.shape, strict=False)
    if len(stated) != array.ndim or any(type(a) is int and a != b for a, b in pairs):
        raise ValueError(f"it gave the shape {array.shape}, where `infer` said {tensor.shape}")
    return array


_Type = tuple[Any, tuple[Any, ...] | None]


def _operator(definition: Definition) -> Operator:
    return cast("Operator", definition.operator)


def _open(dim: Dim) -> Dim:
    return dim if isinstance(dim, int) else _OpenSize(dim or "")


def _closed(dim: Dim) -> Dim:
    return (str(dim) or None) if isinstance(dim, str) else dim


def _like_first(node: Node) -> _Type:
    first = next(node.reads, None)
    if first is None:
        raise UnsupportedError("it has no input to take its type from")
    return first.dtype, first.shape


def _types(node: Node, definition: Definition) -> list[_Type]:
    infer = _operator(definition).infer
    if infer is None:
        return [_like_first(node)]
    with definition.blamed(node):
        return [
            (np.dtype(dtype), None if shape is None else tuple(map(_size, shape)))
            for dtype, shape in infer(*node.inputs, **node.attributes)
        ]


def _size(dim: Any) -> Any:
    if dim is None or isinstance(dim, _OpenSize | SymInt):
        return dim
    if (size := operator.index(dim)) < 0:
        raise ValueError(f"`infer` gave the size {size}")
    return size


def _checked(node: Node, types: Sequence[_Type]) -> list[Tensor | None]:
    if len(types) < len(node.outputs):
        raise UnsupportedError(f"it has {len(types)} outputs, not {len(node.outputs)}")
    return [t and Tensor(t.name, *kind) for t, kind in zip(node.outputs, types, strict=False)]


def _element(definition: Definition, op: Builder, *elements: Term | None) -> Term:
    function = cast("Callable[..., Any]", _operator(definition).elementwise)
    with definition.blamed(op.node):
        result = function(Formulas(op, definition), *elements, **op.node.attributes)
        return terms.term(_value(result), next(filter(None, elements)).dtype)


def _define(definition: Definition, op: Builder) -> None:
    node, formulas = op.node, Formulas(op, definition)
    operands = [op.optional(position) for position in range(len(node.inputs))]
    shaped = {
        tensor.name: replace(tensor, shape=operand.shape)
        for tensor, operand in zip(node.inputs, operands, strict=True)
        if tensor and operand
    }
    types = _types(node.with_tensors(shaped), definition)
    function = cast("Callable[..., Any]", _operator(definition).formulas)
    clamped = [x and _Clamped(x.name, x.dtype, x.shape) for x in operands]
    with definition.blamed(node):
        elements = as_list(function(formulas, *clamped, **node.attributes))
        for position, ((dtype, shape), element) in enumerate(zip(types, elements, strict=True)):
            if shape is None or any(size is None for size in shape):
                raise ValueError("`infer` must give every size of an operator with formulas")
            op.output(dtype, shape, formulas._blamed(element), position)
