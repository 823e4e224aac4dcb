"""The order in which a program's kernels are launched, where some of its steps repeat.

The host queues each turn's kernels. It waits for the device only to read a loop's condition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moorage.plugins import Step
from moorage.plugins.compiler import Again, Repeat

_LONGEST_BATCH = 2048
"""A driver holds memory for each launch that it has queued, and Ctrl-C must get its chance."""


class _Loop(NamedTuple):
    """A branch of the tree: steps that repeat."""

    step: int
    """The number of its `Repeat`."""
    conditional: bool
    body: list[int | _Loop]


class LoopTree:
    """A program's steps, as the tree that its loops make of them."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.repeats = {at: s.data for at, s in enumerate(steps) if isinstance(s.data, Repeat)}
        self._items: list[int | _Loop] = []
        bodies = [self._items]
        for at, step in enumerate(steps):
            if isinstance(step.data, Again):
                bodies.pop()
            elif at in self.repeats:
                bodies[-1].append(loop := _Loop(at, step.data.condition is not None, []))
                bodies.append(loop.body)
            else:
                bodies[-1].append(at)

    def batches(
        self, counts: Mapping[int, int], goes_on: Callable[[int], bool]
    ) -> Iterator[list[int]]:
        """The steps to launch, by number. A batch must be done before the next is asked for.

        `counts` has each loop's, and `goes_on` reads its condition, by the number of its `Repeat`.
        """
        batch: list[int] = []

        def walk(items: Sequence[int | _Loop]) -> Iterator[list[int]]:
            nonlocal batch
            for item in items:
                if isinstance(item, int):
                    batch.append(item)
                    continue
                for _ in range(counts[item.step]):
                    if item.conditional or len(batch) >= _LONGEST_BATCH:
                        yield batch
                        batch = []
                    if item.conditional and not goes_on(item.step):
                        break
                    yield from walk(item.body)

        yield from walk(self._items)
        yield batch
