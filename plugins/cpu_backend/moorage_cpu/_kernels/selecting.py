"""The kernels that keep some of their input, however much that is: NonZero, and suppression."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.plugins.compiler import Launch, NodeTask
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BOOL, BYTE, FLOAT, INT32, INT64, Pointer, Value
from moorage_cpu._kernels.heaps import Heap, bits_of, key, position_of, rank, true_lanes
from moorage_cpu._kernels.work import (
    Processor,
    Spread,
    Work,
    arguments,
    launch,
    round_up,
    share,
    unravel,
)

_MASK_LANES = 64
"""How many `Indices` looks at together."""


@dataclass(frozen=True, slots=True)
class Indices:
    """NonZero. Its arguments are the number of truths that there is room for, and the shape."""

    rank: int

    def emit(self, k: Builder) -> None:
        k.lanes = _MASK_LANES
        room, *shape = (k.arguments[at] for at in range(1 + self.rank))
        found, row_end = Variable(k.number(0)), Variable(k.number(0))
        row = [Variable(k.number(0)) for _ in shape[:-1]]
        for start, mask in k.strips(0, math.prod(shape[1:], start=shape[0])):
            with true_lanes(~(k.buffer(0, BYTE) + start).load(k.lanes, mask).equals(0)) as lane:
                offset = start + lane
                with k.when(offset >= row_end.value):  # so that it divides once for each row
                    *outer, column = unravel(offset, *shape[1:])
                    row_end.value = offset - column + shape[-1]
                    for own, index in zip(row, outer, strict=True):
                        own.value = index
                point = (*(own.value for own in row), offset - row_end.value + shape[-1])
                with k.when(found.value < room):
                    for axis, index in enumerate(point):
                        k.buffer(1, INT64)[room * axis + found.value] = index
                found.value += 1


def non_zero(task: NodeTask, processor: Processor) -> list[Launch]:
    mask, (indices,) = task.inputs[0], task.outputs
    assert mask is not None
    buffers, sizes = (mask.buffer, indices.buffer), (indices.shape[1], *mask.shape)
    return [launch(Indices(len(mask.shape)), Work(1, 1, 0), buffers, sizes)]


class _SuppressionSizes(NamedTuple):
    """The arguments of `Suppression`."""

    classes: int
    boxes: int
    room: int
    """For the boxes that each class keeps."""
    pitch: int
    """Between the rows that hold the kept boxes' sides and areas."""
    scratch: int
    """The bytes that each thread has."""


class _Box(NamedTuple):
    """The sides and the area of one box, or of a vector of them."""

    top: Value
    left: Value
    bottom: Value
    right: Value
    area: Value

    def overlap(self, other: _Box) -> Value:
        """Intersection over union. It is NaN for two boxes with no area."""
        k = self.top.k
        height = k.min(self.bottom, other.bottom) - k.max(self.top, other.top)
        width = k.min(self.right, other.right) - k.max(self.left, other.left)
        shared = k.max(height, 0.0) * k.max(width, 0.0)
        return shared / (self.area + other.area - shared)


@dataclass(frozen=True, slots=True)
class Suppression:
    """The kernel of NonMaxSuppression.

    For one image and class at a time: candidates leave a heap, the best first, and each is
    compared with a vector of kept boxes at a time.

    Buffers: scratch, the picks and their counts, and then the node's inputs.
    """

    centred: bool
    thresholded: bool

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, _SuppressionSizes)
        scratch = k.buffer(0, BYTE) + k.thread * a.scratch
        kept, heap = scratch.view(FLOAT), Heap((scratch + 20 * a.pitch).view(INT64))
        most, limit = k.min(k.buffer(5, INT64).load(), a.room), k.buffer(6).load()
        with share(k, a, a.classes) as (image, kind):
            group = image * a.classes + kind
            left, count = Variable(self._candidates(a, group, heap)), Variable(k.number(0))
            with k.repeat() as leave_if:
                leave_if(left.value.equals(0) | (count.value >= most))
                number = position_of(~heap.pop(left.value))
                left.value -= 1
                box = self._box(k.buffer(3) + (image * a.boxes + number) * 4)
                with k.when(~_is_covered(box, kept, a.pitch, count.value, limit)):
                    for row, value in enumerate(box):
                        kept[a.pitch * row + count.value] = value
                    k.buffer(1, INT32)[group * a.room + count.value] = number.convert(
                        "trunc", INT32
                    )
                    count.value += 1
            k.buffer(2, INT64)[group] = count.value

    def _candidates(self, a: Any, group: Value, heap: Heap) -> Value:
        """Put those that score enough in the heap, and say how many they are."""
        k = group.k
        scores, count = k.buffer(4) + group * a.boxes, Variable(k.number(0))
        least = k.buffer(7).load() if self.thresholded else None
        for start, mask in k.strips(0, a.boxes):
            values = (scores + start).load(k.lanes, mask)
            passed = values.equals(values) if least is None else values > least
            with true_lanes(passed if mask is None else passed & mask) as lane:
                heap[count.value] = ~key(rank(scores[start + lane]), start + lane)
                count.value += 1
        heap.arrange(count.value)
        return count.value

    def _box(self, numbers: Pointer) -> _Box:
        k, (a, b, c, d) = numbers.k, (numbers[at] for at in range(4))
        if self.centred:
            return _Box(a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5, c * d)
        top, left, bottom, right = k.min(a, c), k.min(b, d), k.max(a, c), k.max(b, d)
        return _Box(top, left, bottom, right, (bottom - top) * (right - left))


def _is_covered(box: _Box, kept: Pointer, pitch: Value, count: Value, limit: Value) -> Value:
    k = kept.k
    covered, start = Variable(k.number(False, BOOL)), Variable(k.number(0))
    with k.repeat() as leave_if:
        leave_if(covered.value | (start.value >= count))
        mask = k.first(count - start.value)
        others = _Box(
            *((kept + (pitch * row + start.value)).load(k.lanes, mask) for row in range(5))
        )
        covered.value = ~bits_of((others.overlap(box) > limit) & mask).equals(0)
        start.value += k.lanes
    return covered.value


def suppression(task: NodeTask, processor: Processor) -> list[Launch]:
    inputs, (picks, counts) = [view for view in task.inputs if view], task.outputs
    (images, classes, room), boxes = picks.shape, inputs[1].shape[2]
    work, spread = processor.spread(images * classes, images * classes * (2 * boxes + 40 * room))
    pitch = round_up(room, 16)
    sizes = _SuppressionSizes(classes, boxes, room, pitch, 20 * pitch + 8 * round_up(boxes, 8))
    kernel = Suppression(bool(task.attributes["center_point_box"]), len(inputs) == 5)
    buffers = ("heaps", picks.buffer, counts.buffer, *(view.buffer for view in inputs))
    scratch = {"heaps": work.width * sizes.scratch}
    return [launch(kernel, work, buffers, spread, sizes, temporaries=scratch)]
