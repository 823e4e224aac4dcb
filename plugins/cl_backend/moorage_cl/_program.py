"""A program with its memory. A new shape picks a kernel for each step, and rewrites numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moorage.memory import Span
from moorage.plugins import Program
from moorage.plugins.sizes import Evaluator
from moorage_cl._binding import Operand, Request, Work, bind_kernels
from moorage_cl._device import refuse_fork
from moorage_cl._dispatch import NARROW_INDICES, is_open
from moorage_cl._driver import Kernel
from moorage_cl._library import Library
from moorage_cl._queues import Queues, time_kernels
from moorage_cl._tiles import Rule, Strip, Tile
from moorage_cl._tuner import TunedTiles, Tuner

_Form: TypeAlias = tuple[Tile | Strip | None, bool]
"""A kernel's tile, and whether its indices are wide."""


class _Numbers:
    """Rows of sizes, as views of one array that holds their values for the present shape."""

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        sizes = [size for row in rows for size in row]
        places = [at for at, size in enumerate(sizes) if is_open(size)]
        self._places, self._open = np.array(places, np.intp), Evaluator(sizes[at] for at in places)
        self._values = np.array([0 if is_open(size) else size for size in sizes], np.int64)
        self.rows = np.split(self._values, np.cumsum([len(row) for row in rows[:-1]]))

    def fill(self, symbols: Sequence[int]) -> None:
        self._values[self._places] = self._open.array(symbols)


@dataclass(slots=True, eq=False)
class _Choice:
    """One dispatch of one step's menu, and the kernels that were made for it."""

    step: int
    work: Work
    reach: int
    words: NDArray[np.int64] = field(init=False)
    kernels: dict[_Form, Kernel] = field(default_factory=dict)


class BoundProgram:
    """Calling it runs the program, for the shape that it was last `resized` to."""

    def __init__(
        self,
        program: Program,
        memory: Mapping[str, Span],
        library: Library,
        queues: Queues,
        tuner: Tuner,
    ) -> None:
        self._library, self._queues, self._steps = library, queues, len(program.steps)
        self._choices = list(_choices(program, memory))
        works = [choice.work for choice in self._choices]
        self._status = program.data.status
        self._status_span = memory[self._status.buffer] if self._status else None
        self._tuned = TunedTiles(tuner, works, program.data.options["tuning"])

        tilings = {at: work.tiling for at, work in enumerate(works) if work.tiling}
        self._usual = [work.tiling.tiles[0] if work.tiling else None for work in works]
        self._lists = {at: each.tiles for at, each in tilings.items() if len(each.tiles) > 1}
        lists = list(self._lists.values())
        self._rule = Rule(lists, library.device.limits) if lists else None

        sizes = [work.sizes for work in works]
        self._numbers = _Numbers(
            [
                [n for work in works for n in (work.dispatch.when, *work.dispatch.extent)],
                [size for at in self._lists for size in tilings[at].sizes],
                [size for each in sizes for size in each],
                [self._status_span.offset if self._status_span else 0],
                *(work.words for work in works),
            ]
        )
        grids, products, self._sizes, self._status_offset, *words = self._numbers.rows
        self._grids, self._products = grids.reshape(-1, 4), products.reshape(-1, 4)
        self._starts = np.cumsum([0, *map(len, sizes)])[:-1]
        for choice, own in zip(self._choices, words, strict=True):
            choice.words = own
        self._unbuilt = list(self._foreseen())
        self._picks: dict[int, _Form] = {}
        """For each choice that the present shape launches, by its position."""
        self._kernels: list[Kernel] = []

    def resized(self, symbols: Sequence[int]) -> Self:
        """The first call builds the kernels of every shape that can be foreseen."""
        refuse_fork()
        self._numbers.fill(symbols)
        active: list[int] = np.flatnonzero(self._grids.all(axis=1)).tolist()
        tiles, widths, choices = self._tiles(symbols, active), self._widths(), self._choices
        self._picks = {at: (tiles[at], widths[at]) for at in active}
        found = [choices[at].kernels.get(form) for at, form in self._picks.items()]
        if self._unbuilt or not all(found):
            self._build()
            found = [choices[at].kernels[form] for at, form in self._picks.items()]
        self._kernels = list(filter(None, found))
        extents = self._grids[active, 1:].T.tolist()
        for kernel, first, second, third in zip(self._kernels, *extents, strict=True):
            kernel.resize(first, second, third)
        return self

    def __call__(self) -> None:
        self._queues.run(self._kernels)
        if self._status_span:
            word = np.zeros(1, np.int32)
            self._status_span.region.read(int(self._status_offset[0]), word.view(np.uint8))
            self._status.check(int(word[0]))

    def profile(self) -> list[float]:
        """Run once, and return the seconds of each step. One that this shape skips has none."""
        seconds = [0.0] * self._steps
        times = time_kernels(self._kernels, self._library.device)
        for at, taken in zip(self._picks, times, strict=True):
            seconds[self._choices[at].step] = taken
        return seconds

    def _tiles(self, symbols: Sequence[int], active: Sequence[int]) -> list[Tile | Strip | None]:
        tiles = self._usual.copy()
        if self._rule:
            best = self._rule.cycles(self._products).argmin(axis=1).tolist()
            for (at, listed), number in zip(self._lists.items(), best, strict=True):
                tiles[at] = listed[number]
        for at, tile in self._tuned.chosen(symbols, active):
            tiles[at] = tile
        return tiles

    def _widths(self) -> list[bool]:
        large = np.abs(self._sizes) >= NARROW_INDICES
        widths: list[bool] = np.logical_or.reduceat(large, self._starts).tolist()
        return widths

    def _foreseen(self) -> Iterator[tuple[_Choice, _Form]]:
        """What other shapes may pick. Without a range, wide indices wait until one needs them."""
        reach = max((choice.reach for choice in self._choices), default=0)
        ranged = reach <= self._library.device.largest_buffer  # or no load could reserve it
        for at, (choice, wide) in enumerate(zip(self._choices, self._widths(), strict=True)):
            work = choice.work
            if is_open(work.dispatch.when, *work.sizes):
                widths = {wide, wide or (ranged and choice.reach >= NARROW_INDICES)}
                tiles = (*work.tiling.tiles, *self._tuned.possible(at)) if work.tiling else (None,)
                yield from ((choice, (tile, width)) for tile in tiles for width in widths)

    def _build(self) -> None:
        picked = ((self._choices[at], form) for at, form in self._picks.items())
        wanted = dict.fromkeys([*picked, *self._unbuilt])
        distinct = [(choice, form) for choice, form in wanted if form not in choice.kernels]
        requests = [Request(choice.work, choice.words, *form) for choice, form in distinct]
        kernels = bind_kernels(requests, self._library)
        for (choice, form), kernel in zip(distinct, kernels, strict=True):
            choice.kernels[form] = kernel
        self._unbuilt = []
        self._queues.prepare()


def _choices(program: Program, memory: Mapping[str, Span]) -> Iterator[_Choice]:
    for number, step in enumerate(program.steps):
        menu, operands = step.data.kernel, [Operand.of(span) for span in step.data.spans(memory)]
        for dispatch in menu.dispatches:
            yield _Choice(number, Work(dispatch, menu.tiling, operands), menu.reach)
