"""Loop nests: formulas made flat, for a code generator to translate line by line.

A nest is a *structure*. It holds no tensor's name and no number that comes from a shape; those
are its *arguments*, 64-bit integers that a launch supplies. So code is cached by `Nest.digest`.

Each instruction defines the value `id`, once, from values defined before it. Nothing is computed
twice, and what does not depend on a fold's loops stands before that fold.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from moorage.graph.formula import Function


@dataclass(frozen=True, slots=True)
class Address:
    """An offset in elements: `base`, plus each loop's counter by its stride, plus `computed`."""

    strides: tuple[tuple[int, int | None], ...] = ()
    """Pairs of a loop and the argument that holds its stride; None is a stride of 1.

    A loop that is not here is broadcast over, unless `computed` varies with it.
    """
    base: int | None = None
    """The argument that holds a fixed offset."""
    computed: int | None = None
    """An int64 value: the part that is not affine, such as a gathered or clamped index."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Value:
    """The base of instructions, each of which defines one numbered value."""

    id: int
    dtype: np.dtype[Any]
    varies: tuple[int, ...] = ()
    """The loops on which the value depends."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Number(_Value):
    """A literal, which may be infinite or NaN."""

    value: int | float | bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Parameter(_Value):
    """A number that the launch supplies. Only `generalise` puts one in a nest or an epilogue."""

    position: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Argument(_Value):
    """`arguments[position]`, an int64."""

    position: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Counter(_Value):
    """The counter of a loop, an int64."""

    loop: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Read(_Value):
    """One element of the launch's buffer number `operand`. A bool is a byte, 0 or 1."""

    operand: int
    address: Address


@dataclass(frozen=True, slots=True, kw_only=True)
class Apply(_Value):
    """A function of earlier values, with the meaning that `Function` gives it."""

    function: Function
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Fold(_Value):
    """The value `result`, combined over `loops` in any order; over nothing, the identity.

    `loops` are outermost first, and may be empty of points. `result` may be defined before the
    fold. What `body` defines is not used after it.
    """

    function: Literal["add", "mul", "min", "max"]
    loops: tuple[int, ...]
    body: tuple[Instruction, ...]
    result: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Guard(_Value):
    """The value `index` if it lies in [0, value `bound`), and else 0.

    In that case `arguments[code]` is also stored, as an int32, at the start of buffer number
    `status`. Any of several such stores may win.
    """

    index: int
    bound: int
    status: int
    code: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Given(_Value):
    """Only in an epilogue: the kernel's own result if `operand` is None, else that extra's."""

    operand: int | None


Instruction: TypeAlias = (
    Number | Parameter | Argument | Counter | Read | Apply | Fold | Guard | Given
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Digested:
    """Compared and hashed by a digest of its fields, which is the same in every process."""

    digest: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        digest = hashlib.blake2b(repr(self).encode(), digest_size=16).hexdigest()
        object.__setattr__(self, "digest", digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Digested) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True, eq=False, kw_only=True)
class Nest(Digested):
    """At each point of loops 0 to `rank - 1`: run `body`, and store `result` in buffer 0.

    Every loop `k`, a fold's too, counts from 0 up to `arguments[k]`. There is at least one outer
    loop, and the last is the one along which the store moves least. None of them is empty, unless
    its extent is a `SymInt`: that may turn out as 0, and the launch must then do nothing.

    Buffer 0 may lie exactly on another buffer. Then each point reads there only the element that
    it stores, so buffers must not be declared free of aliases, and no point may run twice.
    """

    rank: int
    arguments: int
    """How many a launch has."""
    operands: tuple[np.dtype[Any], ...]
    """The dtype of each of the launch's buffers."""
    body: tuple[Instruction, ...]
    result: int
    store: Address
    serial: bool = False
    """Points may meet in one element, so they must run one after another, in row-major order."""
