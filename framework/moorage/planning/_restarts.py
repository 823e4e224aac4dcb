"""Many short searches in different orders, since the time of one varies by orders of magnitude."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from moorage.planning._buffers import Buffer, Offsets, align, by_id, count_overlaps, sections
from moorage.planning._engine import Engine
from moorage.planning._gaps import packer_for
from moorage.planning._kernel import FREE, IMPOSSIBLE, SOLVED
from moorage.planning._state import State, blank

NOISE = 0.2  # how far each weight in an order is shaken
MEMORY = 0.9  # the share of its failures that a section keeps from one run to the next


class NoFit(Exception):
    """It is proven that the buffers do not fit."""


class Stretch:
    """Buffers, sorted by `lower`, that overlap no buffer outside the group."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers
        self.overlaps = count_overlaps(buffers)
        self._first, self._stop = sections(buffers)
        self._step_work = sum(self._stop) - sum(self._first) + 16 * len(buffers)
        self._random = random.Random(0)

    @property
    def least_work(self) -> int:
        """What a search takes if it never has to turn back."""
        return self._step_work * len(self.buffers)

    def fit(self, capacity: int, engine: Engine, patience: float = math.inf) -> Offsets | None:
        """A plan within `capacity`, or None if `patience` times the shortest run finds none."""
        state, unit = self._state(capacity)
        for length, rank in zip(_run_lengths(), self._ranks(), strict=False):
            if (patience := patience - length) < 0:
                break
            _restart(state, rank, capacity // unit)
            outcome = engine.run(state, length * (2 * len(self.buffers) + 100), self._step_work)
            if outcome == IMPOSSIBLE:
                raise NoFit
            if outcome == SOLVED:
                # Some buffers hang from the ceiling. Placed again from the bottom, none rises.
                order = np.argsort(state.offset, kind="stable").tolist()
                return by_id(self.buffers, packer_for(self.buffers).pack(order))
        return None

    def _state(self, capacity: int) -> tuple[State, int]:
        """The problem for the kernel, and the bytes in its unit of size."""
        alignments = [buffer.alignment for buffer in self.buffers]
        # No buffer can use another's padding up to a boundary that all of them, and the end, keep.
        boundary = math.gcd(capacity, *alignments)
        sizes = [align(buffer.size, boundary) for buffer in self.buffers]
        unit = math.gcd(*sizes)
        aligned = all(unit % alignment == 0 for alignment in alignments)
        unit = unit if aligned else 1
        state = blank(len(sizes), max(self._stop), self.overlaps, aligned)
        state.first[:], state.stop[:] = self._first, self._stop
        state.size[:] = [size // unit for size in sizes]
        state.alignment[:] = 1 if aligned else alignments
        kinds: dict[tuple[int, ...], int] = {}
        for index, alignment in enumerate(state.alignment.tolist()):
            swaps = state.size[index] % alignment == 0
            key = (self._first[index], self._stop[index], alignment) if swaps else (index,)
            state.kind[index] = kinds.setdefault(key, index)
        return state, unit

    def _ranks(self) -> Iterator[list[int]]:
        """Orders without end: the longest first, the largest in area, the largest in size."""
        spans = [stop - first for first, stop in zip(self._first, self._stop, strict=True)]
        sizes = [buffer.size for buffer in self.buffers]
        areas = [buffer.size * (buffer.upper - buffer.lower) for buffer in self.buffers]
        while True:
            for weights in (spans, areas, sizes):
                shaken = [weight * (1 + NOISE * self._random.random()) for weight in weights]
                yield np.argsort(np.argsort(shaken, kind="stable")[::-1]).tolist()


def _run_lengths() -> Iterator[int]:
    """Luby's sequence, 1 1 2 1 1 2 4 ..., each term three times: once for each kind of order."""
    for number in count(1):
        for power in range((number & -number).bit_length()):
            yield from [1 << power] * 3


def _restart(state: State, rank: list[int], ceiling: int) -> None:
    state.rank[:] = rank
    state.status[:] = FREE
    state.offset[:] = state.registers[:] = 0
    state.ceiling[:] = ceiling
    state.failures[:] = 1 + MEMORY * (state.failures - 1)
