"""What the search kernel works on: flat arrays, so that numba can compile it."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]

REASON_BYTES = 32 << 20


class SearchState(NamedTuple):
    """The search's arrays. Time is cut into sections. Buffers are sorted by their first section."""

    # For each buffer: the problem.
    first: NDArray[np.uint32]  # unsigned, so that loops over sections vectorise
    stop: NDArray[np.uint32]
    size: Integers
    alignment: Integers
    kind: Integers  # neighbours in a stack may swap places if they are of one kind
    rank: Integers  # the lowest is tried first
    # For each buffer: the search so far.
    status: Integers
    offset: Integers  # while unplaced, the lowest that clears all placed buffers
    reason: Integers  # while postponed, its row in `reasons`
    earliest: Integers  # the offset, raised by what must go beneath it
    blame: NDArray[np.uint8]
    highest_first: Integers
    open: Integers  # the unplaced buffers between START and STOP
    # For each section.
    ceiling: Integers
    floor: Integers  # the least `earliest` of its open buffers
    load: Integers  # their total size
    scratch: Integers
    failures: NDArray[np.float64]
    # Stacks, and the registers that say how full they are.
    decisions: Integers
    trail: Integers
    reasons: NDArray[np.uint8]
    registers: Integers
    aligned: bool  # whether every stack of buffers is aligned by itself


def blank(buffers: int, sections: int, overlaps: int, aligned: bool) -> SearchState:
    """A state with room for a problem of this size."""

    def zeros(*shape: int) -> Integers:
        return np.zeros(shape, np.int64)

    # A placement records itself and its neighbours, and each record makes room for a postponement.
    records = 2 * (buffers + overlaps)
    reasons = np.zeros((min(records, REASON_BYTES // buffers) + 1, buffers), np.uint8)
    reasons[0] = 1  # blames everything, and stands in once the other rows are taken
    return SearchState(
        first=np.zeros(buffers, np.uint32),
        stop=np.zeros(buffers, np.uint32),
        size=zeros(buffers),
        alignment=zeros(buffers),
        kind=zeros(buffers),
        rank=zeros(buffers),
        status=zeros(buffers),
        offset=zeros(buffers),
        reason=zeros(buffers),
        earliest=zeros(buffers),
        blame=np.zeros(buffers, np.uint8),
        highest_first=np.arange(buffers, dtype=np.int64),
        open=zeros(buffers),
        ceiling=zeros(sections),
        floor=zeros(sections),
        load=zeros(sections),
        scratch=zeros(sections),
        failures=np.ones(sections),
        decisions=zeros(buffers, 6),
        trail=zeros(records, 4),
        reasons=reasons,
        registers=zeros(5),
        aligned=aligned,
    )
