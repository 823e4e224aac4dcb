"""The inner loop of every matrix product: a tile of sums that stays in registers.

Each step broadcasts one value from each row of the left factor against one row of a *panel*: a
slice of the right factor, as wide as the tile, and stored row after row.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import Pointer, Value
from moorage_cpu._kernels.work import ceil_div

LINE = 16
"""The float32 in a cache line."""
MAX_DEPTH = 512
"""No pass over a panel takes more steps."""
PASS_FLOATS = 8192
"""How much of a panel a pass covers, so that it stays in the first-level cache."""
_MAX_ROWS = 8
"""Each row needs an integer register."""
_UNROLL = 4


@dataclass(frozen=True, slots=True)
class Tile:
    """The shape of the sums that stay in registers: some rows by some vectors."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, vectors: int, target: Target) -> Tile:
        """The tallest tile of this width whose sums and operands fit the registers."""
        spare = {"sse4": 2, "neon": 5}.get(target.family, 1)
        rows = (target.registers - vectors - spare) // vectors
        return cls(min(rows, _MAX_ROWS), vectors, target.lanes)

    @classmethod
    def covering(cls, columns: int, target: Target) -> Tile:
        """The tile that covers this many columns in the least time."""

        def time(tile: Tile) -> float:
            loads = (tile.rows + tile.vectors) / tile.rows
            return ceil_div(columns, tile.columns) * (max(tile.vectors, 1.3 * loads) + loads / 3)

        widest = 5 if target.family == "avx512" else 4 if target.family == "neon" else 3
        return min((cls.of(vectors, target) for vectors in range(widest, 0, -1)), key=time)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def heights(self) -> list[int]:
        """Those with code of their own. Rows are dealt evenly, so most tiles have the first two."""
        return sorted({self.rows, self.rows - 1, ceil_div(self.rows, 2), 1}, reverse=True)

    @property
    def fetches(self) -> int:
        """How many lines an unrolled step asks for: four tiles then fetch a whole pass."""
        return ceil_div(_UNROLL * self.columns, 4 * LINE)

    def depth(self, whole: int) -> int:
        """How many of a product's steps each pass takes."""
        passes = ceil_div(whole, min(MAX_DEPTH, PASS_FLOATS // self.columns))
        return ceil_div(ceil_div(whole, passes), _UNROLL) * _UNROLL

    def cycles(self, rows: int, columns: int, depth: int) -> int:
        return rows * ceil_div(columns, self.columns) * self.vectors * (depth + 8) // 2


class Left(Protocol):
    """One pass over some rows of a left factor."""

    def feed(self, sums: Sums, rows: Sequence[Value]) -> None: ...


@dataclass(frozen=True, slots=True)
class Strided:
    """A pass over rows whose elements are adjacent."""

    start: Pointer
    row_stride: Value
    steps: Value

    def feed(self, sums: Sums, rows: Sequence[Value]) -> None:
        k = self.start.k
        starts = [k.opaque(self.start + rows[0] * self.row_stride)]
        for above, row in itertools.pairwise(rows):
            starts.append(k.opaque(starts[-1] + (row - above) * self.row_stride))
        sums.add(starts, self.steps, lambda step: step)


@dataclass(frozen=True, slots=True)
class Interleaved:
    """A pass over rows that lie side by side at each step."""

    start: Pointer
    steps: Value
    step_stride: Value
    ahead: Value | None = None
    """How far away the next pass is, if it must come from memory."""

    def feed(self, sums: Sums, rows: Sequence[Value]) -> None:
        k, first = self.start.k, self.start + rows[0]
        position = Variable(k.number(0))

        def offset(_: Value) -> Value:
            here = k.opaque(position.value)
            position.value = here + self.step_stride
            if self.ahead is not None:
                (first + self.ahead + here).prefetch(level=2)
            return here

        sums.add([first + (row - rows[0]) for row in rows], self.steps, offset)


@dataclass(frozen=True, slots=True)
class Panel:
    """One pass over a panel. While tiles use it, they may fetch as much again from behind it."""

    start: Pointer
    steps: Value
    fetch_stride: Value | None
    """How far each fetch lies from the one before."""


class Sums:
    """The registers of one tile."""

    def __init__(self, k: Builder, tile: Tile, height: int, panel: Panel, number: Value) -> None:
        self._k, self._tile, self._panel = k, tile, panel
        self._unrolled = height >= tile.rows - 1
        self._right = Variable(panel.start)
        self._sums = [[Variable(k.filled(0)) for _ in range(tile.vectors)] for _ in range(height)]
        if panel.fetch_stride is not None:
            fetched = number * (panel.steps // _UNROLL * tile.fetches) * panel.fetch_stride
            self._ahead = Variable(panel.start + (panel.steps * tile.columns + fetched))

    def include(self, rows: Sequence[Pointer]) -> None:
        for place, total in self._places(rows):
            total.value += place.load(self._k.lanes)

    def store(self, rows: Sequence[Pointer]) -> None:
        for place, total in self._places(rows):
            place.store(total.value)

    def add(self, rows: Sequence[Pointer], steps: Value, offset: Callable[[Value], Value]) -> None:
        """Take some steps. Each calls `offset` once, for how far into the rows its values are."""
        whole = steps & -_UNROLL if self._unrolled else self._k.number(0)
        if self._unrolled:
            with self._k.loop(0, whole, _UNROLL) as step:
                for ahead in range(_UNROLL):
                    self._fetch(ahead)
                    self._step(rows, offset(step + ahead))
        with self._k.loop(whole, steps) as step:
            self._step(rows, offset(step))

    def _fetch(self, step: int) -> None:
        if self._panel.fetch_stride is not None and step < self._tile.fetches:
            self._ahead.value.prefetch(level=2)
            self._ahead.value += self._panel.fetch_stride

    def _step(self, rows: Sequence[Pointer], offset: Value) -> None:
        k, right = self._k, self._right.value
        vectors = [(right + at * k.lanes).load(k.lanes) for at in range(self._tile.vectors)]
        for row, sums in zip(rows, self._sums, strict=True):
            left = row[offset].splat(k.lanes)
            for vector, total in zip(vectors, sums, strict=True):
                total.value = k.fma(left, vector, total.value)
            k.force_ready([total.value for total in sums])
        self._right.value = right + self._tile.columns

    def _places(self, rows: Sequence[Pointer]) -> Iterator[tuple[Pointer, Variable[Value]]]:
        for row, sums in zip(rows, self._sums, strict=True):
            for at, total in enumerate(sums):
                yield row + at * self._k.lanes, total


@dataclass(frozen=True, slots=True)
class Rows:
    """The rows of one tile, within its block."""

    number: Value
    first: Value
    count: Value


class Block:
    """Some rows, dealt evenly into tiles."""

    def __init__(self, k: Builder, tile: Tile, rows: Value) -> None:
        self._k, self._tile = k, tile
        self._tiles = (rows + (tile.rows - 1)) // tile.rows
        self._height, self._taller = rows // self._tiles, rows % self._tiles

    def panel(self, start: Pointer, steps: Value) -> Panel:
        """A panel that comes from memory, and is followed by the next."""
        floats = _UNROLL * self._tile.columns // self._tile.fetches
        return Panel(start, steps, self._k.min((self._tiles + (floats - 1)) // self._tiles, LINE))

    def tiles(self) -> Iterator[Rows]:
        k = self._k
        with k.nonempty_loop(0, self._tiles) as number:
            first = number * self._height + k.min(number, self._taller)
            yield Rows(number, first, self._height + k.select(number < self._taller, 1, 0))

    def multiply(self, left: Left, panel: Panel, rows: Rows, place: Pointer, resume: Value) -> None:
        """One tile's pass. It leaves its sums at `place`, added to those there if `resume`.

        Each pass starts from zero, so that its terms are not rounded to a large total's last place.
        A tile without code for its height repeats its last row.
        """
        k, heights = self._k, self._tile.heights
        for case in k.cases([rows.count > lower for lower in heights[1:]]):
            height, sure = heights[case], [*heights, 0][case + 1] + 1
            with k.outlined():
                offsets = [k.number(at) for at in range(sure)]
                offsets += [k.min(rows.count - 1, at) for at in range(sure, height)]
                places = [place + offset * self._tile.columns for offset in offsets]
                sums = Sums(k, self._tile, height, panel, rows.number)
                left.feed(sums, [rows.first + offset for offset in offsets])
                with k.when(resume):
                    sums.include(places)
                sums.store(places)
