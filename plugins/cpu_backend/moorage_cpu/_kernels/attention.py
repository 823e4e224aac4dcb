"""Attention, for a few queries at a time, so that the matrix of scores never exists whole.

The queries lie across the lanes. Keys and values are then read where they are, as left factors,
the scores come out as the panel that the second product needs, and the softmax is lane by lane.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from moorage.plugins.compiler import Attention, Launch, View
from moorage.plugins.sizes import maximum, where
from moorage_cpu._jit import maths
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.functions import cast
from moorage_cpu._jit.values import FLOAT, Pointer, Value
from moorage_cpu._kernels import decoding
from moorage_cpu._kernels.sums import Totals, carry_pass
from moorage_cpu._kernels.tiles import MAX_DEPTH, Block, Interleaved, Left, Panel, Strided, Tile
from moorage_cpu._kernels.transpose import load_columns, store_columns
from moorage_cpu._kernels.work import (
    Processor,
    Spread,
    arguments,
    ceil_div,
    float_bits,
    from_bits,
    launch,
    only_if,
    round_up,
    share,
    unravel,
)

_SCRATCH = "scores"
_HIDDEN = -1e29
"""A mask of this or less leaves a key no weight, beside one that it does not hide."""
_QUERY, _KEY, _VALUE, _OUTPUT, _MASK = range(5)
"""The buffers after the scratch. Each has three strides after the `_Sizes`."""


class _Sizes(NamedTuple):
    """The arguments of `Attend`."""

    heads: int
    members: int
    """The heads of the query for each head of the key."""
    bundles: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    panel_size: int
    """With room for whole squares, like `scores_size`."""
    scores_size: int
    scale: int
    """As `float_bits` gives it."""


@dataclass(frozen=True, slots=True)
class _Head:
    """One head of one tensor."""

    start: Pointer
    pitch: Value

    @classmethod
    def of(cls, k: Builder, tensor: int, batch: Value, head: Value) -> _Head:
        strides = k.arguments + (len(_Sizes._fields) + 3 * tensor)
        return cls(k.buffer(1 + tensor) + (batch * strides[0] + head * strides[1]), strides[2])

    def row(self, number: Value) -> Pointer:
        return self.start + number * self.pitch


@dataclass(frozen=True, slots=True)
class Attend:
    """The kernel of attention for many queries."""

    tile: Tile
    mask: Literal["none", "by_key", "full"]
    zero_for_nan: bool

    def emit(self, k: Builder) -> None:
        a, width = arguments(k, _Sizes), self.tile.columns
        batch, head, bundle = unravel(k.item, a.heads, a.bundles)
        query, output = (_Head.of(k, at, batch, head) for at in (_QUERY, _OUTPUT))
        key, value = (_Head.of(k, at, batch, head // a.members) for at in (_KEY, _VALUE))
        mask = None if self.mask == "none" else _Head.of(k, _MASK, batch, head)
        # The queries' panel is done with when the results come, so they take its place.
        panel = k.buffer(0) + k.thread * (a.panel_size + a.scores_size)
        scores, totals = panel + a.panel_size, k.stack(width)

        def keys(done: Value, steps: Value) -> Left:
            return Strided(key.start + done, key.pitch, steps)

        def values(done: Value, steps: Value) -> Left:
            return Interleaved(value.row(done), steps, value.pitch)

        for column, first in self._vectors(k, bundle):
            self._load_queries(k, a, query, first, panel + column)
        seen = Variable(self._seen(k, a, mask, bundle))
        with k.repeat() as leave_if:
            self._multiply(k, keys, seen.value, a.depth, panel, scores)
            weakest = Variable(k.filled(math.inf))
            for column, first in self._vectors(k, bundle):
                peak = self._add_mask(k, a, seen.value, scores + column, mask, first)
                totals[column] = self._exponentiate(k, seen.value, scores + column, peak)
                weakest.value = k.min(weakest.value, peak)
            # For a query that sees no key at all, the hidden ones count too.
            leave_if(seen.value.equals(a.keys) | (maths.across(weakest.value, k.min) > _HIDDEN / 4))
            seen.value = a.keys
        self._multiply(k, values, a.value_depth, seen.value, scores, panel)
        for column, first in self._vectors(k, bundle):
            total = (totals + column).load(k.lanes)
            scale = 1.0 / total
            with k.when(first < a.queries), k.nonempty_loop(0, a.value_depth, k.lanes) as step:
                places = (panel + ((step + at) * width + column) for at in range(k.lanes))
                results = [place.load(k.lanes) * scale for place in places]
                if self.zero_for_nan:
                    results = [k.select(total > 0, result, 0) for result in results]
                extent = a.queries - first, a.value_depth - step
                store_columns(results, output.row(first) + step, output.pitch, *extent)

    def _seen(self, k: Builder, a: Any, mask: _Head | None, bundle: Value) -> Value:
        """How many keys count: a causal mask hides all later ones from the whole bundle."""
        seen: Variable[Value] = Variable(a.keys)
        if mask and self.mask == "full":
            first = bundle * self.tile.columns
            with k.repeat() as leave_if:
                leave_if(seen.value <= k.lanes)
                shown = Variable(k.filled(0))
                with k.nonempty_loop(first, k.min(first + self.tile.columns, a.queries)) as query:
                    terms = (mask.row(query) + (seen.value - k.lanes)).load(k.lanes)
                    shown.value = k.select(terms <= _HIDDEN, shown.value, 1)
                leave_if(maths.across(shown.value, k.max) > 0)
                seen.value -= k.lanes
        return seen.value

    def _load_queries(self, k: Builder, a: Any, query: _Head, first: Value, panel: Pointer) -> None:
        with k.nonempty_loop(0, a.depth, k.lanes) as step:
            extent = a.queries - first, a.depth - step
            for at, vector in enumerate(
                load_columns(query.row(first) + step, query.pitch, *extent)
            ):
                panel[(step + at) * self.tile.columns] = vector * from_bits(a.scale)

    def _vectors(self, k: Builder, bundle: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the tile's vectors: the column of each, and its first query."""
        with k.nonempty_loop(0, self.tile.columns, k.lanes) as column:
            yield column, bundle * self.tile.columns + column

    def _multiply(
        self,
        k: Builder,
        left: Callable[[Value, Value], Left],
        rows: Value,
        depth: Value,
        right: Pointer,
        out: Pointer,
    ) -> None:
        """`left` gives a pass over the left factor, from its first step and its length."""
        block, width = Block(k, self.tile, rows), self.tile.columns
        highs = k.stack(self.tile.rows * width)
        for some in block.tiles():
            place = out + some.first * width
            with k.nonempty_loop(0, depth, MAX_DEPTH) as done:
                steps = k.min(depth - done, MAX_DEPTH)
                panel = Panel(right + done * width, steps, fetch_stride=None)
                block.multiply(left(done, steps), panel, some, place, resume=done > 0)
                last = (done + steps).equals(depth)
                carry_pass(k, place, highs, some.count * width, done // MAX_DEPTH, last)

    def _add_mask(
        self, k: Builder, a: Any, keys: Value, scores: Pointer, mask: _Head | None, first: Value
    ) -> Value:
        """Returns the highest score of each query."""
        width, peak = self.tile.columns, Variable(k.filled(-math.inf))
        if mask and self.mask == "full":
            with k.nonempty_loop(0, keys, k.lanes) as key:
                square = load_columns(
                    mask.row(first) + key, mask.pitch, a.queries - first, keys - key
                )
                for at, vector in enumerate(square):
                    place = scores + (key + at) * width
                    place.store(place.load(k.lanes) + vector)
        with k.nonempty_loop(0, keys) as key:
            score = (scores + key * width).load(k.lanes)
            if mask and self.mask == "by_key":
                score = scores[key * width] = score + mask.start[key]
            peak.value = k.max(peak.value, score)
        return peak.value

    def _exponentiate(self, k: Builder, keys: Value, scores: Pointer, peak: Value) -> Value:
        total = Totals(k.filled(0), sums=True)
        with k.nonempty_loop(0, keys) as key:
            place = scores + key * self.tile.columns
            weight = maths.exp_of_nonpositive(place.load(k.lanes) - peak)
            place.store(weight)
            total.take(weight, operator.add)
        return total.result()


class _Widening(NamedTuple):
    """The arguments of `Widen`."""

    heads: int
    keys: int
    depth: int
    batch_stride: int
    head_stride: int
    key_stride: int


@dataclass(frozen=True, slots=True)
class Widen:
    """Makes a dense float32 copy of a float16 key or value, which many queries then share."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Spread, _Widening)
        with share(k, a, a.heads, a.keys) as (batch, head, key):
            offset = batch * a.batch_stride + head * a.head_stride + key * a.key_stride
            source = k.buffer(0, np.dtype(np.float16)) + offset
            target = k.buffer(1) + ((batch * a.heads + head) * a.keys + key) * a.depth
            for column, mask in k.strips(0, a.depth):
                (target + column).store(cast((source + column).load(k.lanes, mask), FLOAT), mask)


def attention(task: Attention, processor: Processor) -> list[Launch]:
    direct = decoding.few_queries(task, processor)
    few = task.query.shape[2] <= decoding.MAX_QUERIES if direct else False
    used, launches = where(few, 0, 1), list[Launch]()
    key, value = (_widened(view, processor, used, launches) for view in (task.key, task.value))
    launches.append(_by_bundles(replace(task, key=key, value=value), processor, used))
    choices = ((few == 0, launches), (few, direct))
    return [each for truth, some in choices for one in some for each in only_if(truth, one)]


def _widened(view: View, processor: Processor, used: int, launches: list[Launch]) -> View:
    if view.dtype == FLOAT:
        return view
    (batch, heads, keys, depth), name = view.shape, f"wide {view.buffer}"
    work, spread = processor.spread(rows := batch * heads * keys, rows * depth // 4)
    sizes, room = _Widening(heads, keys, depth, *view.strides[:3]), {name: 4 * used * rows * depth}
    launches.append(launch(Widen(), work, (view.buffer, name), spread, sizes, temporaries=room))
    return View(name, view.shape, (heads * keys * depth, keys * depth, depth, 1))


def _by_bundles(task: Attention, processor: Processor, used: int) -> Launch:
    """`used` is 1 for the shapes that it runs for, and 0 for those that need no scratch."""
    (batch, heads, queries, depth), (_, groups, keys, value_depth) = (
        task.query.shape,
        task.value.shape,
    )
    tile = Tile.of(2, processor.target)
    room = [
        round_up(rows, tile.lanes) * tile.columns for rows in (maximum(depth, value_depth), keys)
    ]
    bundles, scale = ceil_div(queries, tile.columns), float_bits(task.scale)
    sizes = _Sizes._make(
        (heads, heads // groups, bundles, queries, keys, depth, value_depth, *room, scale)
    )
    cycles = batch * heads * tile.cycles(keys, queries, depth + value_depth + 24)
    work = processor.work(batch * heads * sizes.bundles, cycles)
    views = [task.query, task.key, task.value, task.output, *filter(None, [task.mask])]
    if task.mask is None:
        kernel = Attend(tile, "none", task.zero_for_nan)
    else:
        kernel = Attend(tile, "full" if task.mask.strides[2] else "by_key", task.zero_for_nan)
    scratch = {_SCRATCH: 4 * used * work.width * sum(room)}
    buffers = (_SCRATCH, *(view.buffer for view in views))
    strides = (view.strides[:3] for view in views)
    return launch(kernel, work, buffers, sizes, *strides, temporaries=scratch)
