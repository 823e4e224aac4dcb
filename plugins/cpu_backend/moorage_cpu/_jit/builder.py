"""Writes one function of LLVM's assembly language, with loops and branches as `with` blocks.

It writes text, so that describing a kernel never loads LLVM.
"""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

from moorage_cpu._jit.linker import ENTRY
from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    DType,
    Operand,
    Pointer,
    Value,
    type_name,
)

Held = TypeVar("Held", Value, Pointer)


class Variable(Generic[Held]):
    """A value that a loop or a branch may change. LLVM keeps it in a register if it can."""

    def __init__(self, initial: Held) -> None:
        self._like: Held = initial
        self._slot = initial.k.reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Held:
        name = self._like.k.define(
            f"load {self._like.type}, ptr {self._slot}, align 8", self._like.type
        )
        return replace(self._like, name=name)

    @value.setter
    def value(self, value: Held) -> None:
        value.k.do(f"store {value}, ptr {self._slot}, align 8")


class Builder:
    """The function of one kernel, as it is being written.

    The function is `void kernel(int64 *buffers, int64 *arguments, int64 item, int64 thread)`.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        """The width of the kernel's vectors. LLVM splits one that is wider than a register."""
        self.buffers = Pointer(self, "%buffers", INT64)
        self.arguments = Pointer(self, "%arguments", INT64)
        self.item = Value(self, "%item", INT64)
        self.thread = Value(self, "%thread", INT64)
        self._numbers = itertools.count()
        self._types = {"%buffers": "ptr", "%arguments": "ptr", "%item": "i64", "%thread": "i64"}
        self._globals: dict[str, str] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []

    def text(self) -> str:
        parameters = f"{self.buffers}, {self.arguments}, {self.item}, {self.thread}"
        return "\n".join((*self._globals.values(), self._function(f"void @{ENTRY}({parameters})")))

    def _function(self, signature: str) -> str:
        width = 32 * self.target.lanes
        traits = f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        head = f"define {signature} noinline nounwind {traits} {{"
        return "\n".join((head, *self._slots, *self._lines, "ret void", "}"))

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Write the block as a function of its own, so that its loops have all the registers.

        It may use earlier values, but what it defines is gone after it.
        """
        outer, known = (self._slots, self._lines), set(self._types)
        self._slots, self._lines = [], []
        yield
        used = dict.fromkeys(re.findall(r"%\w+", "\n".join(self._lines)))
        captured = ", ".join(f"{self._types[name]} {name}" for name in used if name in known)
        name = f"@part{next(self._numbers)}"
        self._globals[name] = self._function(f"internal fastcc void {name}({captured})")
        self._slots, self._lines = outer
        self.do(f"call fastcc void {name}({captured})")

    @contextmanager
    def halved(self) -> Iterator[None]:
        """Write the block with vectors of half the width."""
        self.lanes //= 2
        yield
        self.lanes *= 2

    # Instructions

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def define(self, instruction: str, kind: str) -> str:
        name = self._name(kind)
        self.do(f"{name} = {instruction}")
        return name

    def _name(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._types[name] = kind
        return name

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.define(instruction, type_name(dtype, lanes)), dtype, lanes)

    def call(self, function: str, like: Value, *arguments: Value | Pointer) -> Value:
        """Call an intrinsic or a C function whose result has the type of `like`."""
        return self.emit(self._call(function, like.type, arguments), like.dtype, like.lanes)

    def invoke(self, function: str, *arguments: Value | Pointer) -> None:
        self.do(self._call(function, "void", arguments))

    def _call(self, function: str, result: str, arguments: Sequence[Value | Pointer]) -> str:
        types = ", ".join(argument.type for argument in arguments)
        self._globals[function] = f"declare {result} @{function}({types})"
        return f"call {result} @{function}({', '.join(map(str, arguments))})"

    def force_ready(self, vectors: Sequence[Value]) -> None:
        """Have these ready before the next load. LLVM would else load early, and then spill."""
        register = "w" if self.target.machine == "aarch64" else "v"
        terms = ",".join([register] * len(vectors))
        operands = ", ".join(map(str, vectors))
        self.do(f'call void asm sideeffect "", "{terms},~{{memory}}"({operands})')

    def opaque(self, held: Held) -> Held:
        """The same scalar, in a register of its own: LLVM cannot derive it from its neighbours."""
        name = self.define(f'call {held.type} asm "", "=r,0"({held})', held.type)
        return replace(held, name=name)

    # Values

    def number(self, number: Operand, dtype: DType = INT64) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self, _literal(number, dtype), dtype)

    def vector(self, numbers: Sequence[float], dtype: DType) -> Value:
        items = ", ".join(str(self.number(number, dtype)) for number in numbers)
        return Value(self, f"<{items}>", dtype, len(numbers))

    def filled(self, number: float) -> Value:
        """A whole register of float32."""
        return self.number(number, FLOAT).splat(self.lanes)

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands with one type: that of the widest value among them."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else INT64
        lanes = max((value.lanes for value in values), default=1)
        return [self.number(operand, dtype).splat(lanes) for operand in operands]

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        a, b = self.alike(yes, no)
        lanes = max(a.lanes, condition.lanes)
        return self.emit(f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}", a.dtype, lanes)

    def either(self, condition: Value, yes: Pointer, no: Pointer) -> Pointer:
        return Pointer(self, self.define(f"select {condition}, {yes}, {no}", "ptr"), yes.dtype)

    def min(self, a: Value, b: Operand) -> Value:
        """One instruction, which gives `a` if either is NaN."""
        return self.select(a > b, b, a)

    def max(self, a: Value, b: Operand) -> Value:
        """One instruction, which gives `a` if either is NaN."""
        return self.select(a < b, b, a)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{values[0].suffix}", values[0], *values)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.intrinsic("fmuladd", a, b, c)

    def first(self, count: Value) -> Value:
        """The mask of the first `count` lanes. A count may be negative, or above the width."""
        few = self.max(self.min(count, self.lanes), 0).convert("trunc", INT32)
        return self.vector(range(self.lanes), INT32) < few

    # Memory

    def pointer(self, address: Value, dtype: DType = FLOAT) -> Pointer:
        return Pointer(self, self.define(f"inttoptr {address} to ptr", "ptr"), dtype)

    def buffer(self, position: int, dtype: DType = FLOAT) -> Pointer:
        return Pointer(self, self.define(f"load ptr, {self.buffers + position}", "ptr"), dtype)

    def parameter(self, position: int, dtype: DType) -> Value:
        """The value of a `Parameter`. Their words come before the buffers', the first last."""
        return (self.buffers + (-1 - position)).view(dtype).load()

    def reserve(self, kind: str, alignment: int = 8) -> str:
        name = self._name("ptr")
        self._slots.append(f"{name} = alloca {kind}, align {alignment}")
        return name

    def stack(self, count: int, dtype: DType = FLOAT) -> Pointer:
        return Pointer(self, self.reserve(f"[{count} x {type_name(dtype)}]", 64), dtype)

    def table(self, number: float, count: int) -> Pointer:
        """Read-only float32 that are all equal to `number`."""
        name = f"@table{len(self._globals)}"
        items = ", ".join([str(self.number(number, FLOAT))] * count)
        self._globals[name] = f"{name} = private constant [{count} x float] [{items}], align 64"
        return Pointer(self, name, FLOAT)

    # Control

    @contextmanager
    def when(self, condition: Value, *, rare: bool = False) -> Iterator[None]:
        """A `rare` block is kept out of the way, and is the last to be given registers."""
        then, after = self._label(), self._label()
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rare else ""
        self.do(f"br {condition}, label %{then}, label %{after}{odds}\n{then}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def cases(self, conditions: Sequence[Value]) -> Iterator[int]:
        """Yield each position, and then one more: only the first that holds runs, or that last."""
        after = self._label()
        for position, condition in enumerate(conditions):
            then, otherwise = self._label(), self._label()
            self.do(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
            yield position
            self.do(f"br label %{after}\n{otherwise}:")
        yield len(conditions)
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields a function that leaves it if a condition holds."""
        top, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            rest = self._label()
            self.do(f"br {condition}, label %{after}, label %{rest}\n{rest}:")

        self.do(f"br label %{top}\n{top}:")
        yield leave_if
        self.do(f"br label %{top}\n{after}:")

    @contextmanager
    def nonempty_loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A loop that is known to run at least once."""
        counter = Variable(self.number(start))
        with self.repeat() as leave_if:
            index = counter.value
            yield index
            counter.value = following = index.binary("add nsw", step)
            leave_if(following >= stop)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        with self.when(self.number(start) < stop), self.nonempty_loop(start, stop, step) as index:
            yield index

    def strips(self, start: Operand, stop: Value) -> Iterator[tuple[Value, Value | None]]:
        """A loop over vectors. Its body is written twice: plainly, then with the tail's mask."""
        whole = stop - (stop - start) % self.lanes
        with self.loop(start, whole, self.lanes) as index:
            yield index, None
        with self.when(whole < stop):
            yield whole, self.first(stop - whole)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


def _literal(number: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind != "f":
        half = 1 << (8 * dtype.itemsize - 1)
        return str((int(number) + half) % (2 * half) - half)
    # LLVM spells every float as the bits of the double that equals it.
    return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
