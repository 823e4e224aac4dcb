"""Placing buffers one by one, each in the lowest gap among those that it lives beside."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from moorage._progress import progress
from moorage.planning._buffers import LARGEST, Buffer, claim_order, count_overlaps, sections

# With more overlaps than this for each buffer, NumPy's scan beats Python's lists.
CROWDED = 40
REPORT_ABOVE = 20_000

Interval: TypeAlias = tuple[int, int]
UNPLACED: Interval = (0, 0)


class Packer(Protocol):
    """A way to place one set of buffers in any order."""

    cost: int
    """Roughly the time of one `pack`, in visits to a neighbour."""

    def pack(self, order: Sequence[int]) -> list[int]:
        """The offset of each buffer, when they are placed in this order of their indices."""


def packer_for(buffers: Sequence[Buffer]) -> Packer:
    overlaps = count_overlaps(buffers)
    if overlaps > CROWDED * len(buffers) and fits_int64(buffers):
        return ScanPacker(buffers, overlaps)
    return ListPacker(buffers, overlaps)


def fits_int64(buffers: Sequence[Buffer]) -> bool:
    """Whether any sum of two addresses does."""
    return sum(buffer.size + buffer.alignment for buffer in buffers) < LARGEST // 4


class ListPacker:
    """Keeps a list of neighbours for each buffer."""

    def __init__(self, buffers: Sequence[Buffer], overlaps: int) -> None:
        self.cost = 8 * len(buffers) + 2 * overlaps
        self._buffers = buffers
        self.neighbours: list[list[int]] = [[] for _ in buffers]
        live: list[int] = []
        for index in claim_order(buffers):
            now = buffers[index].lower
            live = [other for other in live if buffers[other].upper > now]
            for other in live:
                self.neighbours[other].append(index)
            self.neighbours[index] += live
            live.append(index)

    def pack(self, order: Sequence[int]) -> list[int]:
        spans = [UNPLACED] * len(self._buffers)
        self.place(order, spans)
        return [start for start, _ in spans]

    def place(self, order: Sequence[int], spans: list[Interval]) -> None:
        """Give new addresses to these buffers, around those that the others have in `spans`."""
        for index in order:
            spans[index] = UNPLACED
        for index in order:
            size, alignment, offset = self._buffers[index].size, self._buffers[index].alignment, 0
            for start, end in sorted([spans[other] for other in self.neighbours[index]]):
                if offset + size <= start:
                    break
                if end > offset:
                    offset = end + -end % alignment
            spans[index] = (offset, offset + size)


class ScanPacker:
    """Looks through all placed buffers each time, so memory stays linear however many overlap."""

    def __init__(self, buffers: Sequence[Buffer], overlaps: int) -> None:
        self.cost = 200 * len(buffers) + overlaps // 4 + len(buffers) ** 2 // 400
        self._buffers = buffers

    def pack(self, order: Sequence[int]) -> list[int]:
        lowers, uppers = np.array(sections(self._buffers), np.int32).take(order, axis=1)
        starts, ends = np.zeros((2, len(order)), np.int64)
        offsets = [0] * len(order)
        for done, index in _reporting(order):
            buffer = self._buffers[index]
            beside = np.flatnonzero((lowers[:done] < uppers[done]) & (uppers[:done] > lowers[done]))
            # Sorted apart, the k-th end and the next start bound a gap whenever they leave room.
            bottoms = np.concatenate([[0], np.sort(ends[beside])])
            tops = np.concatenate([np.sort(starts[beside]), [LARGEST]])
            bottoms += -bottoms % buffer.alignment
            offsets[index] = int(bottoms[np.argmax(tops - bottoms >= buffer.size)])
            starts[done], ends[done] = offsets[index], offsets[index] + buffer.size
        return offsets


def _reporting(order: Sequence[int]) -> Iterator[tuple[int, int]]:
    for done, index in enumerate(order):
        yield done, index
        if len(order) > REPORT_ABOVE and (done % 1000 == 0 or done + 1 == len(order)):
            progress("Placing buffers", done + 1, len(order))
