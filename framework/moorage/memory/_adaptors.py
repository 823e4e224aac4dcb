"""Allocators that stack on other allocators."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass
from typing import NamedTuple

from moorage._fork import watch_forks
from moorage.errors import AllocatorError, OutOfMemoryError
from moorage.memory._block import Allocator, Block, MemorySource, check_request
from moorage.memory._ledger import Ledger, finalising, purpose
from moorage.memory._sizes import format_size, parse_size


class Loan(NamedTuple):
    """A block that is out, and what it is for."""

    block: Block
    size: int
    purpose: str


class Adaptor:
    """The base of allocators that take their blocks from another.

    Allocations take turns. A free takes no lock of the adaptor's, as a finaliser may make it.

    In a forked child an adaptor starts afresh: what it inherited is the parent's to count and free.
    """

    def __init__(self, upstream: Allocator) -> None:
        self._upstream = Ledger.of(upstream)
        self._loans: dict[int, Loan] = {}
        self._inherited: dict[int, Loan] = {}
        self._after_fork()
        watch_forks(self)

    @property
    def source(self) -> MemorySource:
        return self._upstream.source

    @property
    def upstream(self) -> Allocator:
        return self._upstream.allocator

    def allocate(self, size: int, alignment: int) -> Block:
        check_request(size, alignment)
        with self._lock:
            block = self._take(size, alignment)
            self._loans[id(block)] = Loan(block, block.size, purpose() or "a caller")
            return block

    def free(self, block: Block) -> None:
        if loan := self._loans.pop(id(block), None):
            self._give_back(loan)
        elif not self._inherited.pop(id(block), None):
            raise AllocatorError(f"{block!r} is not a live block of {self!r}.")

    def _take(self, size: int, alignment: int) -> Block:
        return self._upstream.allocate(size, alignment)

    def _give_back(self, loan: Loan) -> None:
        self._upstream.free(loan.block)

    def _live(self) -> list[Loan]:
        return list(self._loans.copy().values())

    def _live_bytes(self) -> int:
        return sum(loan.size for loan in self._live())

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # re-entry gets as far as the ledger, which refuses it
        self._inherited.update(self._loans)
        self._loans = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._upstream.name})"


class Limit(Adaptor):
    """Refuses to have more than `limit` out at once: bytes, or text such as "256MiB"."""

    def __init__(self, upstream: Allocator, limit: int | str) -> None:
        self._limit = parse_size(limit)
        super().__init__(upstream)

    @property
    def limit(self) -> int:
        return self._limit

    def _take(self, size: int, alignment: int) -> Block:
        if self._live_bytes() + size <= self._limit:
            block = super()._take(size, alignment)
            if self._live_bytes() + block.size <= self._limit:
                return block
            size = block.size  # it was rounded up
            self._upstream.free(block)
        raise OutOfMemoryError(
            f"{format_size(size)} on top of {format_size(self._live_bytes())} would pass the "
            f"limit of {format_size(self._limit)}."
        )

    def __repr__(self) -> str:
        return f"Limit({self._upstream.name}, {format_size(self._limit)})"


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """What a `Track` has seen so far."""

    live_bytes: int
    peak_bytes: int
    allocations: int
    frees: int


class Track(Adaptor):
    """Counts what passes through it."""

    _allocations: int
    _peak: int

    @property
    def stats(self) -> Stats:
        live = self._live()
        return Stats(
            live_bytes=sum(loan.size for loan in live),
            peak_bytes=self._peak,
            allocations=self._allocations,
            frees=self._allocations - len(live),
        )

    @property
    def live(self) -> list[tuple[str, int]]:
        """What each live block is for, and its bytes, oldest first."""
        return [(loan.purpose, loan.size) for loan in self._live()]

    def _take(self, size: int, alignment: int) -> Block:
        block = super()._take(size, alignment)
        self._allocations += 1
        self._peak = max(self._peak, self._live_bytes() + block.size)
        return block

    def _after_fork(self) -> None:
        super()._after_fork()
        self._allocations = self._peak = 0


class Pool(Adaptor):
    """Keeps freed blocks, and reuses one that is at most a quarter, or a page, too large."""

    @property
    def idle_bytes(self) -> int:
        return sum(block.size for block in self._idle.copy().values())

    def trim(self) -> int:
        """Give every idle block back upstream, and return how many bytes that was."""
        freed = 0
        for key in self._idle.copy():
            if block := self._idle.pop(key, None):
                freed += block.size
                self._upstream.free(block)
        return freed

    def _take(self, size: int, alignment: int) -> Block:
        for block in self._fitting(size, alignment):
            if self._idle.pop(id(block), None):  # unless a trim came first
                return block
        try:
            return super()._take(size, alignment)
        except MemoryError:
            if not self.trim():
                raise
        return super()._take(size, alignment)

    def _fitting(self, size: int, alignment: int) -> list[Block]:
        # A page of slack, since the allocator upstream would round a small request up again.
        largest = size + max(size // 4, 4095)
        sized = (block for block in self._idle.copy().values() if size <= block.size <= largest)
        aligned = (block for block in sized if block._extent().start % alignment == 0)
        return sorted(aligned, key=lambda block: block.size)

    def _give_back(self, loan: Loan) -> None:
        self._idle[id(loan.block)] = loan.block

    def _after_fork(self) -> None:
        super()._after_fork()
        self._idle: dict[int, Block] = {}

    def __del__(self) -> None:
        if sys.is_finalizing() or not hasattr(self, "_idle"):
            return
        with finalising():
            self.trim()
