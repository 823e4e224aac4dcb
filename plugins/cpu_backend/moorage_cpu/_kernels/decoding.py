"""Attention for a few queries, as of a decoder's token over its cache.

Reading the cache is then all the work. So the keys are cut into *chunks*, which threads share, and
each chunk is read once for all the heads that share it. `PartialAttention` leaves a *partial*
result for each chunk and query: its weighted values, the sum of its weights, and the score that
they are relative to. `Merge` brings those to one scale and adds them up.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.plugins.compiler import Attention, Launch
from moorage.plugins.sizes import known, minimum
from moorage_cpu._jit import maths
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.functions import cast
from moorage_cpu._jit.values import FLOAT, DType, Pointer, Value
from moorage_cpu._kernels.sums import Totals
from moorage_cpu._kernels.tiles import LINE
from moorage_cpu._kernels.work import (
    Processor,
    Spread,
    arguments,
    ceil_div,
    float_bits,
    from_bits,
    launch,
    round_up,
    share,
)

MAX_QUERIES = 8
_CHUNK = 64
_WIDEST_HEAD = 256
_PARTIALS = "partials"


class _Sizes(NamedTuple):
    """The arguments that `PartialAttention` and `Merge` share."""

    heads: int
    queries: int
    chunks: int


class _Weighing(NamedTuple):
    """The further arguments of `PartialAttention`."""

    groups: int
    members: int
    """The heads of the query for each head of the cache."""
    keys: int
    scale: int
    """As `float_bits` gives it."""


class _Strides(NamedTuple):
    """The strides of one tensor, as a kernel's arguments."""

    batch: Any
    head: Any
    row: Any

    @classmethod
    def at(cls, k: Builder, position: int) -> _Strides:
        return cls(*(k.arguments[position + axis] for axis in range(3)))

    def of(self, batch: Value, head: Value | int, row: Value | int) -> Value:
        offset: Value = batch * self.batch + self.head * head + self.row * row
        return offset


def _pitch(value_depth: int) -> int:
    """The floats of a partial result. Its sum and its score come after the values' last line."""
    return round_up(value_depth, LINE) + LINE


def _load(start: Pointer, depth: int) -> list[Value]:
    """A head's row, as vectors of float32."""
    k = start.k
    columns = range(0, depth, k.lanes)
    return [cast((start + at).load(k.lanes, _tail(k, depth - at)), FLOAT) for at in columns]


def _tail(k: Builder, left: int) -> Value | None:
    return None if left >= k.lanes else k.first(k.number(left))


def _gathered(sums: Callable[[int], list[Value]], first: int, count: int) -> list[Value]:
    """For each query, a vector whose lane `i` is the total of the lanes of `sums(i)`.

    A round halves the lanes that each key takes, so few vectors are alive at once. The keys are
    asked for in their order, or else the processor would not fetch ahead.
    """
    if count == 1:
        return sums(first)
    step = count // 2
    halves = _gathered(sums, first, step), _gathered(sums, first + step, step)
    lanes = halves[0][0].lanes
    low = [lanes + lane - step if lane & step else lane for lane in range(lanes)]
    high = [pick + step for pick in low]
    return [a.shuffle(b, low) + a.shuffle(b, high) for a, b in zip(*halves, strict=True)]


@dataclass(frozen=True, slots=True)
class PartialAttention:
    """The kernel that attends to one chunk of the cache.

    Its buffers are the partials, the query, the key, the value and perhaps a mask.
    """

    depth: int
    value_depth: int
    together: int
    """How many heads of the query take each pass over a chunk."""
    masked: bool
    dtypes: tuple[DType, DType]
    """The key's and the value's."""

    def emit(self, k: Builder) -> None:
        a, first = (
            arguments(k, Spread, _Sizes, _Weighing),
            sum(len(r._fields) for r in (Spread, _Sizes, _Weighing)),
        )
        query, key, value, *masks = (
            _Strides.at(k, first + 3 * at) for at in range(3 + self.masked)
        )
        weights = [k.stack(_CHUNK) for _ in range(self.together)]
        with share(k, a, a.chunks, a.groups) as (batch, chunk, group):
            start = chunk * _CHUNK
            count = k.min(a.keys - start, _CHUNK)
            keys = _Rows(k.buffer(2, self.dtypes[0]) + key.of(batch, group, start), key.row)
            values = _Rows(k.buffer(3, self.dtypes[1]) + value.of(batch, group, start), value.row)
            wraps = (group + 1).equals(a.groups)
            ahead = key.of(batch, k.select(wraps, 0, group + 1), start + k.select(wraps, _CHUNK, 0))
            next_keys = _Rows(k.buffer(2, self.dtypes[0]) + ahead, key.row)
            with (
                k.nonempty_loop(0, a.queries) as row,
                k.nonempty_loop(0, a.members, self.together) as member,
            ):
                heads = [group * a.members + member + at for at in range(self.together)]
                queries = [k.buffer(1) + query.of(batch, head, row) for head in heads]
                added = [k.buffer(4) + (m.of(batch, h, row) + start) for m in masks for h in heads]
                places = (
                    ((batch * a.heads + head) * a.queries + row) * a.chunks + chunk
                    for head in heads
                )
                partials = [k.buffer(0) + place * _pitch(self.value_depth) for place in places]
                peaks = self._score(
                    k, queries, from_bits(a.scale), keys, values, count, added, weights
                )
                for scores, peak, partial in zip(weights, peaks, partials, strict=True):
                    self._exponentiate(k, scores, count, peak, partial)
                self._add_up(k, weights, values, next_keys, count, partials)

    def _score(
        self,
        k: Builder,
        queries: Sequence[Pointer],
        scale: Value,
        keys: _Rows,
        ahead: _Rows,
        count: Value,
        masks: Sequence[Pointer],
        scores: Sequence[Pointer],
    ) -> list[Value]:
        """Returns the highest of each query's. Lanes past the last key get minus infinity."""
        scaled = [[vector * scale for vector in _load(query, self.depth)] for query in queries]
        peaks = [Variable(k.filled(-math.inf)) for _ in queries]
        with k.nonempty_loop(0, count, k.lanes) as first:
            present, last = k.first(count - first), count - 1

            def sums(lane: int) -> list[Value]:
                ahead.prefetch(first + lane, self.value_depth)
                key = _load(keys.row(k.min(first + lane, last)), self.depth)
                return [_dot(query, key) for query in scaled]

            for at, score in enumerate(_gathered(sums, 0, k.lanes)):
                if masks:
                    score += (masks[at] + first).load(k.lanes, present)
                score = scores[at][first] = k.select(present, score, -math.inf)
                peaks[at].value = k.max(peaks[at].value, score)
        return [maths.across(peak.value, k.max) for peak in peaks]

    def _exponentiate(
        self, k: Builder, scores: Pointer, count: Value, peak: Value, partial: Pointer
    ) -> None:
        centre, total = k.select(peak > -math.inf, peak, 0), Variable(k.filled(0))
        with k.nonempty_loop(0, count, k.lanes) as first:
            weight = scores[first] = maths.exp_of_nonpositive(
                (scores + first).load(k.lanes) - centre
            )
            total.value += weight
        end = partial + round_up(self.value_depth, LINE)
        end[0], end[1] = maths.across(total.value, operator.add), peak

    def _add_up(
        self,
        k: Builder,
        weights: Sequence[Pointer],
        values: _Rows,
        ahead: _Rows,
        count: Value,
        partials: Sequence[Pointer],
    ) -> None:
        columns = range(0, self.value_depth, k.lanes)
        totals = [[Variable(k.filled(0)) for _ in columns] for _ in weights]
        with k.nonempty_loop(0, count) as key:
            ahead.prefetch(key, self.depth)
            vectors = _load(values.row(key), self.value_depth)
            for own, sums in zip(weights, totals, strict=True):
                weight = own[key].splat(k.lanes)
                for total, vector in zip(sums, vectors, strict=True):
                    total.value = k.fma(weight, vector, total.value)
        for partial, sums in zip(partials, totals, strict=True):
            for column, total in zip(columns, sums, strict=True):
                partial[column] = total.value


@dataclass(frozen=True, slots=True)
class _Rows:
    """One head's keys or values in one chunk."""

    start: Pointer
    pitch: Value

    def row(self, number: Value) -> Pointer:
        return self.start + number * self.pitch

    def prefetch(self, number: Value, depth: int) -> None:
        """Each pass asks for the rows of the next one, as a cache comes from memory."""
        for at in range(0, depth, 4 * LINE // self.start.dtype.itemsize):
            (self.row(number) + at).prefetch()


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = a.k.fma(a, b, total)
    return total


@dataclass(frozen=True, slots=True)
class Merge:
    """The kernel that joins the chunks' results. Its buffers are the partials and the output."""

    depth: int
    zero_for_nan: bool

    def emit(self, k: Builder) -> None:
        a, pitch, end = arguments(k, Spread, _Sizes), _pitch(self.depth), round_up(self.depth, LINE)
        output = _Strides.at(k, len(Spread._fields) + len(_Sizes._fields))
        columns = range(0, self.depth, k.lanes)
        with share(k, a, a.heads, a.queries) as (batch, head, row):
            partials = k.buffer(0) + ((batch * a.heads + head) * a.queries + row) * a.chunks * pitch
            peak = Variable(partials[end + 1])
            with k.nonempty_loop(0, a.chunks) as chunk:
                peak.value = k.max(peak.value, partials[chunk * pitch + (end + 1)])
            totals = Totals(k.filled(0), len(columns) + 1, sums=True)
            with k.nonempty_loop(0, a.chunks) as chunk:
                partial = partials + chunk * pitch
                weight = maths.exp_of_nonpositive((partial[end + 1] - peak.value).splat(k.lanes))
                terms = [*((partial + at).load(k.lanes) for at in columns), partial[end]]
                totals.update(lambda at, total: k.fma(weight, terms[at], total))
            place, total = k.buffer(1) + output.of(batch, head, row), totals.result(len(columns))
            for at, column in enumerate(columns):
                result = totals.result(at) / total
                if self.zero_for_nan:
                    result = k.select(total > 0, result, 0)
                (place + column).store(result, _tail(k, self.depth - column))


def few_queries(task: Attention, processor: Processor) -> list[Launch]:
    """For up to `MAX_QUERIES`. There are none if a head's width is open, or too great."""
    (batch, heads, queries, depth), (_, groups, keys, value_depth) = (
        task.query.shape,
        task.value.shape,
    )
    if any(type(size) is not int or size > _WIDEST_HEAD for size in (depth, value_depth)):
        return []
    members, chunks = 1 if known(heads == groups) else heads // groups, ceil_div(keys, _CHUNK)
    sizes, rows = (
        _Sizes(heads, minimum(queries, MAX_QUERIES), chunks),
        batch * heads * minimum(queries, MAX_QUERIES),
    )
    inputs = [task.query, task.key, task.value, *filter(None, [task.mask])]
    cycles = keys * (depth + value_depth) * (4 * batch * groups + rows) // processor.target.lanes
    work, spread = processor.spread(batch * chunks * groups, cycles)
    weigh = launch(
        PartialAttention(
            depth,
            value_depth,
            _together(members, max(depth, value_depth), processor),
            bool(task.mask),
            (task.key.dtype, task.value.dtype),
        ),
        work,
        (_PARTIALS, *(view.buffer for view in inputs)),
        spread,
        sizes,
        _Weighing(groups, members, keys, float_bits(task.scale)),
        *(view.strides[:3] for view in inputs),
        temporaries={_PARTIALS: 4 * rows * chunks * _pitch(value_depth)},
    )
    work, spread = processor.spread(rows, rows * chunks * (value_depth // 4 + 8))
    kernel, buffers = Merge(value_depth, task.zero_for_nan), (_PARTIALS, task.output.buffer)
    return [weigh, launch(kernel, work, buffers, spread, sizes, task.output.strides[:3])]


def _together(members: int, depth: int, processor: Processor) -> int:
    """As many as share the heads evenly, and keep their sums in half the registers."""
    most = min(processor.target.registers // (2 * ceil_div(depth, processor.target.lanes)), 4)
    return max(n for n in range(1, max(most, 1) + 1) if n == 1 or known(members % n == 0))
