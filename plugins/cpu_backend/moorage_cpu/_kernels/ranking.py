"""TopK. A *line* is the elements along the axis, of which the best are wanted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.plugins.compiler import Launch, NodeTask
from moorage.plugins.sizes import known
from moorage_cpu._jit import gathers
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import FLOAT, INT32, INT64, Pointer, Value
from moorage_cpu._kernels.heaps import Heap, key, position_of, rank, true_lanes
from moorage_cpu._kernels.work import Processor, Spread, arguments, ceil_div, launch, only_if, share

_MAX_INSERTED = 32
"""The most that `Insertion` keeps of a line."""
_SHORT = 128
"""Lines up to this long are quicker gathered side by side than scanned one at a time."""


class _Lines(NamedTuple):
    """The arguments of both kernels.

    The input is [outer, length, inner], and each output [outer, wanted, inner].
    """

    outer: int
    length: int
    inner: int
    wanted: int
    flip: int
    """All ones if the smallest are best."""


def _ranks(a: Any, values: Value) -> Value:
    flip: Value = a.flip
    return rank(values) ^ flip.convert("trunc", INT32)


@dataclass(frozen=True, slots=True)
class Selection:
    """A kernel of TopK.

    One line at a time. The best so far are a heap, which lies where their positions will.
    """

    adjacent: bool
    """Whether a line's elements are."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, _Lines)
        stride = 1 if self.adjacent else a.inner
        with share(k, a, a.inner) as (outer, inner):
            line = k.buffer(0) + (outer * a.length * a.inner + inner)
            corner = outer * a.wanted * a.inner + inner
            heap = Heap(k.buffer(2, INT64) + corner, stride)
            with k.loop(0, a.wanted) as at:
                heap[at] = key(_ranks(a, line[at * stride]), at)
            heap.arrange(a.wanted)
            for start, mask in k.strips(a.wanted, a.length):
                ranks = _ranks(a, gathers.strided(line + start * stride, stride, mask))
                better = ranks > (heap[0] >> 32).convert("trunc", INT32)
                with true_lanes(better if mask is None else better & mask) as lane:
                    candidate = key(_ranks(a, line[(start + lane) * stride]), start + lane)
                    with k.when(candidate > heap[0]):
                        heap.sink(candidate, a.wanted)
            with k.loop(0, a.wanted) as done:
                last = a.wanted - 1 - done
                heap[last] = position = position_of(heap.pop(last + 1))
                k.buffer(1)[corner + last * stride] = line[position * stride]


@dataclass(frozen=True, slots=True)
class Insertion:
    """A kernel of TopK.

    A line in each lane. Every element is inserted among the few best, which are in order.
    """

    adjacent: bool
    """Whether the lines are. If not, a line's elements are."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, _Lines)
        lines, stride = (a.inner if self.adjacent else a.outer), a.inner
        ranks, positions = (k.stack(_MAX_INSERTED * k.lanes, INT32) for _ in range(2))
        with share(k, a, (lines + (k.lanes - 1)) // k.lanes) as (outer, strip):
            first = strip * k.lanes
            mask = k.first(lines - first)

            def starts(buffer: Pointer, length: Value) -> Pointer:
                if self.adjacent:
                    corner: Value = outer * length * stride + first
                    return buffer + corner
                return buffer + (k.vector(range(k.lanes), INT64) + first) * length

            source = starts(k.buffer(0), a.length)
            with k.loop(0, a.length) as at:
                candidate = _ranks(a, (source + at * stride).load(k.lanes, mask))
                self._insert(candidate, at, a.wanted, ranks, positions)
            if self.adjacent:
                source += k.vector(range(k.lanes), INT64)
            values, indices = starts(k.buffer(1), a.wanted), starts(k.buffer(2, INT64), a.wanted)
            with k.loop(0, a.wanted) as at:
                position = (positions + at * k.lanes).load(k.lanes).convert("sext", INT64)
                (indices + at * stride).store(position, mask)
                (values + at * stride).store((source + position * stride).load(mask=mask), mask)

    @staticmethod
    def _insert(
        candidate: Value, at: Value, wanted: Value, ranks: Pointer, positions: Pointer
    ) -> None:
        """Each that it beats moves down one place, and the last of them drops out."""
        k = candidate.k
        held = k.min(at, wanted)
        moving, place = Variable(candidate), Variable(at.convert("trunc", INT32).splat(k.lanes))
        with k.loop(0, held * k.lanes, k.lanes) as slot:
            beaten = candidate > (ranks + slot).load(k.lanes)
            for kept, carried in ((ranks + slot, moving), (positions + slot, place)):
                old = kept.load(k.lanes)
                kept.store(k.select(beaten, carried.value, old))
                carried.value = k.select(beaten, old, carried.value)
        with k.when(held < wanted):
            (ranks + held * k.lanes).store(moving.value)
            (positions + held * k.lanes).store(place.value)


def top_k(task: NodeTask, processor: Processor) -> list[Launch] | None:
    x, (values, indices) = task.inputs[0], task.outputs
    assert x is not None
    axis = task.attributes.get("axis", -1) % len(x.shape)
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if x.dtype != FLOAT or length >= 2**31:
        return None
    wanted, lanes, flat = values.shape[axis], processor.target.lanes, known(inner == 1)
    lines = _Lines(outer, length, inner, wanted, 0 if task.attributes.get("largest", 1) else -1)
    buffers = (x.buffer, values.buffer, indices.buffer)

    def launched(kernel: Selection | Insertion, units: int, cycles: int) -> Launch:
        work, spread = processor.spread(units, units * cycles)
        return launch(kernel, work, buffers, spread, lines)

    strips = ceil_div(outer, lanes) if flat else outer * ceil_div(inner, lanes)
    side_by_side = (wanted <= _MAX_INSERTED) & (
        (outer >= 4) & (length <= _SHORT) if flat else inner >= 4
    )
    return [
        *only_if(
            side_by_side,
            launched(Insertion(not flat), strips, length * (3 * wanted + 8 + 24 * flat)),
        ),
        *only_if(
            side_by_side == 0, launched(Selection(flat), outer * inner, length + 600 * wanted)
        ),
    ]
