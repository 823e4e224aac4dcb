"""The classic planners, which answer as those of ONE and the Arm Compute Library do."""

import math
from collections.abc import Sequence

from moorage.planning._buffers import Buffer, Offsets, align, by_id, claim_order, events
from moorage.planning._gaps import packer_for


def bump(buffers: Sequence[Buffer]) -> Offsets:
    """One buffer after another, with no reuse."""
    return _end_to_end([[buffers[index]] for index in claim_order(buffers)])


def first_fit(buffers: Sequence[Buffer]) -> Offsets:
    """Each buffer, as it starts, takes the lowest gap."""
    return by_id(buffers, packer_for(buffers).pack(claim_order(buffers)))


def wic(buffers: Sequence[Buffer]) -> Offsets:
    """Weighted interval colouring: each buffer, largest first, takes the lowest gap."""
    return by_id(buffers, packer_for(buffers).pack(largest_first(buffers)))


def blob(buffers: Sequence[Buffer]) -> Offsets:
    """Each buffer takes the blob freed last. A blob is as large as its largest owner."""
    blobs: list[list[Buffer]] = []
    free: list[list[Buffer]] = []
    held: dict[int, list[Buffer]] = {}
    for is_claim, index in events(buffers):
        if not is_claim:
            free.append(held.pop(index))
            continue
        if not free:
            blobs.append([])
            free.append(blobs[-1])
        held[index] = free.pop()
        held[index].append(buffers[index])
    return _end_to_end(sorted(blobs, key=_largest, reverse=True))


def largest_first(buffers: Sequence[Buffer]) -> list[int]:
    return sorted(claim_order(buffers), key=lambda index: -buffers[index].size)


def _largest(owners: list[Buffer]) -> int:
    return max(owner.size for owner in owners)


def _end_to_end(blobs: list[list[Buffer]]) -> Offsets:
    offsets: Offsets = {}
    end = 0
    for owners in blobs:
        start = align(end, math.lcm(*(owner.alignment for owner in owners)))
        offsets.update((owner.id, start) for owner in owners)
        end = start + _largest(owners)
    return offsets
