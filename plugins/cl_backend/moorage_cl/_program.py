"""A program with its memory. A new shape picks a kernel for each step, and rewrites numbers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from moorage.memory import Span
from moorage.plugins import Program
from moorage.plugins.compiler import Launch
from moorage.plugins.sizes import Evaluator
from moorage_cl._binding import Operand, Request, Work, bind_kernels
from moorage_cl._device import refuse_fork
from moorage_cl._dispatch import NARROW_INDICES, groups_for, is_open
from moorage_cl._driver import Kernel
from moorage_cl._library import KernelLibrary
from moorage_cl._loops import LoopTree
from moorage_cl._queues import Queues, time_kernels
from moorage_cl._ranking import TileRule
from moorage_cl._tiles import TILES, AnyTile
from moorage_cl._tuner import TunedTiles, Tuner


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
class _Candidate:
    """One dispatch of one step's menu."""

    step: int
    work: Work
    reach: int
    tiles: list[AnyTile | None]
    """The menu's, and then tuned ones. A kernel that is no product has a lone None."""
    words: NDArray[np.int64] = field(init=False)

    def number(self, tile: AnyTile) -> int:
        if tile not in self.tiles:
            self.tiles.append(tile)
        return self.tiles.index(tile)


class BoundProgram:
    """Calling it runs the program, for the shape that it was last `resized` to."""

    def __init__(
        self,
        program: Program,
        memory: Mapping[str, Span],
        library: KernelLibrary,
        queues: Queues,
        tuner: Tuner,
        tuning: str,
    ) -> None:
        self._library, self._queues, self._steps = library, queues, len(program.steps)
        self._candidates = list(_candidates(program, memory))
        works = [candidate.work for candidate in self._candidates]
        self._status = program.data.status
        self._status_span = memory[self._status.buffer] if self._status else None
        self._loop_tree = LoopTree(program.steps)
        repeats = self._loop_tree.repeats
        self._conditions = {at: memory[r.condition] for at, r in repeats.items() if r.condition}
        self._tuned = TunedTiles(tuner, works, tuning)

        tilings = {at: work.tiling for at, work in enumerate(works) if work.tiling}
        lists = {at: each.tiles for at, each in tilings.items() if len(each.tiles) > 1}
        self._ruled = np.array(list(lists), np.intp)
        self._rule = TileRule(list(lists.values()), library.device.limits) if lists else None

        sizes = [work.sizes for work in works]
        self._numbers = _Numbers(
            [
                [n for work in works for n in (work.dispatch.when, *work.dispatch.extent)],
                [size for at in lists for size in tilings[at].sizes],
                [size for each in sizes for size in each],
                [self._status_span.offset if self._status_span else 0],
                [repeat.count for repeat in repeats.values()],
                [span.offset for span in self._conditions.values()],
                *(work.words for work in works),
            ]
        )
        grids, products, self._sizes, self._status_offset, *rest = self._numbers.rows
        self._counts, self._condition_offsets, *words = rest
        self._grids, self._products = grids.reshape(-1, 4), products.reshape(-1, 4)
        self._starts = np.cumsum([0, *map(len, sizes)])[:-1]
        for candidate, own in zip(self._candidates, words, strict=True):
            candidate.words = own

        # By choice, tile, and whether indices are wide. A share of 0 marks what is not built.
        self._built = np.empty((len(works), len(TILES), 2), object)
        self._shares = np.zeros((*self._built.shape, 2), np.int64)
        self._unbuilt = list(self._foreseen())
        self._picks: tuple[NDArray[np.intp], ...] = ()
        """The present shape's launches, as an index into `_built`."""
        self._kernels: list[Kernel] = []

    def resized(self, symbols: Sequence[int]) -> Self:
        """The first call builds the kernels of every shape that can be foreseen."""
        refuse_fork()
        self._numbers.fill(symbols)
        active = np.flatnonzero(self._grids.all(axis=1))
        picks = self._picks = active, self._tiles(symbols, active)[active], self._widths()[active]
        if self._unbuilt or not self._shares[picks].all():
            self._build()
        self._kernels = self._built[picks].tolist()
        counts = groups_for(self._grids[active, 1:].T, self._shares[picks].T).tolist()
        for kernel, groups in zip(self._kernels, counts, strict=True):
            kernel.resize(groups)
        return self

    def __call__(self) -> None:
        if self._loop_tree.repeats:
            for _, kernels in self._batches():
                self._queues.run(kernels)
        else:
            self._queues.run(self._kernels)
        if self._status_span:
            word = np.zeros(1, np.int32)
            self._status_span.region.read(int(self._status_offset[0]), word.view(np.uint8))
            self._status.check(int(word[0]))

    def profile(self) -> list[float]:
        """Run once, and return the seconds of each step. One that this shape skips has none."""
        seconds = [0.0] * self._steps
        for steps, kernels in self._batches():
            for step, taken in zip(steps, time_kernels(kernels, self._library.device), strict=True):
                seconds[step] += taken
        return seconds

    def _batches(self) -> Iterator[tuple[list[int], list[Kernel]]]:
        """Kernels to launch together, with the numbers of their steps."""
        active = (self._candidates[at].step for at in self._picks[0])
        kernels = dict(zip(active, self._kernels, strict=True))
        counts = dict(zip(self._loop_tree.repeats, self._counts.tolist(), strict=True))
        offsets = dict(zip(self._conditions, self._condition_offsets.tolist(), strict=True))

        def goes_on(loop: int) -> bool:
            truth = np.zeros(1, np.uint8)
            self._conditions[loop].region.read(offsets[loop], truth)
            return bool(truth[0])

        for batch in self._loop_tree.batches(counts, goes_on):
            steps = [step for step in batch if step in kernels]
            yield steps, [kernels[step] for step in steps]

    def _tiles(self, symbols: Sequence[int], active: NDArray[np.intp]) -> NDArray[np.intp]:
        """For each choice, the number of its tile."""
        tiles = np.zeros(len(self._candidates), np.intp)
        if self._rule:
            tiles[self._ruled] = self._rule.cycles(self._products).argmin(axis=1)
        for at, tile in self._tuned.chosen(symbols, active):
            tiles[at] = self._candidates[at].number(tile)
        return tiles

    def _widths(self) -> NDArray[np.intp]:
        """For each choice, 1 if it needs wide indices."""
        large = np.abs(self._sizes) >= NARROW_INDICES
        return np.logical_or.reduceat(large, self._starts).astype(np.intp)

    def _foreseen(self) -> Iterator[tuple[int, int, int]]:
        """What other shapes may pick. Without a range, wide indices wait until one needs them."""
        reach = max((candidate.reach for candidate in self._candidates), default=0)
        ranged = reach <= self._library.device.largest_buffer  # or no load could reserve it
        for at, (candidate, wide) in enumerate(zip(self._candidates, self._widths(), strict=True)):
            if is_open(candidate.work.dispatch.when, *candidate.work.sizes):
                for tile in self._tuned.possible(at):
                    candidate.number(tile)
                widths = {int(wide), int(wide or (ranged and candidate.reach >= NARROW_INDICES))}
                yield from itertools.product([at], range(len(candidate.tiles)), widths)

    def _build(self) -> None:
        wanted = dict.fromkeys([*zip(*self._picks, strict=True), *self._unbuilt])
        missing = [key for key in wanted if not self._shares[key].all()]
        requests = []
        for at, tile, wide in missing:
            candidate = self._candidates[at]
            requests.append(
                Request(candidate.work, candidate.words, candidate.tiles[tile], bool(wide))
            )
        for key, kernel in zip(missing, bind_kernels(requests, self._library), strict=True):
            self._built[key], self._shares[key] = kernel, kernel.share
        self._unbuilt = []
        self._queues.prepare()


def _candidates(program: Program, memory: Mapping[str, Span]) -> Iterator[_Candidate]:
    for number, step in enumerate(program.steps):
        if not isinstance(step.data, Launch):
            continue
        menu, operands = step.data.kernel, [Operand.of(span) for span in step.data.spans(memory)]
        tiles = menu.tiling.tiles if menu.tiling else (None,)
        for dispatch in menu.dispatches:
            yield _Candidate(number, Work(dispatch, menu.tiling, operands), menu.reach, list(tiles))
