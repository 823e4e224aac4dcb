"""The best of several quick placements."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from moorage.planning._best_fit import best_fit
from moorage.planning._buffers import Buffer, Offsets, by_id, lower_bound
from moorage.planning._classic import largest_first
from moorage.planning._gaps import ListPacker, Packer, packer_for
from moorage.planning._local_search import lower_peak

# In the units of `Packer.cost`.
FIRST_PASS_BUDGET = 40_000_000
PASSES_BUDGET = 600_000
LOCAL_SEARCH_BUDGET = 100_000
REPAIRS = 8


def greedy(buffers: Sequence[Buffer]) -> Offsets:
    """Try several orders, stopping early at the lower bound, and improve the best plan."""
    packer, bound = packer_for(buffers), lower_bound(buffers)
    best, least = [], math.inf
    for offsets in _attempts(buffers, packer, bound):
        if (size := max(_ends(buffers, offsets), default=0)) < least:
            best, least = offsets, size
        if least == bound:
            break
    if least > bound and isinstance(packer, ListPacker):
        best = lower_peak(buffers, packer, best, bound, LOCAL_SEARCH_BUDGET + packer.cost // 4)
    return by_id(buffers, best)


def _attempts(buffers: Sequence[Buffer], packer: Packer, bound: int) -> Iterator[list[int]]:
    if packer.cost <= FIRST_PASS_BUDGET:
        yield from islice(_passes(buffers, packer, bound), PASSES_BUDGET // (packer.cost + 1) or 1)
    if not isinstance(packer, ListPacker) or packer.cost > FIRST_PASS_BUDGET:
        yield best_fit(buffers)


def _passes(buffers: Sequence[Buffer], packer: Packer, bound: int) -> Iterator[list[int]]:
    for order in _orders(buffers):
        for _ in range(REPAIRS):
            offsets = packer.pack(order)
            yield offsets
            # Those that stick out choose first next time.
            fits = [end <= bound for end in _ends(buffers, offsets)]
            order.sort(key=fits.__getitem__)


def _orders(buffers: Sequence[Buffer]) -> Iterator[list[int]]:
    yield largest_first(buffers)
    lifetimes = [buffer.upper - buffer.lower for buffer in buffers]
    yield sorted(largest_first(buffers), key=lambda index: -lifetimes[index])
    yield sorted(largest_first(buffers), key=lambda index: -lifetimes[index] * buffers[index].size)
    yield sorted(largest_first(buffers), key=lambda index: buffers[index].lower)


def _ends(buffers: Sequence[Buffer], offsets: list[int]) -> list[int]:
    return [offset + buffer.size for buffer, offset in zip(buffers, offsets, strict=True)]
