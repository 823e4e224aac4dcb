"""Attention, for a few queries at a time, so that the matrix of scores never exists whole.

The queries lie across the lanes. Keys and values are then read where they are, as left factors,
the scores come out as the panel that the second product needs, and the softmax is lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from moorage.plugins.compiler import Attention, Launch
from moorage_cpu._jit import maths
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BOOL, INT64, Pointer, Value
from moorage_cpu._kernels.tiles import Block, Panel, Strided, Tile
from moorage_cpu._kernels.work import Machine, arguments, ceil_div, launch, unravel

_SCRATCH = "scores"
_QUERY, _KEY, _VALUE, _OUTPUT, _MASK = range(5)
"""The buffers after the scratch. Each has three strides after the `_Sizes`."""


class _Sizes(NamedTuple):
    heads: int
    bundles: int
    queries: int
    keys: int
    depth: int
    value_depth: int


@dataclass(frozen=True, slots=True)
class _Head:
    """One head of one tensor."""

    start: Pointer
    pitch: Value

    @classmethod
    def of(cls, k: Builder, tensor: int, batch: Value, head: Value) -> _Head:
        strides = k.arguments + (len(_Sizes._fields) + 3 * tensor)
        return cls(k.buffer(1 + tensor) + (batch * strides[0] + head * strides[1]), strides[2])

    def across(self, first: Value) -> Pointer:
        """The start of one row in each lane."""
        k = self.start.k
        return self.start + first * self.pitch + k.vector(range(k.lanes), INT64) * self.pitch


@dataclass(frozen=True, slots=True)
class Attend:
    tile: Tile
    scale: float
    mask: Literal["none", "by_key", "full"]

    def emit(self, k: Builder) -> None:
        a, width = arguments(k, _Sizes), self.tile.columns
        batch, head, bundle = unravel(k.item, a.heads, a.bundles)
        query, key, value, output = (_Head.of(k, at, batch, head) for at in range(_MASK))
        mask = None if self.mask == "none" else _Head.of(k, _MASK, batch, head)
        # The queries' panel is done with when the results come, so they take its place.
        deepest = k.max(a.depth, a.value_depth)
        panel = k.buffer(0) + k.thread * (deepest + a.keys) * width
        scores, totals = panel + deepest * width, k.stack(width)

        for column, first, live in self._vectors(k, a, bundle):
            rows = query.across(first)
            with k.busy_loop(0, a.depth) as step:
                panel[step * width + column] = (rows + step).load(mask=live) * self.scale
        self._multiply(k, Strided(key.start, key.pitch, a.depth), a.keys, panel, scores)
        for column, first, live in self._vectors(k, a, bundle):
            peak = self._add_mask(k, a, scores + column, mask, first, live)
            totals[column] = self._exponentiate(k, a, scores + column, peak)
        values = Strided(value.start, 1, a.keys, value.pitch)
        self._multiply(k, values, a.value_depth, scores, panel)
        for column, first, live in self._vectors(k, a, bundle):
            rows, scale = output.across(first), 1.0 / (totals + column).load(k.lanes)
            with k.busy_loop(0, a.value_depth) as step:
                (rows + step).store((panel + step * width + column).load(k.lanes) * scale, live)

    def _vectors(self, k: Builder, a: Any, bundle: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the tile's vectors: the column, its query, and the lanes that have one."""
        with k.busy_loop(0, self.tile.columns, k.lanes) as column:
            first = bundle * self.tile.columns + column
            yield column, first, k.first(a.queries - first)

    def _multiply(
        self, k: Builder, left: Strided, rows: Value, right: Pointer, out: Pointer
    ) -> None:
        block, afresh = Block(k, self.tile, rows), k.number(False, BOOL)
        panel = Panel(right, left.steps, fetch_stride=None)
        for some in block.tiles():
            block.multiply(left, panel, some, out + some.first * self.tile.columns, afresh)

    def _add_mask(
        self, k: Builder, a: Any, scores: Pointer, mask: _Head | None, first: Value, live: Value
    ) -> Value:
        """Returns the highest score of each query."""
        peak = Variable(k.filled(-math.inf))
        rows = mask.across(first) if mask and self.mask == "full" else None
        with k.busy_loop(0, a.keys) as key:
            place = scores + key * self.tile.columns
            score = place.load(k.lanes)
            if mask:
                score += (rows + key).load(mask=live) if rows else mask.start[key]
                place.store(score)
            peak.value = k.max(peak.value, score)
        return peak.value

    def _exponentiate(self, k: Builder, a: Any, scores: Pointer, peak: Value) -> Value:
        total = Variable(k.filled(0))
        with k.busy_loop(0, a.keys) as key:
            place = scores + key * self.tile.columns
            weight = maths.decay(place.load(k.lanes) - peak)
            place.store(weight)
            total.value += weight
        return total.value


def attention(task: Attention, machine: Machine) -> list[Launch]:
    (batch, heads, queries, depth), (_, _, keys, value_depth) = task.query.shape, task.value.shape
    tile = Tile.of(2, machine.target)
    sizes = _Sizes(heads, ceil_div(queries, tile.columns), queries, keys, depth, value_depth)
    cycles = batch * heads * tile.cycles(keys, queries, depth + value_depth + 24)
    work = machine.work(batch * heads * sizes.bundles, cycles)
    views = [task.query, task.key, task.value, task.output, *filter(None, [task.mask])]
    if task.mask is None:
        kernel = Attend(tile, task.scale, "none")
    else:
        kernel = Attend(tile, task.scale, "full" if task.mask.strides[2] else "by_key")
    scratch = {_SCRATCH: 4 * work.width * (max(depth, value_depth) + keys) * tile.columns}
    buffers = (_SCRATCH, *(view.buffer for view in views))
    strides = (view.strides[:3] for view in views)
    return [launch(kernel, work, buffers, sizes, *strides, temporaries=scratch)]
