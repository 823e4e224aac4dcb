"""Numbers and pointers in generated code. Using an operator on one writes an instruction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from moorage_cpu._jit.builder import Builder

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Value | float"

BOOL = np.dtype(np.bool_)
BYTE = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT = np.dtype(np.float32)


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A scalar or a vector. Beside a vector, a scalar or a Python number is in every lane."""

    k: Builder
    name: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the type is spelt in the name of an intrinsic."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the kernel runs. Use Builder.when.")

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None) -> Value:
        a, b = self.k.alike(self, other)
        result = a.dtype if dtype is None else dtype
        return self.k.emit(f"{instruction} {a}, {b.name}", result, a.lanes)

    def _arithmetic(self, instruction: str, other: Operand) -> Value:
        return self.binary(f"f{instruction}" if self.dtype.kind == "f" else instruction, other)

    def _order(self, relation: str, other: Operand) -> Value:
        family = {"f": "fcmp o", "i": "icmp s"}.get(self.dtype.kind, "icmp u")
        return self.binary(family + relation, other, BOOL)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.k.number(other, self.dtype) - self

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.k.number(other, self.dtype) / self

    def __floordiv__(self, other: Operand) -> Value:
        """For counts: neither side is negative."""
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        """For counts: neither side is negative."""
        return self.binary("urem", other)

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.k.emit(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._order("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self._order("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self._order("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._order("ge", other)

    def equals(self, other: Operand) -> Value:
        return self.binary("fcmp oeq" if self.dtype.kind == "f" else "icmp eq", other, BOOL)

    def within(self, bound: Operand) -> Value:
        """Whether an integer lies in [0, bound), for a bound that is not negative."""
        return self.binary("icmp ult", bound, BOOL)

    def convert(self, instruction: str, dtype: DType) -> Value:
        text = f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        return self.k.emit(text, dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.k, f"splat ({self})", self.dtype, lanes)
        empty = Value(self.k, "poison", self.dtype, lanes)
        first = empty.with_lane(0, self)
        text = f"shufflevector {first}, {empty}, <{lanes} x i32> zeroinitializer"
        return self.k.emit(text, self.dtype, lanes)

    def lane(self, position: int) -> Value:
        return self.k.emit(f"extractelement {self}, i32 {position}", self.dtype)

    def with_lane(self, position: int, value: Value) -> Value:
        return self.k.emit(f"insertelement {self}, {value}, i32 {position}", self.dtype, self.lanes)

    def shuffle(self, other: Value, picks: list[int]) -> Value:
        """The lanes at `picks` of this vector followed by `other`."""
        mask = self.k.vector(picks, INT32)
        return self.k.emit(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))


@dataclass(frozen=True, slots=True, eq=False)
class Pointer:
    """The address of an element. Lanes that a `mask` leaves out never touch memory, and read 0."""

    k: Builder
    name: str
    dtype: DType
    lanes: int = 1
    """More than 1 for an address in each lane: then a load gathers, and a store scatters."""

    @property
    def type(self) -> str:
        return "ptr" if self.lanes == 1 else f"<{self.lanes} x ptr>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, offset: Value | int) -> Pointer:
        step = offset if isinstance(offset, Value) else self.k.number(offset)
        like = replace(self, lanes=max(self.lanes, step.lanes))
        text = f"getelementptr i{8 * self.dtype.itemsize}, {self}, {step}"
        return replace(like, name=self.k.define(text, like.type))

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        zero = self.k.number(0, self.dtype).splat(max(lanes, self.lanes))
        if mask is None and self.lanes == 1:
            text = f"load {zero.type}, {self}, align {self.dtype.itemsize}"
            return self.k.emit(text, self.dtype, lanes)
        name = self._masked("load", "gather", zero)
        return self.k.call(name, zero, self, *self._terms(mask), zero)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None and self.lanes == 1:
            self.k.do(f"store {value}, {self}, align {self.dtype.itemsize}")
        else:
            self.k.invoke(self._masked("store", "scatter", value), value, self, *self._terms(mask))

    def prefetch(self, level: int = 1) -> None:
        """Ask for the line to be in this level of the cache. The address need not be valid."""
        terms = (self.k.number(term, INT32) for term in (0, 4 - level, 1))
        self.k.invoke("llvm.prefetch.p0", self, *terms)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.name, dtype, self.lanes)

    def _masked(self, together: str, apart: str, value: Value) -> str:
        if self.lanes == 1:
            return f"llvm.masked.{together}.{value.suffix}.p0"
        return f"llvm.masked.{apart}.{value.suffix}.v{self.lanes}p0"

    def _terms(self, mask: Value | None) -> tuple[Value, Value]:
        alignment = self.k.number(self.dtype.itemsize, INT32)
        return alignment, self.k.number(True, BOOL).splat(self.lanes) if mask is None else mask
