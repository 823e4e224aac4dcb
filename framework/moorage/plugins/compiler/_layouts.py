"""Chooses the place in which each tensor is made."""

from __future__ import annotations

from collections.abc import Iterable

from moorage.graph.values import Tensor
from moorage.plugins.compiler._chains import dtype_of
from moorage.plugins.compiler._places import (
    Order,
    Place,
    Shape,
    channels_last,
    dense_strides,
    row_major,
)
from moorage.plugins.compiler._units import Joined, Schedule
from moorage.plugins.compiler._workspace import Workspace


def following(shape: Shape, sources: Iterable[Place]) -> Order:
    """The layout of the largest source of the same rank. Of equals, one that is not row-major."""
    plain = row_major(len(shape))
    peers = [(place.footprint, place.order) for place in sources if len(place.shape) == len(shape)]
    return max(peers, default=(0, plain))[1]


class Layouts:
    def __init__(self, schedule: Schedule, workspace: Workspace) -> None:
        self._schedule, self._workspace = schedule, workspace
        self._joins: dict[str, tuple[Place, list[Place]]] = {}
        self._parts: dict[tuple[str, str], Place] = {}

    def for_nest(self, tensor: Tensor, sources: Iterable[Place]) -> Place:
        """A nest can write anywhere, so its readers choose, or else the layout flows through."""
        return self._anywhere(tensor, following(self._workspace.shape(tensor), sources))

    def for_task(self, tensor: Tensor, order: Order, *, wide: bool) -> Place:
        """Dense in this layout; or, if `wide`, some channels of a channels-last tensor."""
        if part := self._part(tensor, order):
            if dense := part.dense(order):
                return dense
            if wide and order == channels_last(len(order)) and _is_wide(part):
                return part
        place = self._workspace.own(tensor, order)
        if tensor.name in self._schedule.outputs and not place.dense():
            return self._workspace.spare(tensor.name, dtype_of(tensor), place.shape, order)
        return place

    def parts(self, join: Joined, order: Order) -> tuple[Place, list[Place]]:
        """A Concat's result and its parts. The first to ask has a say in the layout."""
        name = join.output.name
        if name not in self._joins:
            self._joins[name] = self._divided(join, self._anywhere(join.output, order))
        return self._joins[name]

    def _divided(self, join: Joined, whole: Place) -> tuple[Place, list[Place]]:
        parts, start = [], 0
        axis = join.axis % len(whole.shape)
        for tensor in join.reads:
            length = self._workspace.shape(tensor)[axis]
            parts.append(whole.sliced(axis, start, length))
            self._parts.setdefault((join.output.name, tensor.name), parts[-1])
            start += length
        return whole, parts

    def _anywhere(self, tensor: Tensor, order: Order) -> Place:
        if tensor.name in self._schedule.outputs:
            return self._workspace.own(tensor)
        order = self._schedule.wishes.get(tensor.name, order)
        return self._part(tensor, order) or self._workspace.own(tensor, order)

    def _part(self, tensor: Tensor, order: Order) -> Place | None:
        if (join := self._schedule.homes.get(tensor.name)) is None:
            return None
        self.parts(join, order)
        return self._parts[join.output.name, tensor.name]


def _is_wide(part: Place) -> bool:
    wider = (part.shape[0], part.strides[-1], *part.shape[2:])
    fits = part.strides[-1] >= part.shape[1]
    return fits and part.strides == dense_strides(wider, channels_last(len(wider)))
