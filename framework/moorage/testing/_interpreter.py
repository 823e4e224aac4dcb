"""Nests and epilogues, run on NumPy: slowly, as the oracle for a code generator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from moorage.errors import InputError
from moorage.graph.formula import Const, Reduce
from moorage.graph.interpreter import FUNCTIONS, identity
from moorage.graph.values import Array
from moorage.plugins import compiler as c


def run_nest(
    nest: c.Nest, arguments: Sequence[int], buffers: Sequence[Array], parameters: Sequence[int] = ()
) -> None:
    """Do what one launch of a nest does.

    `buffers` has a flat array for each of `nest.operands`, and the first is written.
    `parameters` are the bits that `generalise` gave, for a nest that came from it.
    """
    wanted = [f"{dtype}[n]" for dtype in nest.operands]
    given = [f"{each.dtype}{'[n]' if each.ndim == 1 else list(each.shape)}" for each in buffers]
    if given != wanted or len(arguments) != nest.arguments:
        raise InputError(
            f"The nest takes {nest.arguments} arguments and the flat arrays {wanted}, "
            f"not {len(arguments)} and {given}."
        )
    extents = tuple(arguments[: nest.rank])
    if not all(extents):
        return
    grids: Any = np.ndindex(*extents) if nest.serial else [np.indices(extents, sparse=True)]
    with np.errstate(all="ignore"):
        for grid in grids:
            counters = dict(enumerate(map(np.asarray, grid)))
            frame = _Frame(arguments, buffers, parameters, counters)
            frame.run(nest.body)
            where, value = np.broadcast_arrays(
                frame.offsets(nest.store, 0), frame.values[nest.result]
            )
            buffers[0][where] = value


def run_epilogue(
    epilogue: c.Epilogue, result: Array, extras: Sequence[Array], parameters: Sequence[int] = ()
) -> Array:
    """What a kernel stores, given its own `result`. Each extra must broadcast against that."""
    if len(extras) != len(epilogue.extras):
        raise InputError(f"The epilogue has {len(epilogue.extras)} extras, not {len(extras)}.")
    frame = _Frame((), [result, *extras], parameters, {})
    with np.errstate(all="ignore"):
        frame.run(epilogue.body)
    return np.broadcast_to(frame.values[epilogue.result], np.shape(result))


@dataclass(frozen=True)
class _Frame:
    """The values of one body, for all points of the outer loops at once."""

    arguments: Sequence[int]
    buffers: Sequence[Array]
    parameters: Sequence[int]
    counters: Mapping[int, Any]
    values: dict[int, Array] = field(default_factory=dict)

    def run(self, body: Sequence[c.Instruction]) -> None:
        for each in body:
            self.values[each.id] = np.asarray(self._value(each)).astype(each.dtype)

    def offsets(self, address: c.Address, operand: int) -> Array:
        offset: Any = np.int64(0 if address.base is None else self.arguments[address.base])
        for loop, stride in address.strides:
            step = 1 if stride is None else self.arguments[stride]
            offset = offset + self.counters[loop] * step
        if address.computed is not None:
            offset = offset + self.values[address.computed]
        if offset.min() < 0 or offset.max() >= self.buffers[operand].size:
            raise InputError(
                f"The nest reaches elements {offset.min()} to {offset.max()} of buffer {operand}, "
                f"which has {self.buffers[operand].size}."
            )
        return np.asarray(offset)

    def _value(self, each: c.Instruction) -> Any:
        match each:
            case c.Number():
                return np.array(each.value, each.dtype)
            case c.Parameter():
                bits = np.array(self.parameters[each.position], f"i{each.dtype.itemsize}")
                return bits.view(each.dtype)
            case c.Argument():
                return self.arguments[each.position]
            case c.Counter():
                return self.counters[each.loop]
            case c.Given():
                return self.buffers[0 if each.operand is None else each.operand + 1]
            case c.Read():
                return self.buffers[each.operand][self.offsets(each.address, each.operand)]
            case c.Apply():
                return FUNCTIONS[each.function](*(self.values[arg] for arg in each.args))
            case c.Guard():
                return self._guard(each)
            case c.Fold():
                return self._fold(each)

    def _guard(self, guard: c.Guard) -> Array:
        index = self.values[guard.index]
        inside = (index >= 0) & (index < self.values[guard.bound])
        if not inside.all():
            self.buffers[guard.status][0] = self.arguments[guard.code]
        return np.where(inside, index, 0)

    def _fold(self, fold: c.Fold) -> Any:
        result: Any = identity(Reduce(fold.function, (), Const(0, fold.dtype), fold.dtype))
        if fold.function == "add" and fold.dtype.kind == "f":
            result = result.astype(np.float64)  # a running float32 sum would drift
        for point in np.ndindex(*(self.arguments[loop] for loop in fold.loops)):
            counters = {**self.counters, **dict(zip(fold.loops, point, strict=True))}
            inner = replace(self, counters=counters, values=dict(self.values))
            inner.run(fold.body)
            result = FUNCTIONS[fold.function](result, inner.values[fold.result])
        return result
