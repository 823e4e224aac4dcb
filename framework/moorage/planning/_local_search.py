"""Lowering a plan by placing again only the buffers around its highest point."""

import heapq
import random
from collections.abc import Sequence

from moorage.planning._buffers import Buffer
from moorage.planning._gaps import Interval, ListPacker

CIRCLES = 3
TRIES = 24


def lower_peak(
    buffers: Sequence[Buffer], packer: ListPacker, offsets: list[int], bound: int, budget: int
) -> list[int]:
    """Better offsets, for at most `budget` in the units of `Packer.cost`."""
    spans = [(offset, offset + b.size) for b, offset in zip(buffers, offsets, strict=True)]
    highest = [(-end, index) for index, (_, end) in enumerate(spans) if end > bound]
    heapq.heapify(highest)
    search = _LocalSearch(buffers, packer, spans, budget)
    while highest:
        depth, index = heapq.heappop(highest)
        if spans[index][1] != -depth:  # it has moved since
            continue
        moved = search.lower(index)
        if not moved:
            break
        for other in moved:
            if spans[other][1] > bound:
                heapq.heappush(highest, (-spans[other][1], other))
    return [start for start, _ in spans]


class _LocalSearch:
    """A plan that is being lowered, within a budget of work."""

    def __init__(
        self, buffers: Sequence[Buffer], packer: ListPacker, spans: list[Interval], budget: int
    ) -> None:
        self._buffers, self._packer, self._spans, self._budget = buffers, packer, spans, budget
        self._random = random.Random(0)

    def lower(self, top: int) -> list[int]:
        """Bring `top` down, moving ever wider circles of neighbours. Say which buffers moved."""
        group = [top]
        for _ in range(CIRCLES):
            around = {other for index in group for other in self._packer.neighbours[index]}
            group = sorted(around.union(group))
            if self._place_below(group, self._spans[top][1]):
                return group
        return []

    def _place_below(self, group: list[int], height: int) -> bool:
        spans = self._spans
        before = {index: spans[index] for index in group}
        cost = sum(12 + len(self._packer.neighbours[index]) for index in group)
        for attempt in range(min(TRIES, self._budget // cost)):
            self._budget -= cost
            if attempt % 4 == 0:
                group.sort(key=lambda i: -self._buffers[i].size * (0.5 + self._random.random()))
            else:
                group.sort(key=lambda index: spans[index][1] < height)
            self._packer.place(group, spans)
            if all(spans[index][1] < height for index in group):
                return True
        for index, span in before.items():
            spans[index] = span
        return False
