"""List scheduling that stays on one backend for as long as any of its work is ready."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import TypeAlias

from moorage.compilation.placement import Target


class RuntimeWork(Enum):
    """Work that the runtime does itself."""

    ARITHMETIC = auto()
    """On shapes. It joins whichever run is under way."""
    BRANCH = auto()
    """An `If`. It is a run by itself, and waits until nothing else is ready."""


Lane: TypeAlias = Target | RuntimeWork
Sources: TypeAlias = Mapping[int, bool]
"""The units that one depends on, each with whether it must be in an earlier run."""


def order(lanes: Sequence[Lane], sources: Sequence[Sources]) -> list[list[int]]:
    """Units, by number, in runs of one lane. Each backend is tried first, for the fewest runs."""

    def calls(runs: list[list[int]]) -> int:
        return sum(any(not isinstance(lanes[unit], RuntimeWork) for unit in run) for run in runs)

    backends = dict.fromkeys(lane for lane in lanes if not isinstance(lane, RuntimeWork))
    tries = (list(_Frontier(lanes, sources).runs(first)) for first in backends or [None])
    return min(tries, key=calls)


class _Frontier:
    """The units that wait for nothing any more: a heap for each lane."""

    def __init__(self, lanes: Sequence[Lane], sources: Sequence[Sources]) -> None:
        self._lanes = lanes
        self._waits = [len(each) for each in sources]
        self._followers: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._ready: dict[Lane, list[int]] = defaultdict(list)
        for unit, each in enumerate(sources):
            for source, later in each.items():
                self._followers[source, later or lanes[source] is RuntimeWork.BRANCH].append(unit)
            if not each:
                self._ready[lanes[unit]].append(unit)

    def runs(self, first: Target | None) -> Iterator[list[int]]:
        backend = first if first and self._ready[first] else None
        while any(self._ready.values()):
            run = self._drain(RuntimeWork.ARITHMETIC)
            if backend := backend or self._earliest_backend():
                run += self._drain(RuntimeWork.ARITHMETIC, backend)
            run = run or [heapq.heappop(self._ready[RuntimeWork.BRANCH])]
            for unit in run:
                self._release(unit, later=True)
            yield run
            backend = None

    def _drain(self, *lanes: Lane) -> list[int]:
        """All that these lanes can do now. An earlier lane goes first."""
        heaps, done = [self._ready[lane] for lane in lanes], []
        while heap := next(filter(None, heaps), None):
            done.append(heapq.heappop(heap))
            self._release(done[-1], later=False)
        return done

    def _earliest_backend(self) -> Target | None:
        waiting = (
            lane for lane, heap in self._ready.items() if heap and not isinstance(lane, RuntimeWork)
        )
        return min(waiting, key=lambda target: self._ready[target][0], default=None)

    def _release(self, unit: int, *, later: bool) -> None:
        for follower in self._followers.get((unit, later), ()):
            self._waits[follower] -= 1
            if not self._waits[follower]:
                heapq.heappush(self._ready[self._lanes[follower]], follower)
