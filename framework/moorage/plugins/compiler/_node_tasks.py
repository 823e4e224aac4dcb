"""Nodes that a kernel does whole: those that sort, select or sample, and so suit no nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from moorage.graph.values import Node, Tensor
from moorage.plugins._program import Step
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._claims import Launch
from moorage.plugins.compiler._data_flow import data_inputs
from moorage.plugins.compiler._layouts import Layouts
from moorage.plugins.compiler._strides import StridedView, channels_last, row_major
from moorage.plugins.compiler._tasks import View
from moorage.symbolic import typical

_TAPS = 16
"""How many pixels RoiAlign usually reads for each bin."""
_MANY_REGIONS = 32
"""For each image: together they usually cover it several times."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeTask:
    """One sized node, whose results are not all empty.

    Its tensors are dense and row-major, but for RoiAlign's: that gives channels-last, and may be
    given either. A launch that checks indices also names the buffer "status", and stores `fault`
    there as an int32 if one is out of range.
    """

    op: str
    attributes: Mapping[str, Any]
    inputs: tuple[View | None, ...]
    """None for one that is left out, or that only decides shapes."""
    outputs: tuple[View, ...]
    fault: int


NodeKernels: TypeAlias = Callable[[NodeTask], Sequence[Launch] | None]


def launch_node(
    node: Node, builder: ProgramBuilder, layouts: Layouts, kernels: NodeKernels
) -> bool:
    """Add the steps of a backend's own kernels, unless it declines the node."""
    if not all(node.outputs):
        return False
    order = channels_last if node.op == "RoiAlign" else row_major
    results = {
        f"output{at}": layouts.for_task(tensor, order(len(builder.shape(tensor))), wide=False)
        for at, tensor in enumerate(node.writes)
    }
    read = {tensor.name for tensor in data_inputs(node)}
    sources = {
        f"input{at}": _source(node, at, tensor, builder)
        for at, tensor in enumerate(node.inputs)
        if tensor and tensor.name in read
    }
    status, fault = builder.guard()
    places = {**sources, **results, "status": status}
    views = {role: View(role, p.shape, p.strides, p.dtype) for role, p in places.items()}
    task = NodeTask(
        op=node.op,
        attributes=node.attributes,
        inputs=tuple(views.get(f"input{at}") for at in range(len(node.inputs))),
        outputs=tuple(views[role] for role in results),
        fault=fault,
    )
    if (launches := kernels(task)) is None:
        return False
    for launch in launches:
        _add(launch, places, builder)
    builder.places.update(
        zip((tensor.name for tensor in node.writes), results.values(), strict=True)
    )
    return True


def _source(node: Node, position: int, tensor: Tensor, builder: ProgramBuilder) -> StridedView:
    """RoiAlign is quickest on channels-last, but few regions do not pay for turning an image."""
    place = builder.place(tensor)
    if place.dtype != tensor.dtype:  # see `Claim.rounds_output`
        place = builder.arranged(place, place.order, tensor.dtype)
    if (node.op, position) != ("RoiAlign", 0):
        return builder.arranged(place, None, tensor.dtype)
    pooled = builder.shape(next(node.writes))
    many = _TAPS * typical(math.prod(pooled)) >= 2 * typical(place.size)
    if not node.attributes.get("sampling_ratio"):  # it then reads every pixel of each region
        many |= typical(pooled[0]) >= _MANY_REGIONS * typical(place.shape[0])
    return builder.arranged(
        place, channels_last(4) if many or not place.dense() else None, tensor.dtype
    )


def _add(launch: Launch, roles: Mapping[str, StridedView], builder: ProgramBuilder) -> None:
    scratch = {
        role: builder.temporary(role, np.dtype(np.uint8), (size,))
        for role, size in launch.temporaries.items()
    }
    used = {role: scratch.get(role) or roles[role] for role in launch.buffers}

    def buffers(*prefixes: str) -> tuple[str, ...]:
        return tuple(place.buffer for role, place in used.items() if role.startswith(prefixes))

    places = [used[role] for role in launch.buffers]
    offsets = tuple(place.offset * place.dtype.itemsize for place in places)
    builder.add(
        Step(
            label=launch.label,
            reads=buffers("input", "status"),
            writes=buffers("output", "status"),
            scratch=tuple(place.buffer for place in scratch.values()),
            dtype=launch.dtype,
            data=replace(launch, buffers=tuple(place.buffer for place in places), offsets=offsets),
        )
    )
