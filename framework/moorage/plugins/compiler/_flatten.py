"""From expressions to instructions: a formula becomes a nest and its arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moorage.graph.formula import (
    INDEX,
    Axis,
    Call,
    Checked,
    Const,
    Expr,
    Formula,
    Function,
    Load,
    Reduce,
    Size,
)
from moorage.graph.interpreter import identity
from moorage.plugins.compiler._nest import (
    Address,
    Apply,
    Argument,
    Counter,
    Fold,
    Guard,
    Instruction,
    Nest,
    Number,
    Read,
)
from moorage.plugins.compiler._offsets import AccessAnalysis, MergedAxes, Offset
from moorage.plugins.compiler._strides import StridedView, is_unit, is_zero

STATUS = np.dtype(np.int32)


class Assembler(ABC):
    """Numbers the values of an expression, and puts each in the outermost body that can hold it."""

    def __init__(self) -> None:
        self.body: list[Instruction] = []
        self._open: list[tuple[frozenset[int], list[Instruction]]] = []
        self._values: list[Instruction] = []
        self._known: dict[Hashable, Instruction] = {}

    @abstractmethod
    def leaf(self, expr: Expr) -> Instruction:
        """The value of anything but a call or a literal."""

    def value(self, expr: Expr) -> Instruction:
        if id(expr) not in self._known:
            if isinstance(expr, Call):
                found = self.apply(expr.function, [self.value(a) for a in expr.args], expr.dtype)
            elif isinstance(expr, Const):
                found = self.number(expr.value, expr.dtype)
            else:
                found = self.leaf(expr)
            self._known[id(expr)] = found
        return self._known[id(expr)]

    def number(self, value: float, dtype: np.dtype[Any]) -> Instruction:
        # The text tells 0.0 from -0.0, and finds a NaN again.
        return self.shared((repr(value), dtype), Number, dtype, (), value=value)

    def apply(
        self, function: Function, args: Sequence[Instruction], dtype: np.dtype[Any]
    ) -> Instruction:
        ids = tuple(arg.id for arg in args)
        key = (function, ids, dtype)
        return self.shared(key, Apply, dtype, _varying(args), function=function, args=ids)

    def shared(
        self,
        key: Hashable,
        kind: type[Instruction],
        dtype: np.dtype[Any],
        varies: tuple[int, ...],
        **fields: Any,
    ) -> Instruction:
        if key not in self._known:
            self._known[key] = self.define(kind, dtype, varies, **fields)
        return self._known[key]

    def define(
        self, kind: type[Instruction], dtype: np.dtype[Any], varies: tuple[int, ...], **fields: Any
    ) -> Instruction:
        instruction = kind(id=len(self._values), dtype=dtype, varies=varies, **fields)
        self._values.append(instruction)
        bodies = (body for loops, body in reversed(self._open) if not loops.isdisjoint(varies))
        next(bodies, self.body).append(instruction)
        return instruction

    def fold(self, expr: Reduce, loops: tuple[int, ...]) -> Instruction:
        self._open.append((frozenset(loops), []))
        result = self.value(expr.body)
        closed, body = self._open.pop()
        self._known = {key: v for key, v in self._known.items() if closed.isdisjoint(v.varies)}
        varies = tuple(loop for loop in _varying([*body, result]) if loop not in closed)
        parts = {"function": expr.function, "loops": loops, "body": tuple(body)}
        return self.define(Fold, expr.dtype, varies, result=result.id, **parts)


def _varying(values: Sequence[Instruction], loops: Sequence[int] = ()) -> tuple[int, ...]:
    return tuple(sorted(set(loops).union(*(value.varies for value in values))))


@dataclass(frozen=True, slots=True)
class Flat:
    """A formula's nest, with the numbers and the tensors to launch it with."""

    nest: Nest
    arguments: tuple[int, ...]
    tensors: tuple[str, ...]
    """Whose place each operand is. A nest with guards has one more operand, the status word."""
    aligned: tuple[str, ...]
    """The tensors that are read only at the very offset that is stored to."""


def flatten(formula: Formula, places: Mapping[str, StridedView], fault: Callable[[], int]) -> Flat:
    """`fault` gives the code that a guard reports."""
    return _Flattener(formula, places, fault).flat()


class _Flattener(Assembler):
    """Turns one formula into a nest, for tensors in given places."""

    def __init__(
        self, formula: Formula, places: Mapping[str, StridedView], fault: Callable[[], int]
    ) -> None:
        super().__init__()
        self._formula, self._places, self._fault = formula, places, fault
        self._accesses = AccessAnalysis(formula, places)
        read = (load.tensor for load, _ in self._accesses.loads.values())
        self._tensors = tuple(dict.fromkeys((formula.tensor, *read)))
        self._guarded = False
        self._arguments: list[int] = []
        self._loops: dict[int, int] = {}
        """The number of the open loop that each axis leads."""
        self._enter(self._accesses.outer, self._reserve(self._accesses.outer))
        self._folds = {key: self._reserve(loops) for key, loops in self._accesses.folds.items()}

    def flat(self) -> Flat:
        result = self.value(self._formula.value)
        store, _ = self._address(self._accesses.store)
        dtypes = tuple(self._places[tensor].dtype for tensor in self._tensors)
        nest = Nest(
            rank=len(self._accesses.outer),
            arguments=len(self._arguments),
            operands=dtypes + (STATUS,) * self._guarded,
            body=tuple(self.body),
            result=result.id,
            store=store,
            serial=self._formula.serial,
        )
        return Flat(nest, tuple(self._arguments), self._tensors, self._aligned())

    def leaf(self, expr: Expr) -> Instruction:
        match expr:
            case Load():
                address, varies = self._address(self._accesses.loads[id(expr)][1])
                operand = self._tensors.index(expr.tensor)
                stored = self._places[expr.tensor].dtype  # see `Claim.rounds_output`
                read = self.define(Read, stored, varies, operand=operand, address=address)
                return read if stored == expr.dtype else self.apply("cast", [read], expr.dtype)
            case Size():
                return self._given(expr.value)
            case Axis() if not is_unit(expr.extent):
                loop = self._loops[expr.number]
                return self.shared(("counter", loop), Counter, INDEX, (loop,), loop=loop)
            case Checked():
                return self._guard(expr)
            case Reduce():
                return self._reduction(expr)
        return self.number(0, INDEX)

    def _guard(self, expr: Checked) -> Instruction:
        index, bound = self.value(expr.index), self.value(expr.bound)
        self._guarded = True
        report = {"status": len(self._tensors), "code": self._argument(self._fault())}
        varies = _varying([index, bound])
        return self.define(Guard, INDEX, varies, index=index.id, bound=bound.id, **report)

    def _reduction(self, expr: Reduce) -> Instruction:
        if id(expr) not in self._folds:
            return self.number(identity(expr).item(), expr.dtype)
        if not (numbers := self._folds[id(expr)]):
            return self.value(expr.body)
        self._enter(self._accesses.folds[id(expr)], numbers)
        return self.fold(expr, numbers)

    def _address(self, offset: Offset) -> tuple[Address, tuple[int, ...]]:
        moving = (
            (self._loops.get(axis), n) for axis, n in offset.strides.items() if not is_zero(n)
        )
        steps = sorted((loop, step) for loop, step in moving if loop is not None)
        strides = tuple((loop, None if is_unit(n) else self._argument(n)) for loop, n in steps)
        base = None if is_zero(offset.base) else self._argument(offset.base)
        computed: Instruction | None = None
        for expr, step in offset.others:
            term = self.value(expr)
            if not is_unit(step):
                term = self.apply("mul", (term, self._given(step)), INDEX)
            computed = self.apply("add", (computed, term), INDEX) if computed else term
        varies = _varying([computed] if computed else [], [loop for loop, _ in steps])
        return Address(strides, base, computed.id if computed else None), varies

    def _aligned(self) -> tuple[str, ...]:
        store = self._accesses.store
        if self._formula.serial or store.others:
            return ()
        loads = self._accesses.loads.values()
        read_elsewhere = {load.tensor for load, offset in loads if not offset.is_same(store)}
        return tuple(tensor for tensor in self._tensors[1:] if tensor not in read_elsewhere)

    def _reserve(self, loops: Sequence[MergedAxes]) -> tuple[int, ...]:
        return tuple(self._argument(loop.extent) for loop in loops)

    def _enter(self, loops: Sequence[MergedAxes], numbers: Sequence[int]) -> None:
        self._loops.update(zip((loop.axis for loop in loops), numbers, strict=True))

    def _given(self, value: int) -> Instruction:
        return self.define(Argument, INDEX, (), position=self._argument(value))

    def _argument(self, value: int) -> int:
        self._arguments.append(value)
        return len(self._arguments) - 1
