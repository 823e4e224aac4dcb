"""The strategies that go on from greedy's plan with an exact search."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from moorage.errors import PlanError
from moorage.planning._buffers import Buffer, Offsets, align, claim_order, extent, lower_bound
from moorage.planning._errors import InfeasibleError, TimeLimitError
from moorage.planning._greedy import greedy
from moorage.planning._restarts import NoFit, Stretch
from moorage.planning._solver import INTERPRETED_WORK, WORK_PER_SECOND, Exhausted, Solver

TIME_LIMIT = 60.0
AUTO_WORK = 1_000_000_000


@dataclass(frozen=True)
class Search:
    """A strategy that `plan` also tells the capacity and the time limit."""

    exhaustive: bool

    def __call__(
        self, buffers: Sequence[Buffer], capacity: int | None = None, time_limit: float = TIME_LIMIT
    ) -> Offsets:
        offsets = greedy(buffers)
        size = extent(buffers, offsets)
        if capacity is not None and size > capacity:
            _fit(buffers, offsets, capacity, time_limit)
        elif self.exhaustive and capacity is None and buffers:
            _shrink(buffers, offsets, time_limit * WORK_PER_SECOND, time_limit)
        elif not self.exhaustive and (bound := lower_bound(buffers)) < size:
            work = AUTO_WORK if _is_worth_compiling(buffers, size, bound) else INTERPRETED_WORK
            with suppress(PlanError):  # the search cannot run here, and greedy's plan is valid
                _shrink(buffers, offsets, min(work, time_limit * WORK_PER_SECOND), math.inf)
        return offsets


def _is_worth_compiling(buffers: Sequence[Buffer], size: int, bound: int) -> bool:
    """Loading numba takes time and memory, which a little waste does not repay."""
    return size - bound > max(bound // 100, 100 * max(buffer.alignment for buffer in buffers))


def _fit(buffers: Sequence[Buffer], offsets: Offsets, capacity: int, time_limit: float) -> None:
    """Change `offsets` so that they stay within `capacity`."""
    try:
        with Solver(seconds=time_limit) as solver:
            stretches, patience = list(_stretches(buffers)), 64
            while not _squeeze(stretches, offsets, capacity, solver, patience):
                patience *= 2
    except NoFit:
        raise InfeasibleError(
            f"A plan within {capacity:,} bytes is impossible: the search ruled out every "
            f"arrangement. {extent(buffers, offsets):,} bytes are enough."
        ) from None
    except Exhausted:
        raise TimeLimitError(
            f"A plan within {capacity:,} bytes was not found in the time limit "
            f"of {time_limit:g} s, though one may exist. "
            f"Allow more time, or {extent(buffers, offsets):,} bytes."
        ) from None


def _shrink(buffers: Sequence[Buffer], offsets: Offsets, work: float, seconds: float) -> None:
    """Change `offsets` until no smaller plan exists or the budget is spent.

    Each round tries the bound and then bisects, and is twice as patient as the one before.
    """
    bound, patience = lower_bound(buffers), 3
    stretches, granularity = list(_stretches(buffers)), _granularity(buffers)
    with suppress(Exhausted), Solver(work, seconds) as solver:
        while bound < extent(buffers, offsets):
            target = untried = bound
            while untried < extent(buffers, offsets):
                try:
                    if not _squeeze(stretches, offsets, target, solver, patience):
                        untried = target + granularity
                except NoFit:
                    bound = untried = target + granularity
                target = _between(untried, extent(buffers, offsets), granularity)
            patience *= 2


def _squeeze(
    stretches: list[Stretch], offsets: Offsets, capacity: int, solver: Solver, patience: int
) -> bool:
    """Plan again each stretch that sticks out, and say whether all now fit."""
    fits = True
    for stretch in stretches:
        if extent(stretch.buffers, offsets) > capacity:
            found = stretch.fit(capacity, solver, patience)
            offsets.update(found or {})
            fits &= found is not None
    return fits


def _stretches(buffers: Sequence[Buffer]) -> Iterator[Stretch]:
    group: list[Buffer] = []
    end = 0
    for buffer in (buffers[index] for index in claim_order(buffers)):
        if group and buffer.lower >= end:
            yield Stretch(group)
            group = []
        end = max(end, buffer.upper) if group else buffer.upper
        group.append(buffer)
    yield Stretch(group)


def _granularity(buffers: Sequence[Buffer]) -> int:
    """A number that divides the size of any plan in which no buffer can move down."""
    granularity = math.gcd(*(buffer.size for buffer in buffers))
    if all(granularity % buffer.alignment == 0 for buffer in buffers):
        return granularity
    return math.gcd(granularity, *(buffer.alignment for buffer in buffers))


def _between(low: int, high: int, granularity: int) -> int:
    """A multiple of `granularity` in [low, high), near the middle and as round as can be.

    The search is much faster at a capacity that is a multiple of the buffers' alignment.
    """
    step = granularity << max(((high - low) // granularity).bit_length() - 2, 0)
    return max(low, align((low + high) // 2 - step + 1, step))
