"""Loop nests, which run every operator that has no kernel of its own."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, assert_never

import numpy as np

from moorage.plugins.compiler import (
    Address,
    Apply,
    Argument,
    Counter,
    Fold,
    Given,
    Guard,
    Instruction,
    Nest,
    Number,
    Parameter,
    Read,
)
from moorage.plugins.sizes import maximum, minimum
from moorage_cl._dispatch import NARROW_INDICES, Dispatch, ceil_div, every, group_size, kernel_file
from moorage_cl._expressions import call, cast, element_type, literal, parameter, value_type
from moorage_cl._menus import Menu, by_group_size

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_LONG_FOLD = 64
"""From this many terms on, a fold may be worth a work-group."""
_BLOCK_TERMS = 4096
"""The least work for a CPU's work-item: starting one costs as much as hundreds of terms."""


class Walk(enum.IntEnum):
    """How the points are dealt out. `nest.cl` knows these numbers."""

    ITEMS = 0
    GROUPS = 1
    BLOCKS = 2


@dataclass(frozen=True, slots=True)
class NestJob:
    """A loop nest, with the numbers that it is launched with."""

    nest: Nest
    arguments: tuple[int, ...]

    def menu(self, limits: Limits) -> Menu:
        *outer, columns = self.arguments[: self.nest.rank]
        rows, terms = math.prod(outer), self._terms()
        points, numbers = rows * columns, {"rows": rows, "columns": columns}
        if self.nest.serial or limits.kind == "cpu":
            height, width = self._block(rows, columns, terms, limits)
            numbers |= {"block_rows": height, "block_columns": width}
            blocks = ceil_div(rows, height) * ceil_div(columns, width)
            return Menu.of(self._dispatch(Walk.BLOCKS, blocks, numbers, limits))
        together, size = self._worth_groups(points, terms, limits), group_size(limits, 128)
        items = self._dispatch(Walk.ITEMS, points, numbers, limits)
        groups = replace(self._dispatch(Walk.GROUPS, points, numbers, limits), when=together)
        return Menu.of(
            replace(items, group_size=size, share=(size, 1), when=together == 0),
            *by_group_size(groups, group_size(limits, 32), group_size(limits, 256), terms < 1024),
        )

    def _dispatch(
        self, walk: Walk, pieces: int, numbers: dict[str, int], limits: Limits
    ) -> Dispatch:
        return Dispatch(
            code=_code(self.nest, walk),
            operands={f"b{n}": element_type(dtype) for n, dtype in enumerate(self.nest.operands)},
            extent=(pieces, 1, 1),
            macros={"WALK": int(walk), "DOUBLES": limits.doubles},
            numbers={f"a{at}": value for at, value in enumerate(self.arguments)} | numbers,
            number_type="long",
        )

    def _terms(self) -> int:
        """Of the longest fold."""
        folds = (item for item in self.nest.body if isinstance(item, Fold))
        return maximum(1, *(math.prod(self.arguments[k] for k in fold.loops) for fold in folds))

    def _block(self, rows: int, columns: int, terms: int, limits: Limits) -> tuple[int, int]:
        rows, columns = maximum(rows, 1), maximum(columns, 1)
        if self.nest.serial:
            return rows, columns
        share = ceil_div(rows * columns, 16 * limits.compute_units)
        points = maximum(share, ceil_div(_BLOCK_TERMS, terms), 1)
        return maximum(points // columns, 1), minimum(points, columns)

    def _worth_groups(self, points: int, terms: int, limits: Limits) -> int:
        suits = _folds_along_rows(self.nest) or points < 128 * limits.compute_units
        return every(terms >= _LONG_FOLD, terms < NARROW_INDICES, suits)


def _folds_along_rows(nest: Nest) -> bool:
    """Whether neighbouring terms, and not neighbouring points, lie side by side in memory."""
    for fold in (item for item in nest.body if isinstance(item, Fold) and item.loops):
        strides = [item.address.strides for item in fold.body if isinstance(item, Read)]
        if strides and all((fold.loops[-1], None) in pairs for pairs in strides):
            return True
    return False


@functools.lru_cache(maxsize=512)
def _code(nest: Nest, walk: Walk) -> str:
    point = "\n".join(_Writer(nest, together=walk is Walk.GROUPS).point())
    return "\n".join([kernel_file("scalars"), point, kernel_file("nest")])


class _Writer:
    """Writes the function `point`, in which `i3` is the counter of loop 3 and `v3` is value 3."""

    def __init__(self, nest: Nest, *, together: bool) -> None:
        self._nest = nest
        self._together = together
        self._dtypes: dict[int, np.dtype[Any]] = {}

    def point(self) -> Iterator[str]:
        nest = self._nest
        yield "INLINE void point(const Task *t, local ulong *shared, uindex row, index column) {"
        yield from _counters(range(nest.rank - 1), "row")
        yield f"const index i{nest.rank - 1} = column;"
        yield from self._body(nest.body, together=self._together)
        if self._together:  # the store may land on what the others read
            yield "barrier(CLK_GLOBAL_MEM_FENCE);"
            yield "if (get_local_id(0) == 0)"
        if nest.operands[0] == np.float16:
            yield f"vstore_half(v{nest.result}, {_offset(nest.store)}, t->b0);"
        else:
            yield f"t->b0[{_offset(nest.store)}] = v{nest.result};"
        yield "}"

    def _body(self, body: Sequence[Instruction], *, together: bool) -> Iterator[str]:
        for item in body:
            self._dtypes[item.id] = item.dtype
            if isinstance(item, Fold):
                yield from self._fold(item, together=together)
                continue
            yield f"const {value_type(item.dtype)} v{item.id} = {self._value(item)};"
            if isinstance(item, Guard):
                yield f"if (!{_in_range(item)})"
                yield f"atomic_xchg(t->b{item.status}, (int)t->a{item.code});"

    def _value(
        self, item: Number | Parameter | Argument | Counter | Read | Apply | Guard | Given
    ) -> str:
        match item:
            case Number():
                return literal(item.value, item.dtype)
            case Parameter():
                return parameter(item)
            case Argument():
                return f"t->a{item.position}"
            case Counter():
                return f"i{item.loop}"
            case Read():
                return _read(item)
            case Apply(function="cast"):
                return cast(f"v{item.args[0]}", self._dtypes[item.args[0]], item.dtype)
            case Apply(function="bitcast"):
                return f"as_{value_type(item.dtype)}(v{item.args[0]})"
            case Apply():
                args = [f"v{arg}" for arg in item.args]
                return call(item.function, args, self._dtypes[item.args[-1]])
            case Guard():
                return f"{_in_range(item)} ? v{item.index} : 0"
            case Given():
                raise AssertionError("Only an epilogue is given values.")
        assert_never(item)

    def _fold(self, fold: Fold, *, together: bool) -> Iterator[str]:
        kind, total = value_type(fold.dtype), f"v{fold.id}"
        carried = fold.function == "add" and fold.dtype == np.float32
        yield f"{kind} {total} = {literal(_identity(fold), fold.dtype)};"
        if carried and not together and not any(isinstance(item, Fold) for item in fold.body):
            # Two copies of the loops, so that a small window pays nothing for the carries.
            yield f"if ({' * '.join(f't->a{loop}' for loop in fold.loops)} <= RUN) {{"
            yield from self._loops(fold, together=False, carried=False)
            yield "} else {"
            yield from self._loops(fold, together=False, carried=True)
            yield "}"
        else:
            yield from self._loops(fold, together=together, carried=carried)
        if together:
            combined = call(fold.function, [total, "other"], fold.dtype)
            yield f"OVER_GROUP({kind}, {total}, other, ({combined}))"

    def _loops(self, fold: Fold, *, together: bool, carried: bool) -> Iterator[str]:
        total, high, run = f"v{fold.id}", f"high{fold.id}", f"run{fold.id}"
        if carried:
            yield f"float {high} = 0; index {run} = 0;"
        if together:
            counter, start, step = "term", "get_local_id(0)", "GROUP"
            terms = " * ".join(f"(index)t->a{loop}" for loop in fold.loops)
        else:
            *outer, last = fold.loops
            counter, start, step, terms = f"i{last}", "0", "1", f"(index)t->a{last}"
            yield from (f"for (index i{k} = 0; i{k} < (index)t->a{k}; i{k}++)" for k in outer)
        if carried:
            yield f"EACH_RUN({start}, {terms}, {step}) {{"
            start, terms = "run_start", "run_stop"
        yield f"for (index {counter} = {start}; {counter} < {terms}; {counter} += {step}) {{"
        if together:
            yield "uindex rest = term;"
            yield from _counters(fold.loops, "rest")
        yield from self._body(fold.body, together=False)
        yield f"{total} = {call(fold.function, [total, f'v{fold.result}'], fold.dtype)};"
        yield "}"
        if carried:  # A short innermost loop runs many times for each carry.
            yield f"{run} += run_stop - run_start;"
            yield f"if ({run} >= RUN * {step}) {{ CARRY(float, {high}, {total}); {run} = 0; }}"
            yield "}"
            yield f"{total} += {high};"


def _counters(loops: Sequence[int], number: str) -> Iterator[str]:
    """Take the variable `number` apart, into the counters of these loops."""
    for loop in reversed(loops[1:]):
        yield f"const index i{loop} = {number} % (uindex)t->a{loop};"
        yield f"{number} /= (uindex)t->a{loop};"
    if loops:
        yield f"const index i{loops[0]} = {number};"


def _offset(address: Address) -> str:
    terms = [f"i{k}" if at is None else f"i{k} * (index)t->a{at}" for k, at in address.strides]
    if address.base is not None:
        terms.append(f"(index)t->a{address.base}")
    if address.computed is not None:
        terms.append(f"(index)v{address.computed}")
    return " + ".join(terms) or "0"


def _read(read: Read) -> str:
    if read.dtype == np.float16:
        return f"vload_half({_offset(read.address)}, t->b{read.operand})"
    element = f"t->b{read.operand}[{_offset(read.address)}]"
    return f"{element} != 0" if read.dtype.kind == "b" else element


def _in_range(guard: Guard) -> str:
    return f"(0 <= v{guard.index} && v{guard.index} < v{guard.bound})"


def _identity(fold: Fold) -> int | float:
    if fold.function in ("add", "mul"):
        return int(fold.function == "mul")
    lowest: int | float
    highest: int | float
    if fold.dtype.kind in "iu":
        lowest, highest = np.iinfo(fold.dtype).min, np.iinfo(fold.dtype).max
    else:
        lowest, highest = (0, 1) if fold.dtype.kind == "b" else (-math.inf, math.inf)
    return highest if fold.function == "min" else lowest
