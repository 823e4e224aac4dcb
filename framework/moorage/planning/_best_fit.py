"""A best-fit heap run through time: near-linear however many buffers are in use at once."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from moorage.planning._buffers import Buffer, align, events


def best_fit(buffers: Sequence[Buffer]) -> list[int]:
    heap = _Heap()
    offsets = [0] * len(buffers)
    for is_claim, index in events(buffers):
        if is_claim:
            offsets[index] = heap.claim(buffers[index].size, buffers[index].alignment)
        else:
            heap.release(offsets[index], offsets[index] + buffers[index].size)
    return offsets


class _Heap:
    """The holes below `_top`, by size and by either edge."""

    def __init__(self) -> None:
        self._top = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def claim(self, size: int, alignment: int) -> int:
        start, end = self._take(size, alignment)
        offset = align(start, alignment)
        self._add(start, offset)
        self._add(offset + size, end)
        return offset

    def release(self, start: int, end: int) -> None:
        if start in self._start_of:
            start, _ = self._remove(self._start_of[start])
        if end in self._end_of:
            _, end = self._remove(end)
        if end == self._top:
            self._top = start
        else:
            self._add(start, end)

    def _take(self, size: int, alignment: int) -> tuple[int, int]:
        """The smallest hole if it is aligned, else one with room for any padding, else the top."""
        for wanted in (size, size + alignment - 1):
            position = bisect_left(self._by_size, (wanted, 0))
            if position < len(self._by_size):
                length, start = self._by_size[position]
                if align(start, alignment) + size <= start + length:
                    return self._remove(start)
        start, self._top = self._top, align(self._top, alignment) + size
        return start, self._top

    def _add(self, start: int, end: int) -> None:
        if start < end:
            insort(self._by_size, (end - start, start))
            self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return start, end
