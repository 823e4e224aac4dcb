"""Reads weights of 16, 8 or 4 bits from their panels as float32, and multiplies a row by them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from moorage.plugins.compiler import Epilogue, Launch, MatMul, PanelLayout
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BYTE, FLOAT, INT32, Pointer, Value
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.sums import Totals
from moorage_cpu._kernels.tiles import PASS_FLOATS, Panel
from moorage_cpu._kernels.work import Processor, Spread, arguments, launch, share

MAX_STEPS = 8
"""No word holds more steps of the depth."""
LINE_BYTES = 64
AHEAD_BYTES = 4096
"""How far ahead a kernel asks for weights that it reads once, as they come from memory."""
_BYTES_PER_CYCLE = 8
"""About what one core reads from memory."""


@dataclass(frozen=True, slots=True)
class Form:
    """What a kernel's code needs to know of a `PanelLayout`."""

    dtype: str
    bits: int
    scales: str
    zeros: bool
    zeros_offset: int
    words_offset: int

    @classmethod
    def of(cls, layout: PanelLayout) -> Form:
        s = layout.storage
        return cls(s.dtype, s.bits, s.scales, s.zeros, layout.zeros_offset, layout.words_offset)

    @property
    def steps(self) -> int:
        """Those of one word. Each float counts as a word."""
        return 32 // self.bits if self.bits <= 8 else 1

    def scale(self, record: Pointer, vector: int) -> Value:
        return _floats(record, self.scales, vector)

    def zero(self, record: Pointer, vector: int) -> Value:
        k = record.k
        if not self.zeros:
            return k.number(1 << (self.bits - 1), INT32)
        return (record + self.zeros_offset + vector * k.lanes).load(k.lanes).convert("zext", INT32)


class Records(NamedTuple):
    """The rest of a `PanelLayout`, as a kernel's arguments."""

    panel_bytes: int = 0
    record_bytes: int = 0
    block: int = 0

    @classmethod
    def of(cls, layout: PanelLayout) -> Records:
        return cls(layout.panel_bytes, layout.record_bytes, layout.storage.block)


class Word(NamedTuple):
    """A few steps of one vector of columns. Each of them is still to be multiplied by `scale`."""

    steps: Sequence[Value]
    scale: Value | None


class Reader:
    """Walks along one panel. `a` has the fields of `Records`."""

    def __init__(self, k: Builder, form: Form, vectors: int, a: Any, start: Pointer) -> None:
        self._k, self._form, self._vectors, self._a, self._start = k, form, vectors, a, start
        self._line = vectors * k.lanes * form.steps * form.bits // 8

    def widened(self, first: Value, count: Value) -> Panel:
        """One pass, which starts with a word, as float32 on the stack."""
        k, width = self._k, self._vectors * self._k.lanes
        floats = k.stack(PASS_FLOATS + MAX_STEPS * width)
        with self.words(first, first + count) as (step, words):
            place = floats + (step - first) * width
            for vector, word in enumerate(words):
                for ahead, value in enumerate(word.steps):
                    scaled = value if word.scale is None else value * word.scale
                    place[ahead * width + vector * k.lanes] = scaled
        return Panel(floats, count, None)

    @contextmanager
    def words(self, first: Value, stop: Value) -> Iterator[tuple[Value, Iterator[Word]]]:
        """Loop over the words that hold these steps. Yields each one's first step and vectors."""
        k, form, a, vectors = self._k, self._form, self._a, range(self._vectors)
        if form.bits > 8:
            with k.nonempty_loop(first, stop) as step:
                line = self._fetching(self._start + step * self._line)
                yield step, (Word([_floats(line, form.dtype, at)], None) for at in vectors)
            return
        record = Variable(self._start + first // a.block * a.record_bytes)
        offset = Variable(first % a.block // form.steps * self._line + form.words_offset)
        with k.nonempty_loop(first, stop, form.steps) as step:
            line = self._fetching(record.value + offset.value)
            yield step, (self._word(record.value, line, at) for at in vectors)
            following = offset.value + self._line
            ended = following.equals(a.record_bytes)
            record.value += k.select(ended, following, 0)
            offset.value = k.select(ended, form.words_offset, following)

    def _fetching(self, line: Pointer) -> Pointer:
        for at in range(0, self._line, LINE_BYTES):
            (line + (AHEAD_BYTES + at)).prefetch()
        return line

    def _word(self, record: Pointer, line: Pointer, vector: int) -> Word:
        form, lanes = self._form, self._k.lanes
        word, zero = (line.view(INT32) + vector * lanes).load(lanes), form.zero(record, vector)
        levels = (word >> step * form.bits & 2**form.bits - 1 for step in range(form.steps))
        centred = [(level - zero).convert("sitofp", FLOAT) for level in levels]
        return Word(centred, form.scale(record, vector))


def _floats(start: Pointer, dtype: str, vector: int) -> Value:
    """One of the vectors that lie side by side there, as float32."""
    lanes = start.k.lanes
    stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
    loaded = (start.view(stored) + vector * lanes).load(lanes)
    if dtype == "bfloat16":
        return (loaded.convert("zext", INT32) << 16).convert("bitcast", FLOAT)
    if stored == FLOAT:
        return loaded
    return _from_half(loaded) if start.k.target.family == "sse4" else loaded.convert("fpext", FLOAT)


def _from_half(halves: Value) -> Value:
    """For a target with no instruction for it, where LLVM would call a function for each lane."""
    k, bits = halves.k, halves.convert("bitcast", np.dtype(np.uint16)).convert("zext", INT32)
    size = bits & 0x7FFF
    normal = (size << 13) + k.select(size < 0x7C00, k.number(112 << 23, INT32), 224 << 23)
    subnormal = (size.convert("sitofp", FLOAT) * 2.0**-24).convert("bitcast", INT32)
    signed = k.select(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16
    return signed.convert("bitcast", FLOAT)


class _Sizes(NamedTuple):
    """The arguments of `NarrowRow`."""

    rows: int
    depth: int
    columns: int
    row_stride: int


@dataclass(frozen=True, slots=True)
class NarrowRow:
    """The kernel that multiplies single rows by narrow weights.

    A unit of work is one row by one panel, whose weights go straight into registers.
    """

    form: Form
    vectors: int
    epilogue: Epilogue

    def emit(self, k: Builder) -> None:
        a, output = arguments(k, Spread, _Sizes, Records), Output(k, self.epilogue, 2)
        with share(k, a, a.rows) as (panel, row):
            start = k.buffer(1, BYTE) + panel * a.panel_bytes
            totals = Totals(k.filled(0), self.vectors, sums=True)
            reader = Reader(k, self.form, self.vectors, a, start)
            with reader.words(k.number(0), a.depth) as (step, words):
                left = self._left(k.buffer(0) + (row * a.row_stride + step), a.depth - step)
                totals.update(lambda _, total: _added(total, left, next(words)))
            for at in range(self.vectors):
                column = (panel * self.vectors + at) * k.lanes
                store = output.channels(column, k.first(a.columns - column))
                store(totals.result(at), row * a.columns + column)

    def _left(self, start: Pointer, remaining: Value) -> list[Value]:
        """The row's values for one word. Zeros stand for those past its end."""
        k, steps = start.k, self.form.steps
        place = Variable(start)
        if steps > 1:
            with k.when(remaining < steps, rare=True):
                place.value = padded = k.stack(steps)
                padded.store(k.number(0, FLOAT).splat(steps))
                with k.nonempty_loop(0, remaining) as at:
                    padded[at] = start[at]
        return [place.value[at].splat(k.lanes) for at in range(steps)]


def _added(total: Value, left: Sequence[Value], word: Word) -> Value:
    k = total.k
    if word.scale is None:
        return k.fma(left[0], word.steps[0], total)
    partial = left[0] * word.steps[0]
    for value, weights in zip(left[1:], word.steps[1:], strict=True):
        partial = k.fma(value, weights, partial)
    return k.fma(partial, word.scale, total)


def reading_cycles(layout: PanelLayout) -> int:
    """How long one core takes to fetch all of these weights."""
    return layout.nbytes // _BYTES_PER_CYCLE


def row_product(task: MatMul, layout: PanelLayout, processor: Processor) -> Launch:
    _, rows, depth = task.input.shape
    kernel = NarrowRow(Form.of(layout), layout.width // processor.target.lanes, task.epilogue)
    work, spread = processor.spread(layout.panels * rows, rows * reading_cycles(layout))
    sizes = _Sizes(rows, depth, layout.columns, task.input.strides[1])
    buffers = (task.input.buffer, task.weights.buffer, *output_buffers(task))
    records = (spread, sizes, Records.of(layout))
    made = launch(kernel, work, buffers, *records, in_place=task.epilogue.residuals)
    return replace(made, dtype=layout.storage.dtype)
