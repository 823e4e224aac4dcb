"""The kernel of any loop nest. With it alone, every operator runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from moorage.plugins.compiler import (
    Address,
    Apply,
    Argument,
    Counter,
    Fold,
    Guard,
    Instruction,
    Nest,
    Number,
    Parameter,
    Read,
)
from moorage.plugins.sizes import SymInt, maximum, minimum
from moorage_cpu._jit import functions, gathers, maths
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import BOOL, BYTE, INT32, INT64, DType, Pointer, Value
from moorage_cpu._kernels.sums import Totals
from moorage_cpu._kernels.work import Processor, ceil_div, part, points, round_up, unravel

_ADJACENT = 4
"""The cycles of a read whose lanes are side by side."""
_EXPENSIVE = frozenset({"exp", "log", "tanh", "erf", "div", "sqrt"})
_SCALARISED = frozenset({"pow", "rem", "sin", "cos", "tan", "asin", "acos", "atan"})


@dataclass(frozen=True)
class Loops:
    """The kernel of a nest.

    An item is some rows, or a piece of each of them; a row is one run of the innermost loop.

    The nest's arguments are followed by the rows, their parts, the length of a piece and the
    pieces of a row.
    """

    nest: Nest
    short_strides: tuple[tuple[int, int], ...] = ()
    """Arguments, with their values, that step over a few bytes along the innermost loop."""

    @classmethod
    def of(cls, nest: Nest, given: Sequence[int]) -> Loops:
        """Interleaved pixels are loaded and shuffled, for which code needs their stride."""
        if BYTE not in nest.operands:
            return cls(nest)
        reads = (line for line in nest.body if isinstance(line, Read) and line.dtype == BYTE)
        strides = {dict(read.address.strides).get(nest.rank - 1) for read in reads}
        plain = (at for at in strides if at is not None and not isinstance(given[at], SymInt))
        short = ((at, given[at]) for at in plain if 2 <= given[at] <= 16)
        return cls(nest, tuple(sorted(short)))

    def emit(self, k: Builder) -> None:
        nest, last = self.nest, self.nest.rank - 1
        k.lanes *= self._vectors
        writer = _Writer(k, nest, dict(self.short_strides))
        rows, parts, length, pieces = (k.arguments[nest.arguments + at] for at in range(4))
        number, piece = unravel(k.item, pieces)
        start = piece * length
        stop = k.min(start + length, writer.arguments[last])
        with points(k, *part(rows, parts, number), *writer.arguments[1:last]) as (_, point):
            writer.counters.update(enumerate(point[:last]))
            # In a serial nest, a read may see what an earlier point has stored.
            inner = [line for line in nest.body if nest.serial or last in line.varies]
            writer.write([line for line in nest.body if not (nest.serial or last in line.varies)])
            for _ in writer.iterate(last, start, stop, vector=self._along_rows):
                writer.write(inner)
                writer.store()

    def arguments(self, given: Sequence[int], processor: Processor) -> tuple[int, ...]:
        """A launch's arguments, with the `Work` before them and the cut after them."""
        rows, columns = math.prod(given[: self.nest.rank - 1]), given[self.nest.rank - 1]
        lanes = processor.target.lanes * self._vectors
        trips = ceil_div(columns, lanes) if self._along_rows else columns
        each = self._row_cycles + trips * self._vectors * self._cost.cycles(given, lanes)
        cycles = minimum(rows * each, 1 << 48)
        wanted = 1 if self.nest.serial else processor.pieces(cycles)
        parts = maximum(minimum(rows, wanted), 1)
        share = maximum(ceil_div(columns, maximum(wanted // parts, 1)), 1)
        length = round_up(share, lanes if self._along_rows else 1)
        pieces = ceil_div(columns, length)
        return (
            *processor.work(minimum(rows, parts) * pieces, cycles),
            *given,
            rows,
            parts,
            length,
            pieces,
        )

    @cached_property
    def _along_rows(self) -> bool:
        """Whether vectors lie along the innermost loop. If not, they lie along each fold."""
        last = self.nest.rank - 1
        folds = [line for line in self.nest.body if isinstance(line, Fold) and last in line.varies]
        in_folds = sum(_adjacent(fold.body, fold.loops[-1]) for fold in folds if fold.loops)
        in_rows = sum(_adjacent(fold.body, last) for fold in folds)
        return not self.nest.serial and in_rows >= in_folds

    @cached_property
    def _row_cycles(self) -> int:
        """Those of starting a row. One that an index from data picks is seldom in the cache."""
        return 64 if any(isinstance(line, Guard) for line in self.nest.body) else 8

    @cached_property
    def _vectors(self) -> int:
        """How many registers a value takes. Several sums at once hide each other's latency."""
        last, lines = self.nest.rank - 1, list(_every_line(self.nest.body))
        folds = [last in line.varies for line in lines if isinstance(line, Fold)]
        simple = len(lines) < 32 and all(_cycles(line, last) <= _ADJACENT for line in lines)
        return 4 if self._along_rows and folds and all(folds) and simple else 1

    @cached_property
    def _cost(self) -> _Cost:
        return _Cost.of(self.nest.body, (), self.nest.rank - 1 if self._along_rows else None)


def _every_line(body: Sequence[Instruction]) -> Iterator[Instruction]:
    for line in body:
        yield line
        if isinstance(line, Fold):
            yield from _every_line(line.body)


def _adjacent(body: Sequence[Instruction], loop: int) -> int:
    """How many reads walk through memory, element by element, along this loop."""
    reads = (line for line in _every_line(body) if isinstance(line, Read))
    return sum((loop, None) in read.address.strides for read in reads)


@dataclass(frozen=True, slots=True)
class _Cost:
    """Roughly how long a body takes, so that small nests stay on one thread."""

    own: int
    loops: tuple[int, ...]
    vector: int | None
    folds: tuple[_Cost, ...]

    @classmethod
    def of(cls, body: Sequence[Instruction], loops: tuple[int, ...], vector: int | None) -> _Cost:
        folds = []
        for fold in (line for line in body if isinstance(line, Fold)):
            along = vector if vector in fold.varies or not fold.loops else fold.loops[-1]
            folds.append(cls.of(fold.body, fold.loops, along))
        return cls(4 + sum(_cycles(line, vector) for line in body), loops, vector, tuple(folds))

    def cycles(self, extents: Sequence[int], lanes: int) -> int:
        trips = (ceil_div(extents[at], lanes if at == self.vector else 1) for at in self.loops)
        return math.prod(trips) * (self.own + sum(f.cycles(extents, lanes) for f in self.folds))


def _cycles(line: Instruction, vector: int | None) -> int:
    if vector not in line.varies:
        return 0
    if isinstance(line, Read):
        return _ADJACENT if (vector, None) in line.address.strides else 16
    if isinstance(line, Apply):
        return 200 if line.function in _SCALARISED else 12 if line.function in _EXPENSIVE else 1
    return 1


class _Writer:
    """Translates instructions. A value is a vector only if it varies along the vector loop."""

    def __init__(self, k: Builder, nest: Nest, known: Mapping[int, int]) -> None:
        self.arguments = [k.arguments[position] for position in range(nest.arguments)]
        self.counters: dict[int, Value] = {}
        self._k, self._nest = k, nest
        self._strides: dict[int | None, Value | int] = {None: 1}
        self._strides.update(enumerate(self.arguments))
        self._strides.update(known.items())
        self._buffers = [k.buffer(at, _stored(dtype)) for at, dtype in enumerate(nest.operands)]
        given = (line for line in nest.body if isinstance(line, Parameter))
        self._parameters = {line.id: k.parameter(line.position, line.dtype) for line in given}
        self._values: dict[int, Value] = {}
        self._vector: int | None = None
        self._mask: Value | None = None

    def iterate(self, loop: int, start: Value, stop: Value, *, vector: bool) -> Iterator[None]:
        if not vector:
            with self._k.loop(start, stop) as self.counters[loop]:
                yield
            return
        outer = self._vector, self._mask
        for index, mask in self._k.strips(start, stop):
            self.counters[loop], self._vector, self._mask = index, loop, mask
            yield
        self._vector, self._mask = outer

    def write(self, body: Sequence[Instruction]) -> None:
        for line in body:
            self._values[line.id] = self._value(line)

    def store(self) -> None:
        value = functions.cast(self._values[self._nest.result], self._buffers[0].dtype)
        place, stride = self._place(0, self._nest.store)
        if stride is not None and stride != 1:
            place += self._lane_numbers() * stride
        if stride is None and place.lanes == 1:
            place.store(value if value.lanes == 1 else value.lane(0))
        else:
            place.store(value.splat(self._k.lanes), self._mask)

    def _value(self, line: Instruction) -> Value:
        match line:
            case Number():
                return self._k.number(line.value, line.dtype)
            case Parameter():
                return self._parameters[line.id]
            case Argument():
                return self.arguments[line.position]
            case Counter():
                counter = self.counters[line.loop]
                return counter + self._lane_numbers() if line.loop == self._vector else counter
            case Read():
                return functions.cast(self._read(line), line.dtype)
            case Apply():
                values = [self._values[argument] for argument in line.args]
                return functions.apply(line.function, values, line.dtype)
            case Fold():
                return self._fold(line)
            case Guard():
                return self._guard(line)
        raise TypeError(f"A nest cannot hold {line}.")

    def _read(self, read: Read) -> Value:
        place, stride = self._place(read.operand, read.address)
        if place.lanes > 1:
            return gathers.gather(place, self._mask)
        return place.load() if stride is None else gathers.strided(place, stride, self._mask)

    def _place(self, operand: int, address: Address) -> tuple[Pointer, Value | int | None]:
        """An address for each lane; or the first lane's, with the stride to the next if any."""
        place = self._buffers[operand]
        if address.base is not None:
            place += self.arguments[address.base]
        strides: dict[int | None, Value | int] = {}
        for loop, argument in address.strides:
            strides[loop] = self._strides[argument]
            place += self.counters[loop] * strides[loop]
        stride = strides.get(self._vector)
        if address.computed is None:
            return place, stride
        computed = self._values[address.computed]
        if computed.lanes > 1 and stride is not None:
            return place + (computed + self._lane_numbers() * stride), None
        return place + computed, stride

    def _lane_numbers(self) -> Value:
        return self._k.vector(range(self._k.lanes), INT64)

    def _fold(self, fold: Fold) -> Value:
        k = self._k

        def combine(a: Value, b: Value) -> Value:
            return functions.apply(fold.function, (a, b), fold.dtype)

        if not fold.loops:
            self.write(fold.body)
            return self._values[fold.result]
        *outer, last = fold.loops
        own_vectors = self._vector not in fold.varies
        nothing = k.number(functions.identity(fold.function, fold.dtype), fold.dtype)
        total = Totals(nothing.splat(k.lanes), sums=fold.function == "add")
        with ExitStack() as loops:
            for loop in outer:
                self.counters[loop] = loops.enter_context(k.loop(0, self.arguments[loop]))
            for _ in self.iterate(last, k.number(0), self.arguments[last], vector=own_vectors):
                self.write(fold.body)
                term = self._values[fold.result]
                if own_vectors and self._mask is not None:
                    term = k.select(self._mask, term, nothing)
                total.take(term, combine)
        return maths.across(total.result(), combine) if own_vectors else total.result()

    def _guard(self, guard: Guard) -> Value:
        k, index = self._k, self._values[guard.index]
        sound = (index >= 0) & (index < self._values[guard.bound])
        faults = ~sound if self._mask is None or sound.lanes == 1 else ~sound & self._mask
        if faults.lanes > 1:
            name = f"llvm.vector.reduce.or.v{faults.lanes}i1"
            faults = k.call(name, k.number(False, BOOL), faults)
        with k.when(faults):
            code = functions.cast(self.arguments[guard.code], INT32)
            self._buffers[guard.status].view(INT32).store(code)
        return k.select(sound, index, 0)


def _stored(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else dtype
