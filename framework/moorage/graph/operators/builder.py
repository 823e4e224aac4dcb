"""What an operator's definition talks to.

A definition checks its node and declares tensors, each with a function from an index to a value.
Those functions run only when formulas are wanted, so the same definition infers shapes quickly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import numpy as np

from moorage.errors import ModelError
from moorage.graph.formula import Axis, Formula, Load, Reduce
from moorage.graph.operators.terms import DType, Index, Term, Value, const, size, term, wide
from moorage.graph.values import Array, Node, Tensor
from moorage.symbolic import SymFloat, known, same

MAX_FORMULA_RANK = 16
_MAX_RESULT_ELEMENTS = 2**46

Shape: TypeAlias = tuple[int, ...]
Element: TypeAlias = Callable[[Index], Value]
Reader: TypeAlias = Callable[[Index], Term]
Assignment: TypeAlias = Callable[[Index], tuple[Sequence[Term | int], Value]]
Combiner: TypeAlias = Literal["add", "mul", "min", "max"]
T = TypeVar("T")


class Operand:
    """A sized tensor that formulas read and write. float16 elements are read as float32."""

    __slots__ = ("dtype", "name", "rank", "shape")

    def __init__(self, name: str, dtype: DType, shape: Shape) -> None:
        self.name, self.dtype, self.shape, self.rank = name, dtype, shape, len(shape)

    def __getitem__(self, index: Sequence[Term | int] | Term | int) -> Term:
        if 0 in self.shape:  # No index is in range, and no result can depend on the value.
            return const(0, wide(self.dtype))
        parts = index if isinstance(index, Sequence) else (index,)
        exprs = tuple(term(part).expr for part, _ in zip(parts, self.shape, strict=True))
        return Term(Load(self.name, exprs, self.dtype)).to(wide(self.dtype))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def broadcast(self, index: Index, shape: Shape) -> Term:
        """The element that NumPy's broadcasting to `shape` puts at `index`."""
        return self[narrowed(index, shape, self.shape)]

    def item(self) -> Term:
        """The only element."""
        return self[(0,) * self.rank]


def narrowed(index: Index, shape: Shape, source: Shape) -> Index:
    """Where in a tensor of shape `source` the element is that broadcasting puts at `index`."""
    skipped = len(shape) - len(source)
    aligned = zip(index[skipped:], shape[skipped:], source, strict=True)
    return tuple(const(0) if _stretched(own, full) else part for part, full, own in aligned)


def _stretched(own: int, full: int) -> bool:
    return not known(full == 1) and (known(own == 1) or own != full)


def replaced(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


class Builder:
    """One node with sized inputs, and the tensors that its definition has declared so far."""

    def __init__(self, node: Node, arrays: Sequence[Array | None] | None = None) -> None:
        self.node = node
        self.outputs: list[Tensor | None] = [None] * len(node.outputs)
        self.temporaries: list[Operand] = []
        self.shortcut: Callable[..., Any] | None = None
        """NumPy's way from the input arrays to the output, where it has a quick one."""
        self._arrays = arrays
        self._stages: list[Callable[[], None]] = []
        self._formulas: list[Formula] = []
        self._axes = 0

    # The node.

    def refuse(self, problem: str) -> NoReturn:
        shapes = ", ".join(str(list(operand.shape)) for operand in self.inputs())
        raise ModelError(f"{self.node} is not valid: {problem}. Its inputs have shapes {shapes}.")

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.refuse(problem)

    def optional(self, position: int) -> Operand | None:
        tensor: Any = self.node.input(position)
        if tensor is None:
            return None
        source = tensor if self._arrays is None else self._arrays[position]
        return Operand(tensor.name, source.dtype, source.shape)  # type: ignore[union-attr]

    def input(self, position: int, rank: int | None = None) -> Operand:
        operand = self.optional(position)
        if operand is None:
            raise ModelError(f"{self.node} is not valid: input {position} is missing.")
        if rank is not None and operand.rank != rank:
            self.refuse(f"input {position} must have {rank} dimensions")
        return operand

    def inputs(self) -> list[Operand]:
        return list(filter(None, map(self.optional, range(len(self.node.inputs)))))

    def shaped(self, position: int, shape: Shape) -> Operand:
        operand = self.input(position)
        if operand.shape != shape:
            self.refuse(f"input {position} must have shape {list(shape)}")
        return operand

    def scalar(self, position: int) -> Operand | None:
        operand = self.optional(position)
        if operand and operand.count != 1:
            self.refuse(f"input {position} must have one element")
        return operand

    def static(
        self, position: int, attribute: str = "", *, pin: bool = True
    ) -> tuple[Any, ...] | None:
        """The numbers in a static input, or in the attribute that older opsets have instead.

        Unless it may `pin` them, floats that were computed from open sizes come as `SymFloat`s.
        """
        tensor = self.node.input(position)
        if tensor is None:
            return self.ints(attribute) if attribute in self.node.attributes else None
        array = tensor.value() if self._arrays is None else self._arrays[position]
        numbers = np.asarray(array).ravel().tolist()
        return tuple(float(n) if pin and type(n) is SymFloat else n for n in numbers)

    def static_scalar(self, position: int, *, pin: bool = True) -> Any:
        numbers = self.static(position, pin=pin) or ()
        self.require(len(numbers) == 1, f"input {position} must have one element")
        return numbers[0]

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.node.attributes.get(name, default)
        if not isinstance(value, int):
            self.refuse(f"attribute {name!r} must be an integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.node.attributes.get(name, default)
        if not isinstance(value, int | float):
            self.refuse(f"attribute {name!r} must be a number")
        return value

    def text(self, name: str, default: str | None = None) -> str:
        value = self.node.attributes.get(name, default)
        if not isinstance(value, str):
            self.refuse(f"attribute {name!r} must be a string")
        return value

    def sequence(self, name: str, kind: type[T]) -> tuple[T, ...]:
        values = self.node.attributes.get(name, ())
        if not isinstance(values, tuple | list) or not all(isinstance(v, kind) for v in values):
            self.refuse(f"attribute {name!r} must be a list of {kind.__name__}")
        return tuple(values)

    def ints(self, name: str, default: Sequence[int] = ()) -> Shape:
        return self.sequence(name, int) or tuple(default)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            self.refuse(f"axis {axis} is out of range for {rank} dimensions")
        return int(axis) % rank

    def axes(self, axes: Sequence[int], rank: int) -> Shape:
        resolved = tuple(self.axis(axis, rank) for axis in axes)
        self.require(len(set(resolved)) == len(resolved), "an axis is named twice")
        return resolved

    def broadcast(self, *shapes: Shape) -> Shape:
        result = shapes[0]
        for shape in shapes[1:]:
            if not same(shape, result):
                longer, shorter = (result, shape) if len(result) >= len(shape) else (shape, result)
                merged = list(longer)
                for axis, dim in enumerate(shorter, len(longer) - len(shorter)):
                    merged[axis] = self._meet(merged[axis], dim)
                result = tuple(merged)
        return result

    def _meet(self, first: int, second: int) -> int:
        """Open sizes that are equal need not be 1, so that is asked last."""
        if known(first == 1) or known(second == 1):
            return second if known(first == 1) else first
        if first == second:
            return second if type(second) is int else first
        self.require(first == 1 or second == 1, "its inputs cannot be broadcast together")
        return second if first == 1 else first

    def require_broadcast(self, operand: Operand | None, shape: Shape) -> None:
        if operand and self.broadcast(shape, operand.shape) != shape:
            self.refuse(f"{list(operand.shape)} cannot be broadcast to {list(shape)}")

    # Its results.

    def wants(self, position: int) -> bool:
        return position < len(self.node.outputs) and self.node.outputs[position] is not None

    def output(
        self, dtype: DType, shape: Shape, element: Element | None = None, position: int = 0
    ) -> Operand:
        """Declare an output. If the node leaves it out, nothing is written and none may read it."""
        self._check(shape)
        tensor = self.node.outputs[position] if position < len(self.outputs) else None
        if tensor is None:
            return Operand("", dtype, shape)
        self.outputs[position] = Tensor(tensor.name, dtype, shape)
        return self._filled(Operand(tensor.name, dtype, shape), element)

    def temporary(
        self, label: str, dtype: DType, shape: Shape, element: Element | None = None
    ) -> Operand:
        self._check(shape)
        name = f"{next(self.node.writes).name}#{label}"
        while any(tensor.name == name for tensor in (*self.node.reads, *self.node.writes)):
            name += "#"
        self.temporaries.append(Operand(name, dtype, shape))
        return self._filled(self.temporaries[-1], element)

    def write(
        self, target: Operand, extents: Shape, assign: Assignment, *, serial: bool = False
    ) -> None:
        """At each point of `extents`, `assign` gives an index into `target` and its value."""
        self._stages.append(lambda: self._emit(target, extents, assign, serial))

    def copy(self, source: Operand, target: Operand, axis: int, start: int) -> None:
        """Write all of `source` from `start` on. An open size of it may be 0, as a cache's is."""

        def emit() -> None:
            if target.name and not known(source.count == 0):
                axes = tuple(itertools.starmap(Axis, enumerate(source.shape)))
                place = replaced(axes, axis, (Term(axes[axis]) + size(start)).expr)
                value = Load(source.name, axes, source.dtype)
                self._formulas.append(Formula(target.name, axes, place, value))

        self._stages.append(emit)

    def later(self, declare: Callable[[], None]) -> None:
        """Put off writes and temporaries whose number grows with the shapes."""
        self._stages.append(declare)

    def reduce(self, function: Combiner, extents: Shape, body: Reader) -> Term:
        axes = self._new_axes(extents)
        value = body(tuple(map(Term, axes)))
        return Term(Reduce(function, axes, value.expr, value.dtype)) if axes else value

    def sum(self, extents: Shape, body: Reader) -> Term:
        return self.reduce("add", extents, body)

    def release(self) -> None:
        """Let go of the arrays, which a builder's cycles would hold until a collection."""
        self._arrays = None

    def formulas(self) -> tuple[Formula, ...]:
        stages, self._stages = self._stages, []
        for stage in stages:
            stage()
            if self._stages:
                self.formulas()
        return tuple(self._formulas) if stages else ()

    def _check(self, shape: Shape) -> None:
        if shape and (
            any(dim < 0 for dim in shape) or math.prod(filter(None, shape)) > _MAX_RESULT_ELEMENTS
        ):
            self.refuse(f"a result of shape {list(shape)} is negative or past 2**46 elements")
        if len(shape) > MAX_FORMULA_RANK:
            self.refuse(f"a result would have more than {MAX_FORMULA_RANK} dimensions")

    def _filled(self, target: Operand, element: Element | None) -> Operand:
        if element is not None:
            self.write(target, target.shape, lambda index: (index, element(index)))
        return target

    def _new_axes(self, extents: Shape) -> tuple[Axis, ...]:
        first, self._axes = self._axes, self._axes + len(extents)
        return tuple(Axis(number, extent) for number, extent in enumerate(extents, first))

    def _emit(self, target: Operand, extents: Shape, assign: Assignment, serial: bool) -> None:
        if not target.name or 0 in extents or 0 in target.shape:
            return
        self._axes = 0
        axes = self._new_axes(extents)
        index, value = assign(tuple(map(Term, axes)))
        stored = term(value, target.dtype).to(target.dtype).expr
        place = tuple(term(part).expr for part in index)
        self._formulas.append(Formula(target.name, axes, place, stored, serial))
