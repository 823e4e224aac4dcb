"""The best of several quick placements."""

from collections.abc import Iterator, Sequence
from itertools import islice

from moorage.planning._best_fit import best_fit
from moorage.planning._buffers import Buffer, Offsets, by_id, lower_bound
from moorage.planning._classic import largest_first
from moorage.planning._gaps import Packer, packer_for

# In the units of `Packer.cost`: what all passes may take together, and what the first may.
BUDGET = 6_000_000
FIRST_PASS_BUDGET = 40_000_000
REPAIRS = 8


def greedy(buffers: Sequence[Buffer]) -> Offsets:
    """Try several orders, mending each a few times, and stop early at the lower bound."""
    bound = lower_bound(buffers)
    best: tuple[int, list[int]] | None = None
    for offsets in _attempts(buffers, bound):
        size = max(_ends(buffers, offsets), default=0)
        if best is None or size < best[0]:
            best = (size, offsets)
        if size == bound:
            break
    assert best is not None
    return by_id(buffers, best[1])


def _attempts(buffers: Sequence[Buffer], bound: int) -> Iterator[list[int]]:
    packer = packer_for(buffers)
    if packer.cost <= FIRST_PASS_BUDGET:
        yield from islice(_passes(buffers, packer, bound), BUDGET // (packer.cost + 1) or 1)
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
