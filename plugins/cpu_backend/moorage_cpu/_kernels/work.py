"""How a launch is cut into items, and how its numbers reach the kernel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from moorage.plugins.compiler import Launch
from moorage.plugins.sizes import known, maximum, minimum, where
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.library import Kernel
from moorage_cpu._jit.scheduler import MAX_ITEMS
from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import FLOAT, INT32, Value

_THREAD_CYCLES = 6000
"""Less work than this does not pay for another thread."""
_ITEM_CYCLES = 3000
_ITEMS_PER_THREAD = 16


class Work(NamedTuple):
    """The first arguments of each launch. They are for the scheduler; the kernel gets the rest."""

    items: int
    width: int
    """How many threads may take part."""
    cycles: int
    """A rough estimate, on one core."""


@dataclass(frozen=True, slots=True)
class Processor:
    """What a launch is cut up for: an instruction set, and a number of threads."""

    target: Target
    threads: int

    def width(self, cycles: int) -> int:
        return maximum(1, minimum(self.threads, cycles // _THREAD_CYCLES))

    def pieces(self, cycles: int) -> int:
        """How many items keep the threads evenly busy, without being too small to pay."""
        width = self.width(cycles)
        return where(
            width == 1, 1, minimum(width * _ITEMS_PER_THREAD, maximum(cycles // _ITEM_CYCLES, 1))
        )

    def work(self, items: int, cycles: int) -> Work:
        return Work(items, where(items <= MAX_ITEMS, minimum(self.width(cycles), items), 1), cycles)

    def spread(self, units: int, cycles: int) -> tuple[Work, "Spread"]:
        """For a kernel whose work is `units` equal pieces, which it walks with `share`."""
        items = minimum(units, self.pieces(cycles))
        return self.work(items, cycles), Spread(units, items)


class Spread(NamedTuple):
    """A kernel's units of work, and the items that they are dealt into."""

    units: int
    items: int


def launch(
    kernel: Kernel,
    work: Work,
    buffers: Sequence[str],
    *records: Sequence[int],
    temporaries: Mapping[str, int] | None = None,
    in_place: tuple[str, ...] = (),
) -> Launch:
    return Launch(
        kernel=kernel,
        buffers=tuple(buffers),
        arguments=tuple(number for record in (work, *records) for number in record),
        temporaries=temporaries or {},
        in_place=in_place,
        label=type(kernel).__name__,
    )


def only_if(truth: object, launch: Launch) -> list[Launch]:
    """A launch for some shapes. For the others it has no items, so that all share one program."""
    if known(truth == 0):
        return []
    items, width, *rest = launch.arguments
    return [replace(launch, arguments=(where(truth, items, 0), where(truth, width, 1), *rest))]


def arguments(k: Builder, *records: type[NamedTuple]) -> Any:
    """In a kernel: the fields of the records that `launch` was given, as one object of values."""
    names = [name for record in records for name in record._fields]
    return SimpleNamespace(**{name: k.arguments[at] for at, name in enumerate(names)})


def float_bits(number: float) -> int:
    """A float32 as an argument, so that launches which differ only in it share their code."""
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


def from_bits(argument: Value) -> Value:
    """In a kernel: the float32 that `float_bits` was given."""
    return argument.convert("trunc", INT32).convert("bitcast", FLOAT)


def part(whole: Value, parts: Value, number: Value) -> tuple[Value, Value]:
    """The start and end of one of several parts, whose sizes differ by at most one."""
    return whole * number // parts, whole * (number + 1) // parts


@contextmanager
def share(k: Builder, spread: Any, *extents: Value) -> Iterator[list[Value]]:
    """Loop over this item's units, and yield each as a point of a grid."""
    with points(k, *part(spread.units, spread.items, k.item), *extents) as (_, point):
        yield point


@contextmanager
def points(
    k: Builder, start: Value, stop: Value, *extents: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over some points of a row-major grid, dividing only to find the first.

    `extents` leaves out that of the outermost axis. Yields a count from 0, and the point.
    """
    if not extents:
        with k.nonempty_loop(start, stop) as index:
            yield index - start, [index]
        return
    *outer, first = (Variable(index) for index in unravel(start, *extents))
    done, count = Variable(k.number(0)), stop - start
    # The last axis is a loop of its own, so that LLVM lifts out what depends only on the others.
    with k.repeat() as leave_if:
        row, before = [counter.value for counter in outer], done.value - first.value
        end = k.min(extents[-1], count - before)
        with k.nonempty_loop(first.value, end) as index:
            yield before + index, [*row, index]
        done.value, first.value = before + end, k.number(0)
        leave_if(done.value >= count)
        _advance(k, outer, extents[:-1])


def unravel(flat: Value, *extents: Value) -> list[Value]:
    """A flat index as a point. `extents` leaves out that of the outermost axis."""
    point: list[Value] = []
    for extent in reversed(extents):
        point.insert(0, flat % extent)
        flat = flat // extent
    return [flat, *point]


def _advance(k: Builder, counters: Sequence[Variable[Value]], extents: Sequence[Value]) -> None:
    last = counters[-1]
    last.value += 1
    if extents:
        with k.when(last.value.equals(extents[-1])):
            last.value = k.number(0)
            _advance(k, counters[:-1], extents[:-1])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
