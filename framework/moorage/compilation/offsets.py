"""Memory plans whose offsets are expressions, so that no run has to search for one.

A plan is searched for at one shape. What is kept of it is which buffer rests on which: a buffer's
offset is the highest end among those below it. That is a valid plan for every shape, but a tight
one only while the sizes keep their proportions. So a few such plans are made, at shapes that are
far apart, and each run takes the smallest.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from moorage.compilation.compiled import Lifetime
from moorage.planning import Plan
from moorage.symbolic import (
    Evaluator,
    bounds,
    fingerprint,
    maximum,
    minimum,
    symbols,
    where,
)

_MAX_WASTE = 1.08
"""A plan is added while some shape would take more than this many times its bound."""
_MAX_PLANS = 6
_TRIAL_SIZES = (1, 3, 8, 24, 64, 192, 512, 2048)
"""The values of each symbol at which the plans are tried."""
_MAX_TRIALS = 256
_LARGEST_TRIAL = 1 << 33

Names: TypeAlias = Sequence[str | None]
Search: TypeAlias = Callable[[Sequence[int]], Plan]
"""Plans the buffers, given a plain size for each."""


class Stacking(NamedTuple):
    """A plan for every shape. It counts in multiples of the alignment."""

    offsets: list[int]
    size: int


def as_planned(
    buffers: Sequence[Lifetime], sizes: Sequence[int], plan: Plan, unit: int
) -> Stacking:
    """A plan for the plain `sizes`, with its order and its gaps kept whatever the lifetimes."""
    starts = [plan.offsets[buffer.id] for buffer in buffers]
    by_end = sorted(range(len(buffers)), key=lambda at: starts[at] + sizes[at], reverse=True)
    offsets = [0] * len(buffers)
    floor = planned_floor = 0

    def above(start: int) -> int:
        nonlocal floor, planned_floor
        while by_end and (end := starts[by_end[-1]] + sizes[by_end[-1]]) <= start:
            below = by_end.pop()
            floor, planned_floor = maximum(floor, offsets[below] + buffers[below].size // unit), end
        return floor - (planned_floor - start) // unit

    for at in sorted(range(len(buffers)), key=starts.__getitem__):
        offsets[at] = above(starts[at])
    return Stacking(offsets, above(plan.size))


def tightest(
    buffers: Sequence[Lifetime],
    first: Plan,
    search: Search,
    unit: int,
    example: Sequence[int],
    names: Names,
) -> Stacking:
    """The least of several stackings, for each shape. One of them is that of `first`."""
    stackings = [compacted(buffers, first, unit)]
    trials = list(_trials(buffers, example, names))
    wastes = [math.inf] * len(trials)
    while trials and len(stackings) < _MAX_PLANS:
        size = Evaluator([stackings[-1].size])
        latest = (unit * size(trial.symbols)[0] / trial.bound for trial in trials)
        wastes = list(map(min, wastes, latest))
        if max(wastes) <= _MAX_WASTE:
            break
        worst = wastes.index(max(wastes))
        wastes[worst] = 0  # even if its own plan is no better
        stackings.append(compacted(buffers, search(trials[worst].sizes), unit))
    best = stackings[0]
    for other in stackings[1:]:
        smaller = other.size < best.size
        pairs = zip(other.offsets, best.offsets, strict=True)
        best = Stacking([where(smaller, *pair) for pair in pairs], minimum(other.size, best.size))
    return best


def compacted(buffers: Sequence[Lifetime], plan: Plan, unit: int) -> Stacking:
    """Each buffer in the plan's order, dropped onto those that are in use with it."""
    skyline = [0] * max(buffer.upper for buffer in buffers)
    offsets = [0] * len(buffers)
    for at in sorted(range(len(buffers)), key=lambda at: plan.offsets[buffers[at].id]):
        _, lower, upper, size = buffers[at]
        offsets[at] = _highest(skyline[lower:upper])
        skyline[lower:upper] = [offsets[at] + size // unit] * (upper - lower)
    return Stacking(offsets, _highest(skyline))


def _highest(heights: Sequence[int]) -> int:
    distinct = dict(zip(map(id, heights), heights, strict=True)).values()
    by_name = {repr(height): height for height in distinct}
    return maximum(*(by_name[name] for name in sorted(by_name)))


class _Trial(NamedTuple):
    """One shape at which plans are compared: its buffers' sizes, and their lower bound."""

    symbols: Sequence[int]
    sizes: Sequence[int]
    bound: int


def _trials(buffers: Sequence[Lifetime], example: Sequence[int], names: Names) -> Iterator[_Trial]:
    """Shapes all over the domain. They need not be valid, as only their proportions count."""
    distinct = {fingerprint(buffer.size): buffer.size for buffer in buffers}
    numbers = {key: number for number, key in enumerate(distinct)}
    kinds = [numbers[fingerprint(buffer.size)] for buffer in buffers]
    changes = np.zeros((max(buffer.upper for buffer in buffers) + 1, len(distinct)), np.int64)
    for buffer, kind in zip(buffers, kinds, strict=True):
        changes[buffer.lower, kind] += 1
        changes[buffer.upper, kind] -= 1
    in_use = changes.cumsum(axis=0)
    evaluate = Evaluator(distinct.values())
    for point in _grid(evaluate.symbols, example, names):
        try:
            sizes = evaluate(point)
        except ArithmeticError:
            continue
        if min(sizes) >= 0 and 0 < max(sizes) < _LARGEST_TRIAL:
            yield _Trial(point, [sizes[kind] for kind in kinds], int((in_use @ sizes).max()))


def _grid(moving: frozenset[int], example: Sequence[int], names: Names) -> Iterator[list[int]]:
    """Symbols of one name move together, as they do in real inputs."""
    groups: dict[str | int, list[int]] = {}
    for number in sorted(moving):
        groups.setdefault(names[number] or number, []).append(number)
    every, generator = symbols(), random.Random(0)
    limits = (bounds(every[first]) for first, *_ in groups.values())
    choices = [sorted({min(max(size, low), high) for size in _TRIAL_SIZES}) for low, high in limits]
    drawn = ([generator.choice(sizes) for sizes in choices] for _ in range(_MAX_TRIALS))
    few = math.prod(map(len, choices)) <= _MAX_TRIALS
    for values in itertools.product(*choices) if few else drawn:
        chosen = {n: v for numbers, v in zip(groups.values(), values, strict=True) for n in numbers}
        yield [chosen.get(number, value) for number, value in enumerate(example)]
