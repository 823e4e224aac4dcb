"""Chooses the place in which each tensor is made."""

from __future__ import annotations

from collections.abc import Iterable

from moorage.graph.operators.terms import FLOAT16, FLOAT32
from moorage.graph.values import Tensor
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._chains import dtype_of
from moorage.plugins.compiler._strides import (
    Order,
    Shape,
    StridedView,
    channels_last,
    dense_strides,
    row_major,
)
from moorage.plugins.compiler._units import FusedSubgraph, Joined
from moorage.symbolic import known, same, typical


def order_of_largest(shape: Shape, sources: Iterable[StridedView]) -> Order:
    """The layout of the largest source of the same rank. Of equals, one that is not row-major."""
    plain = row_major(len(shape))
    peers = [
        (typical(each.footprint), each.order) for each in sources if len(each.shape) == len(shape)
    ]
    return max(peers, default=(0, plain))[1]


class Layouts:
    """The layouts of one program's tensors, each chosen when its writer first asks."""

    def __init__(self, schedule: FusedSubgraph, builder: ProgramBuilder) -> None:
        self._schedule, self._builder = schedule, builder
        self._joins: dict[str, tuple[StridedView, list[StridedView]]] = {}
        self._parts: dict[tuple[str, str], StridedView] = {}

    def for_nest(self, tensor: Tensor, sources: Iterable[StridedView]) -> StridedView:
        """A nest can write anywhere, so its readers choose, or else the layout flows through."""
        return self._anywhere(tensor, order_of_largest(self._builder.shape(tensor), sources))

    def for_task(
        self, tensor: Tensor, order: Order, *, wide: bool, rounds: bool = False
    ) -> StridedView:
        """Dense in this layout; or, if `wide`, some channels of a channels-last tensor.

        If it `rounds`, a float32 tensor that is no output, and no part of another, is float16.
        """
        if part := self._part(tensor, order):
            if dense := part.dense(order):
                return dense
            if wide and order == channels_last(len(order)) and _is_wide(part):
                return part
        if rounds and tensor.dtype == FLOAT32 and tensor.name not in self._schedule.outputs:
            return self._builder.temporary(tensor.name, FLOAT16, self._builder.shape(tensor), order)
        place = self._builder.own(tensor, order)
        if tensor.name in self._schedule.outputs and not place.dense():
            return self._builder.temporary(tensor.name, dtype_of(tensor), place.shape, order)
        return place

    def parts(self, join: Joined, order: Order) -> tuple[StridedView, list[StridedView]]:
        """A Concat's result and its parts. The first to ask has a say in the layout."""
        name = join.output.name
        if name not in self._joins:
            self._joins[name] = self._divided(join, self._anywhere(join.output, order))
        return self._joins[name]

    def _divided(self, join: Joined, whole: StridedView) -> tuple[StridedView, list[StridedView]]:
        parts, start = [], 0
        axis = join.axis % len(whole.shape)
        for tensor in join.reads:
            length = self._builder.shape(tensor)[axis]
            parts.append(whole.sliced(axis, start, length))
            self._parts.setdefault((join.output.name, tensor.name), parts[-1])
            start += length
        return whole, parts

    def _anywhere(self, tensor: Tensor, order: Order) -> StridedView:
        if tensor.name in self._schedule.outputs:
            return self._builder.own(tensor)
        order = self._schedule.preferred_orders.get(tensor.name, order)
        return self._part(tensor, order) or self._builder.own(tensor, order)

    def _part(self, tensor: Tensor, order: Order) -> StridedView | None:
        if (join := self._schedule.concats.get(tensor.name)) is None:
            return None
        self.parts(join, order)
        return self._parts[join.output.name, tensor.name]


def _is_wide(part: StridedView) -> bool:
    wider = (part.shape[0], part.strides[-1], *part.shape[2:])
    fits = known(part.strides[-1] >= part.shape[1])
    return fits and same(part.strides, dense_strides(wider, channels_last(len(wider))))
