"""Turns a formula's indices into flat offsets, and its axes into as few loops as can be."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from moorage.graph.formula import Axis, Call, Checked, Const, Expr, Formula, Load, Reduce, Size
from moorage.plugins.compiler._strides import StridedView, is_unit, is_zero
from moorage.symbolic import is_symbolic, known, typical


@dataclass(slots=True)
class Offset:
    """`base`, plus each axis by its stride, plus each other expression by its own."""

    base: int = 0
    strides: dict[int, int] = field(default_factory=dict)
    others: list[tuple[Expr, int]] = field(default_factory=list)

    @classmethod
    def of(cls, place: StridedView, index: Sequence[Expr]) -> Offset:
        offset = cls(place.offset)
        for part, dim, stride in zip(index, place.shape, place.strides, strict=True):
            # Along an axis of size 1 an index can only be 0, but one from data is still checked.
            if not (is_unit(dim) or is_zero(stride)) or not isinstance(part, Axis):
                offset._add(part, stride)
        return offset

    def is_same(self, other: Offset) -> bool:
        """Whether both are affine, and sure to be equal at every point."""
        if self.others or other.others or self.strides.keys() != other.strides.keys():
            return False
        strides = (known(step == other.strides[axis]) for axis, step in self.strides.items())
        return known(self.base == other.base) and all(strides)

    def _add(self, expr: Expr, scale: int) -> None:
        match expr:
            case Axis(number, extent):
                if not is_unit(extent):
                    self.strides[number] = self.strides.get(number, 0) + scale
            case Const(value) | Size(value):
                self.base += _whole(value) * scale
            case Call("add" | "sub" as function, (left, right)):
                self._add(left, scale)
                self._add(right, scale if function == "add" else -scale)
            case Call(
                "mul", (term, Const(value) | Size(value)) | (Const(value) | Size(value), term)
            ):
                self._add(term, scale * _whole(value))
            case _:
                self.others.append((expr, scale))


def _whole(value: float) -> int:
    return cast("int", value) if is_symbolic(value) else int(value)


@dataclass(frozen=True, slots=True)
class MergedAxes:
    """Neighbouring axes as one. It moves as the innermost of them, `axis`, does."""

    axis: int
    extent: int


class AccessAnalysis:
    """The offset of each of a formula's accesses, and its loops.

    A load without an index reads its place, which has the output's shape, at the store's index.
    """

    def __init__(self, formula: Formula, places: Mapping[str, StridedView]) -> None:
        self._formula, self._places = formula, places
        self._seen: set[int] = set()
        self._named: set[int] = set()
        """The axes whose own counter is needed, so that they cannot be merged."""
        self._reductions: list[Reduce] = []
        self.loads: dict[int, tuple[Load, Offset]] = {}
        """By the `id` of the load, as expressions share their parts and are slow to hash."""
        self.store = self._offset(formula.tensor, formula.index)
        self._visit(formula.value)
        self._offsets = [self.store, *(offset for _, offset in self.loads.values())]
        self.outer = self._outer_loops()
        self.folds = {id(each): self._fold_loops(each) for each in self._reductions}

    def _offset(self, tensor: str, index: Sequence[Expr]) -> Offset:
        place = self._places[tensor]
        offset = Offset.of(place, index or (self._formula.index if place.shape else ()))
        for expr, _ in offset.others:
            self._visit(expr)
        return offset

    def _visit(self, expr: Expr) -> None:
        if id(expr) in self._seen:
            return
        self._seen.add(id(expr))
        match expr:
            case Call():
                for arg in expr.args:
                    self._visit(arg)
            case Load():
                self.loads[id(expr)] = expr, self._offset(expr.tensor, expr.index)
            case Axis():
                self._named.add(expr.number)
            case Checked():
                self._visit(expr.index)
                self._visit(expr.bound)
            case Reduce() if all(axis.extent for axis in expr.axes):
                self._reductions.append(expr)
                self._visit(expr.body)

    def _outer_loops(self) -> list[MergedAxes]:
        axes = list(self._formula.axes)
        if not self._formula.serial and not self.store.others:
            axes.sort(key=lambda axis: -abs(typical(self.store.strides.get(axis.number, 0))))
        return self._merged(axes) or [MergedAxes(-1, 1)]

    def _fold_loops(self, reduction: Reduce) -> list[MergedAxes]:
        def reach(axis: Axis) -> int:
            return sum(abs(typical(each.strides.get(axis.number, 0))) for each in self._offsets)

        return self._merged(sorted(reduction.axes, key=reach, reverse=True))

    def _merged(self, axes: Sequence[Axis]) -> list[MergedAxes]:
        loops: list[MergedAxes] = []
        for axis in axes:
            if not is_unit(axis.extent):
                outside = loops.pop().extent if loops and self._joins(loops[-1].axis, axis) else 1
                loops.append(MergedAxes(axis.number, outside * axis.extent))
        return loops

    def _joins(self, outer: int, inner: Axis) -> bool:
        return self._named.isdisjoint((outer, inner.number)) and all(
            known(each.strides.get(outer, 0) == each.strides.get(inner.number, 0) * inner.extent)
            for each in self._offsets
        )
