"""Many short searches in different orders, since the time of one varies by orders of magnitude."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import count, cycle

import numpy as np

from moorage.errors import PlanError
from moorage.planning._buffers import Buffer, Offsets, align, by_id, count_overlaps, sections
from moorage.planning._gaps import fits_int64, packer_for
from moorage.planning._kernel import FREE, IMPOSSIBLE, SOLVED
from moorage.planning._solver import Exhausted, Solver
from moorage.planning._state import SearchState, blank

MAX_OVERLAPS = 5_000_000
BUFFER_WORK = 16  # what each buffer adds to a step, beside its sections
NOISES = (0.2, 1.0, 1.0)  # how far the weights behind an order are shaken, round by round
MEMORY = 0.8  # the share of its failures that a section keeps from one run to the next


class NoFit(Exception):
    """It is proven that the buffers do not fit."""


class Stretch:
    """Buffers, sorted by `lower`, that overlap no buffer outside the group."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers
        self._random = random.Random(0)

    def fit(self, capacity: int, solver: Solver, patience: float = math.inf) -> Offsets | None:
        """A plan within `capacity`, or None if `patience` times the shortest run finds none."""
        if not solver.affords(BUFFER_WORK * len(self.buffers) ** 2):  # not even a step for each
            raise Exhausted
        state, unit = self._state(capacity)
        step_work = int((state.stop - state.first).sum()) + BUFFER_WORK * len(self.buffers)
        for length, rank in zip(_run_lengths(), self._ranks(state), strict=False):
            if (patience := patience - length) < 0:
                break
            _restart(state, rank, capacity // unit)
            outcome = solver.run(state, length * (2 * len(self.buffers) + 100), step_work)
            if outcome == IMPOSSIBLE:
                raise NoFit
            if outcome == SOLVED:
                # Some buffers hang from the ceiling. Placed again from the bottom, none rises.
                order = np.argsort(state.offset, kind="stable").tolist()
                return by_id(self.buffers, packer_for(self.buffers).pack(order))
        return None

    def _state(self, capacity: int) -> tuple[SearchState, int]:
        """The problem for the kernel, and the bytes in its unit of size."""
        overlaps = count_overlaps(self.buffers)
        if overlaps > MAX_OVERLAPS or not fits_int64(self.buffers):
            raise PlanError(
                f"The search takes at most {MAX_OVERLAPS:,} pairs of buffers in use together, and "
                "2**61 bytes in all. Use the strategy 'greedy'."
            )
        first, stop = sections(self.buffers)
        alignments = [buffer.alignment for buffer in self.buffers]
        # No buffer can use another's padding up to a boundary that all of them, and the end, keep.
        boundary = math.gcd(capacity, *alignments)
        sizes = [align(buffer.size, boundary) for buffer in self.buffers]
        unit = math.gcd(*sizes)
        aligned = all(unit % alignment == 0 for alignment in alignments)
        unit = unit if aligned else 1
        state = blank(len(sizes), max(stop), overlaps, aligned)
        state.first[:], state.stop[:] = first, stop
        state.size[:] = [size // unit for size in sizes]
        state.alignment[:] = 1 if aligned else alignments
        kinds: dict[tuple[int, ...], int] = {}
        for index, alignment in enumerate(state.alignment.tolist()):
            swaps = state.size[index] % alignment == 0
            key = (first[index], stop[index], alignment) if swaps else (index,)
            state.kind[index] = kinds.setdefault(key, index)
        return state, unit

    def _ranks(self, state: SearchState) -> Iterator[list[int]]:
        """Orders without end: by length in sections or in steps, by either area, and by size."""
        spans = (state.stop - state.first).astype(float)
        lifetimes = np.array([buffer.upper - buffer.lower for buffer in self.buffers], float)
        sizes = np.array([buffer.size for buffer in self.buffers], float)
        for noise in cycle(NOISES):
            for weights in (spans, lifetimes * sizes, sizes, lifetimes, spans * sizes):
                shaken = weights * [1 + noise * self._random.random() for _ in weights]
                yield np.argsort(np.argsort(-shaken, kind="stable")).tolist()


def _run_lengths() -> Iterator[int]:
    """Luby's sequence, 1 1 2 1 1 2 4 ..., each term three times so that it meets several orders."""
    for number in count(1):
        for power in range((number & -number).bit_length()):
            yield from [1 << power] * 3


def _restart(state: SearchState, rank: list[int], ceiling: int) -> None:
    state.rank[:] = rank
    state.status[:] = FREE
    state.offset[:] = state.registers[:] = 0
    state.ceiling[:] = ceiling
    state.failures[:] = 1 + MEMORY * (state.failures - 1)
